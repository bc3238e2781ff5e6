"""A router's projection in torch."""

import torch
from torch import Tensor
from torch.nn.functional import linear


def project(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float) -> Tensor:
    with torch.autocast("cpu", enabled=False):
        logits = linear(x.float(), weight.float()) * scale
    return logits if bias is None else logits + bias
