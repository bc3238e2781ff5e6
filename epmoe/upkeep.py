"""A running layer's experts: how busy they are, and moving or replacing them in place.

No tensor changes its address, so captured graphs and prepared calls go on working.
"""

import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from epmoe.comm.agreement import check_equal
from epmoe.comm.group import ExpertGroup
from epmoe.comm.messages import as_bytes, from_bytes
from epmoe.comm.placement import Placement, Slots, check_ids
from epmoe.errors import check_type
from epmoe.experts import Experts
from epmoe.kernels.launch import synchronize
from epmoe.kernels.matrices import Matrices
from epmoe.pipeline import LAYERS, Pipeline


def _group(layer: Pipeline) -> ExpertGroup:
    if layer.group is None:
        raise ValueError("the layer has no group, so no placement or load; build it on one")
    layer.group.ready(layer._seat)
    return layer.group


def placement(layer: Pipeline) -> Placement:
    _group(layer)
    assert layer._seat.agreement is not None
    return layer._seat.agreement.placement


def _settle(layer: Pipeline) -> None:
    """Wait until the device has done every step."""
    if (group := layer.group) is not None:
        if group.busy_lanes:
            raise ValueError(f"lane {min(group.busy_lanes)} has a step in flight; combine it first")
        group.raise_if_failed()
    synchronize(layer.experts.device)


def expert_load(layer: Pipeline, reset: bool) -> Tensor:
    group, counters = _group(layer), layer._connection.load
    assert counters is not None
    with group.meeting():
        group.ranks.together(lambda: _settle(layer))
        counted, total = group.ranks.gather(counters.tolist()), [0] * layer.num_experts
    for team, ids in zip(group.teams.members, placement(layer).held, strict=True):
        for id, routes in zip(ids, counted[team[0]], strict=True):
            total[id] += routes
    if reset:
        counters.zero_()
        _settle(layer)
    return torch.tensor(total, device="cpu")


def _form(experts: Experts) -> dict[str, Any]:
    """What experts must have in common to take each other's place."""
    form = {
        "the family": experts.family.name,
        "(H, I)": (experts.hidden, experts.intermediate),
        "the activation": experts.activation.name,
    }
    for name, matrices in {"FC1": experts.fc1, "FC2": experts.fc2}.items():
        form[f"in {name} the tensors"] = sorted(matrices.tensors)
    return form


def _check_sole_user(layer: Pipeline) -> None:
    words = layer.experts.fc1.words

    def is_shared() -> bool:
        live = (other for other in LAYERS if not (other.group and other.group.closed))
        theirs = (other.experts.fc1.words for other in live if other is not layer)
        return any(each.device == words.device and each.is_set_to(words) for each in theirs)

    if layer.held and is_shared():
        gc.collect()  # that layer may have been dropped
        if is_shared():
            raise ValueError("another layer uses the same Experts; give each its own")


@torch.inference_mode()  # so that it may write weights made in either mode
def update_experts(layer: Pipeline, experts: Experts, ids: Sequence[int] | Tensor) -> None:
    check_type("experts", experts, Experts)
    ids = check_ids("ids", ids, layer.num_experts)
    if len(ids) != experts.count:
        raise ValueError(f"got {experts.count} experts but {len(ids)} ids; pass an id for each")
    if layer.group is not None:
        experts = experts.as_part(layer.group.part)
    slots = [slot for slot, id in enumerate(layer.held) if id in ids]
    if not slots:
        return
    for (name, new), old in zip(_form(experts).items(), _form(layer.experts).values(), strict=True):
        if new != old:
            raise ValueError(f"the new experts have {name} {new}, not {old}; build a new layer")
    scale = (layer._connection or layer._local).token_scale
    if (experts.token_scale or 0) > (scale or 0):
        raise ValueError(
            f"the new experts' token_scale is {experts.token_scale}, above the layer's {scale}; "
            "build a new layer"
        )
    _check_sole_user(layer)
    _settle(layer)
    chosen = [ids.index(layer.held[slot]) for slot in slots]
    sources = [experts.fc1.select(chosen), experts.fc2.select(chosen)]
    layer.experts.overwrite(slots, sources, layer._compute)
    _settle(layer)


def _checked_move(layer: Pipeline, old: Placement, wanted: Slots) -> Placement:
    new = Placement.checked(wanted, layer.num_experts, len(old.held))
    if (slots := list(map(len, new.held))) != (there := list(map(len, old.held))):
        raise ValueError(
            f"the placement fills {slots} slots but the ranks have {there}; fill those"
        )
    _check_sole_user(layer)
    _settle(layer)
    return new


def _transfers(old: Placement, new: Placement) -> list[tuple[int, int, int, int]]:
    """From which team and slot, to which team and slot, in the same order on every rank."""
    found, replicas = [], old.replicas()
    for team, (before, after) in enumerate(zip(old.held, new.held, strict=True)):
        for slot, id in enumerate(after):
            if id != before[slot]:
                near = [copy for copy in replicas[id] if copy[0] == team] or replicas[id]
                found.append((*near[team % len(near)], team, slot))
    return found


@torch.inference_mode()
def move_experts(layer: Pipeline, wanted: Slots) -> None:
    group, old = _group(layer), placement(layer)
    with group.meeting():
        _move(layer, group, old, _agreed_move(layer, group, old, wanted))


def _agreed_move(layer: Pipeline, group: ExpertGroup, old: Placement, wanted: Slots) -> Placement:
    ranks, members, experts = group.ranks, group.teams.members, layer.experts
    new = ranks.together(lambda: _checked_move(layer, old, wanted))
    layouts = [list(each.words.shape[1:]) for each in (experts.fc1, experts.fc2)]
    form = _form(experts) | {"the packing": (type(experts.fc1.packing).__name__, layouts)}
    placements, forms = zip(*ranks.gather(({"the placement": new.held}, form)), strict=True)
    check_equal("move_experts", placements)
    for same_part in zip(*members, strict=True):
        holders = [rank for rank, ids in zip(same_part, old.held, strict=True) if ids]
        check_equal("the layer", forms, holders)
    return new


def _move(layer: Pipeline, group: ExpertGroup, old: Placement, new: Placement) -> None:
    """An expert travels as one run of bytes. All arrive before any slot is overwritten."""
    ranks, members, experts = group.ranks, group.teams.members, layer.experts
    tensors = [*experts.fc1.tensors.values(), *experts.fc2.tensors.values()]
    widths = [tensor.shape[1:].numel() * tensor.itemsize for tensor in tensors]
    sent, received = [0] * group.size, [0] * group.size
    leaving, arriving = [], []
    for source, source_slot, target, target_slot in _transfers(old, new):
        if source == group.team:
            sent[peer := members[target][group.part]] += sum(widths)
            leaving.append((peer, source_slot))
        if target == group.team:
            received[peer := members[source][group.part]] += sum(widths)
            arriving.append((peer, target_slot))
    out, slots = ([slot for _, slot in sorted(e, key=lambda p: p[0])] for e in (leaving, arriving))

    def buffers() -> tuple[Tensor, Tensor]:
        outgoing = torch.cat([as_bytes(tensor[out]) for tensor in tensors], 1).flatten()
        return outgoing.new_empty(sum(received)), outgoing

    incoming, outgoing = ranks.together(buffers)
    ranks.exchange(incoming, outgoing, received, sent)()
    del outgoing
    pieces = iter(incoming.view(len(slots), sum(widths)).split(widths, 1))

    def unpacked(matrices: Matrices) -> Matrices:
        parts: dict[str, Any] = {
            n: from_bytes(next(pieces), t) for n, t in matrices.tensors.items()
        }
        return replace(matrices, **parts)

    sources = ranks.together(lambda: [unpacked(experts.fc1), unpacked(experts.fc2)])
    experts.overwrite(slots, sources, layer._compute)
    experts.moved.copy_(experts.moved.new_tensor(new.held[group.team]))
    _, _, table, counters = layer._connection
    assert table is not None and counters is not None and layer._seat.agreement is not None
    table.copy_(new.table(group.rank))
    counters.zero_()
    layer.held = tuple(new.held[group.team])
    layer._seat.agreement = replace(layer._seat.agreement, placement=new)
    _settle(layer)
