"""From a rank's inbox to its returns: plan, convert, FC1, convert, FC2."""

import torch
from torch import Tensor

from epmoe.formats import Family, Format, Rows, Staging
from epmoe.kernels.cpu.native.gemm import gemm
from epmoe.kernels.cpu.native.plan import make_plan
from epmoe.kernels.cpu.native.rows import convert
from epmoe.kernels.inbox import Inbox
from epmoe.kernels.matrices import Matrices


def run_experts(family: Family, fc1: Matrices, fc2: Matrices, inbox: Inbox) -> None:
    plan = make_plan(inbox.routes, fc1.words.shape[0], inbox.load)
    if not plan.places:
        return
    x, fmt = inbox.rows, family.tokens
    if fmt.quantized or x.data.dtype != torch.bfloat16 or inbox.staging.norm is not None:
        data = inbox.returns.new_empty(x.data.shape[0], fc1.depth)
        x = _rounded(x, data, fmt, inbox.staging)
    middle = Rows(inbox.returns.new_empty(plan.places, fc1.width))
    gemm(fc1, plan, x, middle.data, inbox.routes.ids.shape[1])
    if family.intermediate.quantized and fc1.out_format is None:
        middle = _rounded(middle, middle.data, family.intermediate, Staging())
    gemm(fc2, plan, middle, inbox.returns, None)


def _rounded(rows: Rows, data: Tensor, fmt: Format, staging: Staging) -> Rows:
    """To `fmt`, and held in the bf16 `data`. Float32 scales do not fit, so they stay apart."""
    (count, width), scales, row_scales = data.shape, None, None
    if fmt.scale == "float32":
        scales = data.new_empty(count, fmt.row_blocks(width), dtype=torch.float32)
    if fmt.tensor_scaled:
        row_scales = data.new_empty(count, dtype=torch.float32)
    convert(rows, result := Rows(data, scales, row_scales), fmt, staging)
    return result
