"""`staging.convert` in torch."""

import torch

from epmoe.formats import Format, Rows, Staging, codec


def convert(source: Rows, sink: Rows, fmt: Format, staging: Staging) -> None:
    (data, scales, row_scales), (scale, norm) = source, staging
    if row_scales is None:
        row_scales = data.new_full((len(data),), scale or 1, dtype=torch.float32)
    if source.packed:
        data = codec.from_bytes(data, fmt)
    else:
        data = data.float()
        if norm is not None:
            mean = data.square().sum(1, keepdim=True) * (1 / data.shape[1])
            gains = norm.weight.float() + norm.center
            data = data * (mean + norm.eps).sqrt().reciprocal() * gains
        if fmt.tensor_scaled and scale is None:
            row_scales = codec.tensor_scale(data.abs().amax(1), fmt)
        if fmt.quantized:
            data, scales = codec.encode(data, fmt, row_scales[:, None])
    if sink.packed:
        data = codec.to_bytes(data, fmt)
    elif fmt.quantized:
        data = codec.decode(data, scales, fmt)
        data = data * row_scales[:, None] if sink.row_scales is None else data
    for part, values in zip(sink, (data, scales, row_scales), strict=True):
        if part is not None and values is not None:
            part.copy_(values)
