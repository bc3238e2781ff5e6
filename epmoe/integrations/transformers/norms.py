"""Finds out whether the norm after a module's experts is one that `MoE` computes."""

from copy import copy
from typing import Any

import torch

from epmoe import RMSNorm, reference

WEIGHT = "post_expert_norm.weight"
_MAGNITUDES = (1e-6, 1e-4, 1e-2, 1.0, 1e2)  # of rows: the small ones show the epsilon


@torch.no_grad()
def expert_norm(module: Any, hidden: int) -> RMSNorm | None:
    """On the module's own weight, whose values it does not need. None if there is no norm."""
    is_declared = getattr(module, "has_post_expert_norm", False)
    norm: Any = getattr(module, "post_expert_norm", None)
    if norm is None and not is_declared:
        return None
    weight, eps = getattr(norm, "weight", None), getattr(norm, "eps", None)
    # Only the module's own forward knows where an undeclared norm applies.
    if is_declared and weight is not None and weight.shape == (hidden,) and isinstance(eps, float):
        generator = torch.Generator().manual_seed(0)
        gain, *rows = (
            size * torch.randn(hidden, generator=generator, dtype=torch.float32, device="cpu")
            for size in (1.0, *_MAGNITUDES)
        )
        # Copies, so that the model is not touched and none of its hooks sees the probe.
        twin, norm, y = copy(module), copy(norm), torch.stack(rows)
        norm._parameters = {"weight": gain}
        twin._modules = {"post_expert_norm": norm.forward}
        if hasattr(twin, "_apply_post_expert_norm"):
            got = twin._apply_post_expert_norm(y.clone(), y.new_zeros(len(y), dtype=torch.int64))
        else:  # before transformers 5.26
            got = norm.forward(y.clone())
        for center in (0.0, 1.0):
            if reference.row_errors(got, reference.expert_norm(y, gain, eps, center)).max() < 1e-5:
                return RMSNorm(weight.detach(), eps, center)
    raise ValueError(
        f"{type(module).__name__} normalizes each expert's output, but not as an expert_norm of "
        "epmoe does; leave this model's experts to transformers"
    )
