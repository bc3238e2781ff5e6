"""FC1 and FC2 in torch, one expert at a time. Each call decodes the weights that it needs."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from epmoe.formats import Family, Format, Rows, Staging, codec
from epmoe.kernels.cpu.plain.rows import convert
from epmoe.kernels.inbox import Inbox
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.routes import Routes

_ACTIVATIONS: dict[str, Callable[[Tensor, Tensor, float], Tensor]] = {
    "silu": lambda g, u, limit: functional.silu(g.clamp(max=limit)) * u.clamp(-limit, limit),
    "swiglustep": lambda g, u, limit: functional.silu(g).clamp(max=limit) * u.clamp(-limit, limit),
    "swigluoai": lambda g, u, limit: (
        functional.silu(1.702 * g.clamp(max=limit)) / 1.702 * (u.clamp(-limit, limit) + 1)
    ),
    "situ": lambda g, u, _: 4 * (g / 4).tanh() * g.sigmoid() * (25 * (u / 25).tanh()),
    "gelu": lambda g, u, _: functional.gelu(g) * u,
    "gelu_tanh": lambda g, u, _: functional.gelu(g, approximate="tanh") * u,
    "relu2_no_mul": lambda g, u, _: u.relu().square(),
}


def run_experts(family: Family, fc1: Matrices, fc2: Matrices, inbox: Inbox) -> None:
    top_k = inbox.routes.ids.shape[1]
    x = _as_floats(inbox.rows, family.tokens, inbox.staging)
    for expert, routes in _group_by_expert(inbox.routes):
        if inbox.load is not None:
            inbox.load[expert] += len(routes)
        middle = Rows(_multiply(x.select(routes // top_k), fc1, expert, family.narrows))
        if fc1.out_format is None:
            middle = _as_floats(middle, family.intermediate, Staging())
        inbox.returns[routes] = _multiply(middle, fc2, expert, family.narrows)


def _as_floats(rows: Rows, fmt: Format, staging: Staging) -> Rows:
    """Rounded to `fmt`."""
    count, dtype = len(rows.data), torch.float32 if fmt.quantized else torch.bfloat16
    data = rows.data.new_empty(count, rows.width(fmt), dtype=dtype)
    floats = Rows(data, None, data.new_empty(count) if fmt.tensor_scaled else None)
    convert(rows, floats, fmt, staging)
    return floats


def _group_by_expert(routes: Routes) -> Iterator[tuple[int, Tensor]]:
    """Each expert that has routes, and their numbers, row * K + k."""
    slots, numbers = routes.slots().flatten().sort(stable=True)
    experts, counts = slots.unique_consecutive(return_counts=True)
    for expert, chosen in zip(experts.tolist(), numbers.split(counts.tolist()), strict=True):
        if expert >= 0:
            yield expert, chosen


@torch.autocast("cpu", enabled=False)
def _multiply(x: Rows, matrices: Matrices, expert: int, narrows: bool) -> Tensor:
    """One expert's GEMM with its epilogue: floats [rows, depth] to bf16 [rows, width]."""
    parts, in_scale = [], 1 if matrices.in_scales is None else matrices.in_scales[expert]
    for matrix in matrices.unpack(expert):
        total = x.data.float() @ (matrix.narrowed() if narrows else matrix.products()).T
        if x.row_scales is not None:
            total *= x.row_scales[:, None]
        parts.append(total * (matrix.factor.flatten() * in_scale))
    if matrices.biases is not None:
        biases = matrices.split(matrices.biases[expert])
        parts = [part + bias for part, bias in zip(parts, biases, strict=True)]
    result = parts[-1]
    if matrices.activation is not None:
        limit = torch.inf if matrices.limits is None else float(matrices.limits[expert])
        result = _ACTIVATIONS[matrices.activation.name](parts[0], result, limit) + 0 * result
    if (fmt := matrices.out_format) is not None:
        scale = result.new_ones(()) if matrices.out_scales is None else matrices.out_scales[expert]
        result = codec.decode(*codec.encode(result, fmt, scale), fmt)
    return result.bfloat16()
