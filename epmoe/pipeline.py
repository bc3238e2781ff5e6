"""One step of a layer on its device: route, dispatch, experts, combine."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, NamedTuple, Self
from weakref import WeakSet

import torch
from torch import Tensor

from epmoe import fallback
from epmoe.call import Call, Signature, usual_calls
from epmoe.comm.group import ExpertGroup, Seat
from epmoe.comm.placement import own_table
from epmoe.comm.transport import Connection, LocalTransport, Trip
from epmoe.experts import Experts
from epmoe.formats import Norm, Rows, Staging
from epmoe.kernels.finalize import Terms, finalize, hand_over
from epmoe.kernels.launch import dependent_launches, host_word, synchronize
from epmoe.kernels.routes import Routes
from epmoe.kernels.workspace import LayerShape
from epmoe.launcher import Launcher
from epmoe.limits import MAX_LANES
from epmoe.options import Options
from epmoe.router import Router
from epmoe.staging.convert import as_floats

LAYERS: "WeakSet[Pipeline]" = WeakSet()


class Step(NamedTuple):
    """A call whose tokens are on their way."""

    call: Call
    trip: Trip
    routes: Routes
    weights: Tensor
    shared: Tensor | None


class Pipeline(torch.nn.Module):
    """The part of `MoE` that runs checked calls, and owns all that lies on the device."""

    # Set by `MoE`, which then calls `_bind`.
    num_experts: int
    top_k: int
    held: tuple[int, ...]
    group: ExpertGroup | None
    router: Router
    shared: "Pipeline | None"
    _shape: LayerShape
    _options: Options
    _seat: Seat

    @property
    def experts(self) -> Experts:
        return self._experts

    @torch.inference_mode(False)  # these tensors outlive the caller's mode
    def _bind(self, experts: Experts, input_norm: Norm | None, expert_norm: Norm | None) -> None:
        """Everything that depends on where the experts lie."""
        device = experts.device
        self._experts = experts
        self._input_norm, self._expert_norm = (
            norm and norm._replace(weight=norm.weight.to(device))
            for norm in (input_norm, expert_norm)
        )
        has = (part is not None for part in (self.shared, input_norm, expert_norm))
        self._signature = Signature(self._shape, self.num_experts, device, *has)
        with dependent_launches(self._options.dependent):  # it may try the kernels out
            self._compute = experts.compute(self._options)
        table = own_table(self.num_experts, self.held, device)
        lanes = [LocalTransport(self._shape)] * MAX_LANES
        self._local = Connection(lanes, experts.token_scale, table)
        LAYERS.add(self)
        self._bad_id = host_word(device)
        self._zero = torch.zeros(1, 1, dtype=torch.float32, device=device)
        self._launcher = Launcher()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """`to`, `cuda` and `cpu` move the layer. Its formats are fixed, so dtypes are ignored."""
        device = fn(self.experts.fc1.words.new_empty(0)).device
        if device != self.experts.device:
            if self.group is not None:
                raise ValueError(f"a layer in a group cannot move; build it on {device} instead")
            self.forget_buffers()
            self._bind(self.experts.to(device), self._input_norm, self._expert_norm)
        super()._apply(lambda tensor: tensor.to(device), recurse)
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        if self.group is not None:
            raise TypeError("a layer in a group cannot be copied; build another on the group")
        bound = ("_experts", "_compute", "_local", "_bad_id", "_launcher")
        twin = memo[id(self)] = object.__new__(type(self))
        vars(twin).update(deepcopy({k: v for k, v in vars(self).items() if k not in bound}, memo))
        twin._bind(deepcopy(self.experts, memo), twin._input_norm, twin._expert_norm)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        raise TypeError("packed weights live in memory only; keep the checkpoint and load it again")

    def _settings(self) -> Hashable | None:
        """All that can change between calls, or None if a call runs more than our own kernels."""
        router, shared = self.router, self.shared
        if router.custom_routing_function is not None or router.apply_router_weight_on_input:
            return None
        if self._options.poison or (
            self.group and self.group.transport in ("collective", "padded")
        ):
            return None
        return router.fingerprint(), shared, None if shared is None else shared._settings()

    @property
    def _connection(self) -> Connection:
        return self._local if self.group is None else self._seat.connection  # type: ignore[return-value]

    def _run(self, call: Call, lane: int = 0) -> None:
        with dependent_launches(self._options.dependent):
            step = self._dispatch(call, lane)  # [T, H] -> the ranks of its experts
            self._run_experts(step)  # FC1, activation, FC2 -> each row's own rank
            self._combine(step)  # [T * K, H] -> [T, H]

    def _dispatch(self, call: Call, lane: int) -> Step:
        lanes, token_scale, table, _ = self._connection
        tokens, x = call.tokens, call.tokens.data
        staging = Staging(1.0 if call.unit_scale else token_scale, self._input_norm)
        if self._needs_floats(call):
            x = as_floats(tokens, self._shape.family.tokens, staging)
        weights, ids = self._route(call, x)
        if self.router.apply_router_weight_on_input:
            tokens, staging = Rows(x * weights.to(x.dtype)), Staging(token_scale)
            weights = torch.ones_like(weights)
        routes = Routes(ids, call.padding, table, self.num_experts)
        trip = lanes[lane].dispatch(tokens, routes, staging)
        if self.shared is not None:
            trip.send()  # so that it runs while the tokens travel
        return Step(call, trip, routes, weights, self._run_shared(x, call.padding))

    def _run_experts(self, step: Step) -> None:
        self._compute(step.trip.receive()._replace(load=self._connection.load))

    def _combine(self, step: Step) -> None:
        call, trip, routes, weights, shared = step
        rows, failure = trip.combine()
        terms = Terms(rows, routes, weights, shared, failure, self._bad_id)
        if call.out_weights is None or call.out_index is None:
            finalize(terms, self._expert_norm, call.out)
        else:
            hand_over(terms, call.out, call.out_weights, call.out_index)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """For a part of a call that was accepted earlier. If it fails, no peer is left waiting."""
        if self.group is not None:
            self.group.raise_if_failed()
        try:
            yield
        except BaseException:
            if self.group is not None:
                self.group.abort()
            raise

    def _needs_floats(self, call: Call) -> bool:
        """Whether anything but the routed experts looks at the tokens."""
        router = self.router
        if self.shared is not None or router.apply_router_weight_on_input:
            return True
        is_custom = router.custom_routing_function is not None
        return call.ids is None and (call.logits is None or is_custom)

    def _route(self, call: Call, x: Tensor) -> tuple[Tensor, Tensor]:
        if call.ids is not None and call.weights is not None:
            return call.weights, call.ids
        logits = self.router.logits(x) if call.logits is None else call.logits
        return self.router.select(logits, self.top_k, x)

    def _run_shared(self, x: Tensor, padding: Tensor | None) -> Tensor | None:
        if self.shared is None:
            return None
        # Its one expert is always chosen: by the gate's score, or by a softmax over one logit.
        logits = self._zero.expand(len(x), 1) if self.shared.router.weight is None else None
        out = x.new_empty(x.shape, dtype=torch.bfloat16)  # like every other row of the sum
        self.shared._run(Call(Rows(x), logits, None, None, padding, out))
        return out

    @property
    def fallback_reason(self) -> str | None:
        """Why it, or its shared expert, has the portable kernels in place of Hopper's."""
        shared = None if self.shared is None else self.shared.fallback_reason
        return self._compute.fallback_reason or shared

    def fall_back_with(self, rank: int) -> None:
        """So that a token's bits do not depend on the rank that computes it."""
        if fallback.may_fall_back(self._compute):
            with dependent_launches(self._options.dependent):
                self._compute = fallback.fall_back(self._compute, f"on rank {rank}")
        if self.shared is not None:
            self.shared.fall_back_with(rank)

    def compile_kernels(self) -> None:
        calls = usual_calls(self._signature, self.router.weight is not None)
        self._launcher.compile(self._run, *calls)

    def forget_buffers(self) -> None:
        self._launcher.forget()

    def check_ids(self) -> None:
        synchronize(self.experts.device)
        if bad_id := int(self._bad_id):
            self._bad_id.zero_()
            raise ValueError(
                f"a token had the expert id {bad_id}, so its output is NaN; ids run from 0 to "
                f"{self.num_experts - 1}, or are -1 for none"
            )
