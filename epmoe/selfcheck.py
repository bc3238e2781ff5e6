"""Kernels that their authors could only compile are compared with the reference before use."""

from collections.abc import Hashable
from dataclasses import replace

import torch
import triton
from torch import Tensor

from epmoe import reference
from epmoe.compute import Compute
from epmoe.formats import BF16, Family, Rows, Staging, Weight, codec
from epmoe.kernels.inbox import local_inbox
from epmoe.kernels.launch import compile_only
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.routes import Routes
from epmoe.kernels.workspace import LayerShape
from epmoe.weights import converted

RUN_ON = ("sm_90 with Triton 3.6",)

_HIDDEN, _INTERMEDIATE = 544, 288  # several steps of every format, the last one not whole
_ROWS = (5, 14, 30, 60, 90, 120, 140, 310)  # of each expert: every width of every tile

# Rounding to bf16 costs 0.002. With quantized activations, a sum that differs in its last bits now
# and then tips a code, and FP8 tensor cores keep fewer bits of a sum. By the bits of FC1's output:
_TYPICAL_ERROR = {16: 0.01, 8: 0.03, 4: 0.01}
_LARGEST_ERROR = {16: 0.01, 8: 0.1, 4: 0.1}

_passed: set[Hashable] = set()


def is_acceptable(errors: Tensor, family: Family) -> bool:
    """Whether rows with these relative errors match the reference."""
    bits = family.intermediate.bits
    return bool(errors.max() <= _LARGEST_ERROR[bits] and errors.median() <= _TYPICAL_ERROR[bits])


def as_reference(
    family: Family, fc1: Matrices, fc2: Matrices, slots: slice, token_scale: float | None
) -> reference.DenseExperts:
    assert fc1.activation is not None
    chosen = range(len(fc1.words))[slots], family.narrows
    *gate, up = fc1.dequantize(*chosen)
    biases: list[Tensor | None] = [None] * 3
    if fc1.biases is not None:
        biases[2 - fc1.parts : 2] = [part.T for part in fc1.split(fc1.biases[slots].T)]
    if fc2.biases is not None:
        biases[2] = fc2.split(fc2.biases[slots].T)[0].T
    return reference.DenseExperts(
        gate[0] if gate else None,
        up,
        fc2.dequantize(*chosen)[0],
        family=family.name,
        activation=fc1.activation.name,
        limits=None if fc1.limits is None else fc1.limits[slots].tolist(),
        biases=biases,
        token_scale=token_scale,
        down_scales=None if fc1.out_scales is None else fc1.out_scales[slots],
    )


def platform(device: torch.device) -> str | None:
    """None where no GPU kernels run."""
    if device.type != "cuda":
        return None
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor} with Triton {'.'.join(triton.__version__.split('.')[:2])}"


def path_of(compute: Compute) -> Hashable:
    """Equal for those that run the same GEMMs."""
    where = platform(compute.fc1.words.device)
    tensors = [value for m in (compute.fc1, compute.fc2) for value in vars(m).values()]
    present = tuple(isinstance(value, Tensor) for value in tensors)
    return where, compute.family, compute.fc1.activation, compute.options, present


def check_path(compute: Compute) -> None:
    """Once for each set of kernels: raise unless small random experts like these come out right."""
    if (error := compute.main_loop.import_error) is not None:
        raise RuntimeError(
            f"the {compute.main_loop.name} kernels cannot be imported with Triton "
            f"{triton.__version__}: {error}; pass main_loop='portable', and report this"
        ) from error
    where, path = platform(compute.fc1.words.device), path_of(compute)
    if where is None or where in RUN_ON or path in _passed:
        return
    errors = _row_errors(compute)
    if not all(is_acceptable(each, compute.family) for each in errors):
        name = compute.main_loop.name
        remedy = "use another family" if name == "portable" else "pass main_loop='portable'"
        raise RuntimeError(
            f"the {name} kernels of the family {compute.family.name!r} give wrong results on "
            f"{where}: rows are off by up to {max(e.max() for e in errors):.2g} of their size; "
            f"{remedy}, and report this"
        )
    _passed.add(path)


@torch.no_grad()
def _row_errors(like: Compute) -> list[Tensor]:
    """For each tile shape, every row's error."""
    family, device = like.family, like.fc1.words.device
    generator = torch.Generator().manual_seed(0)
    fc1 = _sample(like.fc1, family, _INTERMEDIATE, _HIDDEN, generator)
    fc2 = _sample(like.fc2, family, _HIDDEN, _INTERMEDIATE, generator)
    compute, calibrated = Compute(family, fc1, fc2, like.options), fc1.out_scales is not None
    scale = None if fc1.out_scales is None else float(fc1.out_scales[0])

    x = _normal((sum(_ROWS), _HIDDEN), generator).bfloat16()
    ids = torch.tensor([[e] for e, rows in enumerate(_ROWS) for _ in range(rows)], device="cpu")
    on_host = (m.to(torch.device("cpu"), m.packing) for m in (fc1, fc2))  # no TF32 there
    with torch.autocast("cpu", enabled=False):
        dense = as_reference(family, next(on_host), next(on_host), slice(None), scale)
        want = reference.moe(x, ids, torch.ones_like(ids), dense)

    shape = LayerShape(family, _HIDDEN, _INTERMEDIATE, 1, len(_ROWS), calibrated)
    routes = Routes(ids.to(device), None, None, len(_ROWS))
    inbox = local_inbox(shape, Rows(x.to(device)), routes, Staging(scale))
    with compile_only():
        compute(inbox)
    errors = []
    for gemms in compute.every():
        inbox.poison()
        compute.run(inbox, gemms)
        errors.append(reference.row_errors(inbox.returns.cpu(), want))
    return errors


def _normal(shape: tuple[int, ...], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _sample(
    like: Matrices, family: Family, width: int, depth: int, generator: torch.Generator
) -> Matrices:
    """Random matrices with every feature that `like` has, so that the same kernels run."""
    count, device, fmt = len(_ROWS), like.words.device, like.packing.format
    sample = Matrices.allocate(like.packing, (count, like.parts, width, depth), device)
    for e in range(count):
        dense = _normal((like.parts, width, depth), generator).to(device) * depth**-0.5
        parts = [converted("a sample", Weight(part), BF16, family, device) for part in dense]
        if like.channel_scales is None:
            parts = [part._replace(factor=part.factor.mean()) for part in parts]
        sample = sample.with_expert(e, parts)
        if like.biases is not None:
            sample = sample.with_bias(e, list(dense[..., 0] * 8))
    limits = sample.alphas.new_full((count,), 2)
    scales = codec.tensor_scale(limits * 15, fmt) if fmt.quantized else limits
    return replace(
        sample,
        activation=like.activation,
        out_format=like.out_format,
        limits=None if like.limits is None else limits,
        in_scales=None if like.in_scales is None else scales,
        out_scales=None if like.out_scales is None else scales,
    )
