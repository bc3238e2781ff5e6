"""`routing.select` for CPU tensors, in batched torch operations."""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from epmoe.kernels.routing import Rule

_SCORINGS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda z: z.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda z: F.softplus(z).sqrt(),
    "identity": lambda z: z,
}


def _best(merit: torch.Tensor, count: int) -> torch.Tensor:
    """Unlike `topk`, a stable sort gives ties to the lower index."""
    return merit.argsort(dim=-1, descending=True, stable=True)[:, :count]


def select(
    logits: torch.Tensor, top_k: int, rule: Rule, bias: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    # torch's vector and scalar loops round differently, and a value's place in the batch picks
    # the loop. In float64 the difference is too small to outlast the rounding to float32.
    scores = _SCORINGS[rule.scoring](logits.double()).float()
    merit = logits.float()
    if bias is not None:
        merit = (merit if rule.select_on_logits else scores) + bias

    if rule.kept_groups < rule.groups:
        size = logits.shape[1] // rule.groups
        leaders = merit.unflatten(1, (rule.groups, size)).topk(1 if bias is None else 2).values
        kept = _best(leaders.sum(-1), rule.kept_groups).sort().values
        candidates = (kept[:, :, None] * size + torch.arange(size, device=kept.device)).flatten(1)
        ids = candidates.gather(1, _best(merit.gather(1, candidates), top_k))
    else:
        ids = _best(merit, top_k)

    weights = scores.gather(1, ids)
    if rule.renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + rule.epsilon)
    return weights * rule.factor, ids.to(torch.int32, memory_format=torch.contiguous_format)
