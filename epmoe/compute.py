"""One rank's share of a step: from its inbox, through FC1 and FC2, to the returns."""

from functools import cache, lru_cache, partial
from typing import NamedTuple

import torch

from epmoe.errors import check_integer, lookup
from epmoe.formats import Family, Format, Rows, Staging
from epmoe.kernels import cpu, plan
from epmoe.kernels.blackwell import Blackwell
from epmoe.kernels.cpu.packing import Lanes
from epmoe.kernels.inbox import Inbox
from epmoe.kernels.launch import is_compiling, is_interpreting, processors, uses_triton
from epmoe.kernels.main_loop import BoundGemm, MainLoop, Share, hopper_obstacle
from epmoe.kernels.matrices import Matrices
from epmoe.kernels.packing import Packing
from epmoe.kernels.portable import Portable
from epmoe.kernels.problem import Problem
from epmoe.options import Options
from epmoe.staging.convert import Live, Order, convert


def _import_hopper() -> type[MainLoop]:
    """Or, where Triton no longer has what it needs, a stand-in that fails the self-check."""
    try:
        from epmoe.kernels.hopper import Hopper
    except Exception as error:

        class Absent(Portable):
            name, import_error = "hopper", error

            @classmethod
            def obstacle(cls, capability: tuple[int, int], family: Family) -> str | None:
                return hopper_obstacle(capability)

        return Absent
    return Hopper


MAIN_LOOPS = {loop.name: loop for loop in (_import_hopper(), Blackwell, Portable)}


def check_capability(capability: tuple[int, int]) -> None:
    if capability < (8, 0):
        raise ValueError(
            f"a GPU of compute capability {capability[0]}.{capability[1]} has no bf16 tensor "
            "cores; use one of 8.0 (Ampere) or newer, or the CPU"
        )


def find_main_loop(name: str | None, family: Family, device: torch.device) -> type[MainLoop]:
    capability = (0, 0)
    if device.type == "cuda":
        check_capability(capability := torch.cuda.get_device_capability(device))
    if name is None:
        best = Blackwell if capability >= (10, 0) else MAIN_LOOPS["hopper"]
        return Portable if best.obstacle(capability, family) else best
    loop = lookup("main_loop", name, MAIN_LOOPS)
    if device.type != "meta" and (obstacle := loop.obstacle(capability, family)):
        raise ValueError(f"main_loop={name!r} does not run on {device}: {obstacle}; use 'portable'")
    return loop


def find_packing(name: str | None, family: Family, device: torch.device) -> Packing:
    """The layout that the main loop `name` takes, or the CPU back end if that runs instead."""
    loop = find_main_loop(name, family, device)
    is_host = device.type == "cpu" and not is_interpreting()
    return Lanes(family.weights, family.narrows) if is_host else loop.packing(family)


class Gemms(NamedTuple):
    widest: int
    fc1: BoundGemm
    fc2: BoundGemm


def _bind(fc1: Matrices, fc2: Matrices, share: Share, first: MainLoop, second: MainLoop) -> Gemms:
    return Gemms(first.widest, first.bind(fc1, share, False), second.bind(fc2, share, True))


class Compute:
    fallback_reason: str | None = None  # why it stands in for another main loop

    def __init__(self, family: Family, fc1: Matrices, fc2: Matrices, options: Options) -> None:
        device = fc1.words.device
        self.family, self.options = family, options
        self.main_loop = main_loop = find_main_loop(options.main_loop, family, device)
        packing = find_packing(options.main_loop, family, device)
        self.fc1, self.fc2 = fc1, fc2 = fc1.to(device, packing), fc2.to(device, packing)
        self._is_host = isinstance(packing, Lanes)
        if self._is_host:
            return
        sms = processors(device)
        if device.type == "cuda":
            sms -= check_integer("reserved_sms", options.reserved_sms, 0, sms - 1)
        share = Share(sms, options.reserved_sms > 0)
        self._bind = bind = cache(partial(_bind, fc1, fc2, share))
        self._loops = loops = main_loop.every(packing, share)
        if (tile := options.plan) is None:
            self._choose = lru_cache(4096)(lambda n: bind(*main_loop.choose(n, fc1, fc2, share)))
        else:
            loop = next((loop for loop in loops if loop.widest >= tile), loops[-1])
            gemms, self._loops = bind(loop, loop), [loop]
            widest = min(gemms.widest, max(tile, plan.GRANULE))
            self._choose = lru_cache(1)(lambda _: gemms._replace(widest=widest))

    def __call__(self, inbox: Inbox) -> None:
        if self.options.poison and not is_compiling():
            inbox.poison()
        if self._is_host == uses_triton(inbox.returns):  # the interpreter has been switched since
            Compute(self.family, self.fc1, self.fc2, self.options)(inbox)
        elif self._is_host:
            cpu.back_end().run_experts(self.family, self.fc1, self.fc2, inbox)
        elif not len(self.fc1.words):
            plan.fill(inbox, plan.GRANULE)  # `finalize` relies on a kernel before it
        elif is_compiling():
            for gemms in self.every():
                self.run(inbox, gemms)
        elif inbox.returns.shape[0]:
            self.run(inbox, self._choose(inbox.expected))

    def every(self) -> list[Gemms]:
        """Each kernel that a call may choose."""
        return [self._bind(loop, loop) for loop in self._loops]

    def run(self, inbox: Inbox, gemms: Gemms) -> None:
        (order, _, middle), operand = inbox.workspace, self.fc1.packing.operand
        plan.fill(inbox, gemms.widest)
        x = self._operand(inbox, operand)
        rounded = middle.overlaid(operand)
        twice = self.family.intermediate.quantized and self.fc1.out_format is None
        fc1 = Problem.of(self.fc1, x, order.sources, Rows(middle.data) if twice else rounded, None)
        gemms.fc1(order.tiles, fc1)
        if twice:
            live = Live(order.places, None, inbox.expected)
            fmt = self.family.intermediate._replace(woven=operand.woven)
            convert(Rows(middle.data), rounded, fmt, Staging(), live, Order.EARLY)
        fc2 = Problem.of(self.fc2, rounded, None, Rows(inbox.returns), order.targets)
        gemms.fc2(order.tiles, fc2)

    def _operand(self, inbox: Inbox, operand: Format) -> Rows:
        """The tokens, rounded to the family's format and held in `operand`: once, not K times."""
        rows, fmt = inbox.rows, self.family.tokens
        has_scales = rows.row_scales is not None or not fmt.tensor_scaled
        if inbox.workspace.tokens is None or (rows.packed and operand == fmt and has_scales):
            return rows
        converted = inbox.workspace.tokens.overlaid(operand)
        live = Live(inbox.segments, inbox.routes.ids if inbox.sparse else None, inbox.expected)
        fmt = fmt._replace(woven=operand.woven)
        convert(rows, converted, fmt, inbox.staging, live, Order.BESIDE)
        return converted
