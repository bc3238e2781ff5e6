"""The specification of routing: one token at a time, with scores rounded to float32."""

import math
from collections.abc import Callable

import torch

_SCORES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda z: z.softmax(0),
    "sigmoid": lambda z: 1 / (1 + (-z).exp()),
    "sqrtsoftplus": lambda z: z.logaddexp(torch.zeros_like(z)).sqrt(),
    "identity": lambda z: z,
}


def _best(values: list[float], among: list[int], count: int) -> list[int]:
    """Best first. NaN beats every number, and ties go to the lower index."""
    nans = [i for i in among if math.isnan(values[i])]
    numbers = [i for i in among if not math.isnan(values[i])]
    return (sorted(nans) + sorted(numbers, key=lambda i: (-values[i], i)))[:count]


def route(
    logits: torch.Tensor,
    top_k: int,
    *,
    scoring_func: str = "softmax",
    renormalize: bool = True,
    num_expert_group: int | None = None,
    topk_group: int | None = None,
    e_score_correction_bias: torch.Tensor | None = None,
    routed_scaling_factor: float = 1.0,
    select_on_logits: bool = False,
    epsilon: float = 1e-20,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Logits [T, E] -> float32 weights [T, K] and int32 ids [T, K], best first."""
    tokens, experts = logits.shape
    weights = torch.empty(tokens, top_k, dtype=torch.float32)
    ids = torch.empty(tokens, top_k, dtype=torch.int32)
    for token, z in enumerate(logits.cpu().float()):
        scores = _SCORES[scoring_func](z.double()).float()
        if e_score_correction_bias is None:
            merit = z.tolist()  # every scoring function keeps the order of the logits
        else:
            merit = ((z if select_on_logits else scores) + e_score_correction_bias.cpu()).tolist()

        candidates = list(range(experts))
        if num_expert_group and topk_group:
            size = experts // num_expert_group
            groups = [candidates[start : start + size] for start in range(0, experts, size)]
            leaders = 1 if e_score_correction_bias is None else 2
            totals = [sum(merit[i] for i in _best(merit, group, leaders)) for group in groups]
            kept = _best(totals, list(range(num_expert_group)), topk_group)
            candidates = [i for group in kept for i in groups[group]]

        chosen = torch.tensor(_best(merit, candidates, top_k))
        divisor = scores[chosen].sum() + epsilon if renormalize else 1.0
        weights[token] = routed_scaling_factor * scores[chosen] / divisor
        ids[token] = chosen
    return weights.to(logits.device), ids.to(logits.device)
