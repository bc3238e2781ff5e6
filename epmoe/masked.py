"""Rows that are batched by expert already: one more index list for the same kernels.

Each expert's batch is a segment, as each rank's tokens are in an inbox. So no kernel so much as
looks at a masked row.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from epmoe.compute import Compute
from epmoe.errors import check_in_place, check_integer, check_tensor, in_memory
from epmoe.formats import BF16, Rows, Staging
from epmoe.kernels import ptx
from epmoe.kernels.inbox import local_inbox
from epmoe.kernels.launch import Kernel, compile_only, uses_triton
from epmoe.kernels.routes import ID_DTYPES, NOWHERE, Routes, Segments
from epmoe.kernels.workspace import LayerShape
from epmoe.limits import MAX_ROUTES
from epmoe.staging.convert import Live, convert
from epmoe.staging.quantized import Quantized, check_float_tokens, float_rows, quantized_rows


@triton.jit(do_not_specialize=["counts", "experts", "most"])
def _starts_kernel(
    counts: tl.tensor, starts: tl.tensor, experts: tl.tensor, most: tl.tensor, LANES: tl.constexpr
) -> None:
    ptx.follow_previous_kernel()
    expert = tl.arange(0, LANES)
    count = tl.minimum(tl.maximum(tl.load(counts + expert, expert < experts, 0), 0), most)
    tl.store(starts, 0)
    tl.store(starts + 1 + expert, tl.cumsum(count.to(tl.int32), 0))


@cache
def _kernel(lanes: int) -> Kernel:
    return Kernel(_starts_kernel, LANES=lanes)


class Masked:
    def __init__(self, compute: Compute, shape: LayerShape, token_scale: float | None) -> None:
        self.compute, self._shape, self._staging = compute, shape, Staging(token_scale)
        self._compiled: set[tuple[torch.dtype, ...]] = set()

    @torch.no_grad()
    def __call__(
        self, x: Tensor | Quantized, masked_m: Tensor, expected_m: int | None, out: Tensor | None
    ) -> Tensor:
        count, hidden = self._shape.local_experts, self._shape.hidden
        device = self.compute.fc1.words.device
        if isinstance(x, Quantized):
            rows = quantized_rows(x, self._shape.family, hidden, device, (count, "M"))
            most, dtype = x.data.shape[1], torch.bfloat16
        else:
            check_float_tokens(x, (count, "M", hidden), device)
            most, dtype, rows = x.shape[1], x.dtype, float_rows(x.flatten(0, 1))
        check_tensor("masked_m", masked_m, (count,), ID_DTYPES, device)
        check_integer("E_local * M", count * most, 0, MAX_ROUTES)
        typical = most if expected_m is None else check_integer("expected_m", expected_m, 0, most)
        if out is None:
            out = torch.empty(count, most, hidden, dtype=dtype, device=device)
        check_tensor("out", out, (count, most, hidden), [dtype], device)
        check_in_place("out", out)
        if not out.is_contiguous() or out.data_ptr() % 16:
            raise ValueError(f"out has strides {list(out.stride())}; pass a contiguous tensor")

        arguments = (rows, in_memory(masked_m.contiguous()), typical, out)
        if out.is_cuda and (kind := (rows.data.dtype, masked_m.dtype)) not in self._compiled:
            with compile_only():
                self._run(*arguments)
            self._compiled.add(kind)
        if out.numel():
            self._run(*arguments)
        return out

    def _run(self, rows: Rows, counts: Tensor, typical: int, out: Tensor) -> None:
        (count, most, _), results, segments = out.shape, out.flatten(0, 1), None
        if uses_triton(out):
            lanes = triton.next_power_of_2(max(count, 1))
            starts, slots = counts.new_empty(lanes + 1, dtype=torch.int32), counts[:, None]
            _kernel(lanes)((1,), counts, starts, count, most)
            segments = Segments(starts, most, tl.constexpr(lanes), tl.constexpr(True))
        else:
            live = torch.arange(most, device="cpu") < counts[:, None]
            experts = torch.arange(count, device="cpu")[:, None]
            slots = torch.where(live, experts, NOWHERE.value).view(-1, 1)
        inbox = local_inbox(self._shape, rows, Routes(slots, None, None, count), self._staging)
        returns = results if out.dtype == torch.bfloat16 else inbox.returns
        self.compute(inbox._replace(returns=returns, expected=count * typical, segments=segments))
        if returns is not results:
            live_rows = Live(segments, None, count * typical)
            convert(Rows(returns), Rows(results), BF16, Staging(), live_rows)
