"""One rank's share of a step: from its inbox, through FC1 and FC2, to the returns."""

import torch

from epmoe.comm.transport import Inbox
from epmoe.experts import Experts
from epmoe.formats import Rows
from epmoe.kernels import cpu, plan
from epmoe.kernels.gemm import MainLoop, describe
from epmoe.kernels.launch import is_compiling, uses_triton
from epmoe.staging.convert import convert


def run_experts(
    inbox: Inbox, experts: Experts, token_scale: float | None, main_loop: type[MainLoop]
) -> None:
    if not experts.count:
        return
    if not uses_triton(inbox.returns):
        _run_in_torch(inbox, experts, token_scale)
    elif is_compiling():
        for loop in main_loop.every():
            _run(inbox, experts, token_scale, loop)
    else:
        _run(inbox, experts, token_scale, main_loop.choose(inbox.expected, experts.count))


def _operand(inbox: Inbox, experts: Experts, token_scale: float | None) -> Rows:
    """The tokens in bf16, rounded to the family's format. Each is converted once, not K times."""
    converted = inbox.workspace.tokens
    if converted is None:
        return inbox.rows
    slots = None if inbox.segments is None else inbox.routes.ids
    fmt = experts.family.tokens
    convert(inbox.rows, converted, fmt, token_scale, segments=inbox.segments, slots=slots)
    return converted


def _run(inbox: Inbox, experts: Experts, token_scale: float | None, loop: MainLoop) -> None:
    order, converted, middle = inbox.workspace
    hints = (experts.hidden, loop.widest, inbox.expected)
    plan.fill(order, inbox.routes, inbox.segments, inbox.peers, *hints)
    x = _operand(inbox, experts, token_scale)
    fc1 = describe(x, order.sources, experts.fc1, middle.data, None)
    loop(order.tiles, fc1, tiles_settled=converted is not None and len(x.data) > 0)
    if middle.row_scales is not None:  # a row's own scale needs the whole row
        convert(Rows(middle.data), middle, experts.family.intermediate, None, segments=order.places)
    fc2 = describe(middle, None, experts.fc2, inbox.returns, order.targets)
    loop(order.tiles, fc2, tiles_settled=True)


def _run_in_torch(inbox: Inbox, experts: Experts, token_scale: float | None) -> None:
    x, top_k = _operand(inbox, experts, token_scale), inbox.routes.ids.shape[1]
    for expert, routes in cpu.group_by_expert(inbox.routes):
        middle = Rows(cpu.multiply(x.select(routes // top_k), experts.fc1, expert))
        if inbox.workspace.middle.row_scales is not None:
            scaled = Rows(middle.data, None, torch.empty(len(routes), dtype=torch.float32))
            convert(middle, scaled, experts.family.intermediate, None)
            middle = scaled
        inbox.returns[routes] = cpu.multiply(middle, experts.fc2, expert)
