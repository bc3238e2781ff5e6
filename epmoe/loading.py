"""From a checkpoint's layer to the arguments of `MoE`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from huggingface_hub.utils import tqdm

from epmoe.checkpoints import Checkpoint, open_layer
from epmoe.checkpoints.routed import RoutedLayer
from epmoe.comm.group import ExpertGroup
from epmoe.errors import check_type, lookup
from epmoe.experts import Experts
from epmoe.formats import FAMILIES, Expert
from epmoe.kernels.launch import resolve_device
from epmoe.router import Router


def checked_target(
    family: str | None, group: ExpertGroup | None, device: torch.device | str | None
) -> torch.device:
    """Where to load to. Bad arguments are refused here, before anything is downloaded."""
    if family is not None:
        lookup("family", family, FAMILIES)
    check_type("group", group, ExpertGroup, optional=True)
    return resolve_device(group.device if device is None and group is not None else device)


def load_layer(
    model: str | os.PathLike[str] | Checkpoint,
    layer: int,
    family: str | None,
    group: ExpertGroup | None,
    device: torch.device | str | None,
) -> dict[str, Any]:
    target = checked_target(family, group, device)
    source = open_layer(model, layer)
    family = family or source.family
    experts = load_experts(source, family, group, target)

    shared = None
    if source.shared_family and (stored := source.shared()) is not None:
        # A shared expert that a checkpoint keeps in another format was left so on purpose.
        own = family if stored.weight_format == source.weight_format else source.shared_family
        shape = (1, len(stored.up.data), source.hidden)
        activation, limit = source.shared_activation, source.shared_limit
        shared = Experts.from_each([stored], shape, own, target, activation=activation, limit=limit)
        is_calibrated = shared.family.takes_scales_of(stored.weight_format)
        if is_calibrated and (scales := source.shared_input_scales()) is not None:
            shared = shared.calibrated(*scales)
    gate = source.shared_gate()
    router = Router(**source.router, apply_router_weight_on_input=source.weight_on_input)
    return {
        "experts": experts,
        "num_experts": source.num_experts,
        "top_k": source.top_k,
        "router": router.to(target),
        "shared": shared,
        "shared_gate": None if gate is None else gate.to(target),
    }


def load_experts(
    source: RoutedLayer, family: str, group: ExpertGroup | None, target: torch.device
) -> Experts:
    """This rank's routed experts. They are read, quantized and packed one at a time."""
    calibration = None
    if FAMILIES[family].takes_scales_of(source.weight_format):
        calibration = source.input_scales()

    ids = range(source.num_experts) if group is None else group.local_experts(source.num_experts)
    if ids:  # before the config's sizes are allocated
        source.check_shapes(ids[0])
    experts = Experts.from_each(
        _read_each(source, ids, group),
        (len(ids), source.intermediate, source.hidden),
        family,
        target,
        activation=source.activation,
        limit=source.limit,
        columns=slice(None) if group is None else group.local_columns(source.intermediate, family),
    )
    if calibration is not None:
        experts = experts.calibrated(calibration[0], calibration[1][list(ids)])
    return experts


def progress(items: Iterable[Any], group: ExpertGroup | None, **options: Any) -> tqdm:
    """A bar on rank 0, which `disable=None` keeps out of anything but a terminal."""
    is_quiet = group is not None and group.rank > 0
    return tqdm(items, disable=is_quiet or None, **options)


def _read_each(
    source: RoutedLayer, ids: Sequence[int], group: ExpertGroup | None
) -> Iterator[Expert]:
    with progress(ids, group, desc=f"Layer {source.number}", unit="expert", leave=False) as shown:
        yield from map(source.expert, shown)
