"""The RMS norms that a layer can fuse: of its input, and of each expert's output."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from epmoe.errors import check_number, check_tensor, check_type, in_memory
from epmoe.formats import FLOAT_DTYPES, Norm
from epmoe.kernels.launch import aligned


@dataclass(frozen=True, eq=False)
class RMSNorm:
    """An RMS norm with the gain `weight + gain_center`: 1 for zero-centred weights, or else 0."""

    weight: Tensor  # [H]
    eps: float
    gain_center: float = 0.0

    def to(self, device: torch.device | str) -> "RMSNorm":
        return replace(self, weight=self.weight.to(torch.device(device)))


def check_norm(name: str, norm: RMSNorm | None, hidden: int, device: torch.device) -> Norm | None:
    """The norm as kernels take it."""
    check_type(name, norm, RMSNorm, optional=True)
    if norm is None:
        return None
    names = (f"{name}.weight", f"{name}.eps", f"{name}.gain_center")
    return checked_fields(names, norm, hidden, device)


def checked_fields(
    names: tuple[str, str, str], norm: RMSNorm, hidden: int, device: torch.device
) -> Norm:
    """`names` are what the caller knows the three fields as."""
    check_tensor(names[0], norm.weight, (hidden,), FLOAT_DTYPES, device)
    eps = check_number(names[1], norm.eps, "not negative")
    # Alignment decides how a kernel spreads a row over its threads, and so the order of its sum.
    weight = in_memory(aligned(norm.weight.detach()[None])[0])
    return Norm(weight, eps, check_number(names[2], norm.gain_center))


def public_norm(norm: Norm | None) -> RMSNorm | None:
    return None if norm is None else RMSNorm(*norm)
