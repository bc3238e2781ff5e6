"""epmoe in transformers' own registries, where transformers loads and shards the weights."""

from functools import partial
from importlib import import_module
from inspect import signature
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.integrations.moe import ExpertsInterface

from epmoe import ExpertGroup, MoE
from epmoe.errors import lookup
from epmoe.formats import FAMILIES
from epmoe.integrations.transformers.dense import DenseExperts

# For each module, its layer and what that was built from.
_PACKED: WeakKeyDictionary[nn.Module, tuple[object, MoE]] = WeakKeyDictionary()
# By the identity of the config that a model's layers share. Those layers keep both alive.
_GROUPS: WeakValueDictionary[int, ExpertGroup] = WeakValueDictionary()
# transformers' meshes decide the ranks.
_GROUP_OPTIONS = {
    name: parameter
    for name, parameter in signature(ExpertGroup).parameters.items()
    if name not in ("process_group", "replicated_over")
}


def register(family: str = "bf16", name: str = "epmoe", **group_options: Any) -> None:
    """Makes `name` an `experts_implementation` and, where there are any, an `ep_implementation`.

    `group_options` go to the `ExpertGroup` of the latter: `max_tokens`, `transport` and the like.
    """
    lookup("family", family, FAMILIES)
    for option in group_options:  # the group is built much later, or never
        lookup("option of the group", option, _GROUP_OPTIONS)
    ExpertsInterface.register(name, partial(_local_experts, family))
    try:
        interface = import_module("transformers.distributed.expert_parallel")
        registry = interface.EPImplementationInterface
    except (ModuleNotFoundError, AttributeError):  # as in transformers 5.17
        return
    registry.register(name, partial(_ExpertParallel, family, group_options))


def _local_experts(
    family: str,
    module: nn.Module,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
) -> Tensor:
    moe = _packed(module, top_k_index.shape[-1], family, None)
    # Under transformers' expert parallelism, the id after the last marks another rank's expert.
    ids = top_k_index.masked_fill(top_k_index == moe.num_experts, -1)
    return moe(hidden_states, topk_ids=ids, topk_weights=top_k_weights)


class _ExpertParallel:
    """An `EPImplementation`. transformers builds one for each layer, before it loads weights."""

    def __init__(
        self,
        family: str,
        options: dict[str, Any],
        experts: nn.Module,
        ep_mesh: DeviceMesh,
        tp_mesh: DeviceMesh,
    ) -> None:
        self._family, self._experts = family, experts
        group = _GROUPS.get(id(experts.config))
        if group is None:
            group = ExpertGroup(ep_mesh, replicated_over=tp_mesh, **options)
        self._group = _GROUPS[id(experts.config)] = group

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        moe = _packed(self._experts, top_k_index.shape[-1], self._family, self._group)
        return moe(hidden_states, topk_ids=top_k_index, topk_weights=top_k_weights)


def _packed(module: nn.Module, top_k: int, family: str, group: ExpertGroup | None) -> MoE:
    """Packs the weights at the first call, and again once they have moved or been overwritten."""
    if torch.compiler.is_compiling() and module in _PACKED:
        return _PACKED[module][1]
    source = (list(map(_identity, module.parameters())), top_k, family, group)
    if module not in _PACKED or _PACKED[module][0] != source:
        _PACKED[module] = source, DenseExperts(module).layer(top_k, family, group, sharded=True)
    return _PACKED[module][1]


def _identity(weight: Tensor) -> tuple[StorageWeakRef, int, int]:
    """Sharded weights are new tensor objects in every call, so their storage identifies them.

    Its address would not do: a new weight often gets that of the one it replaces.
    """
    version = 0 if weight.is_inference() else weight._version
    return StorageWeakRef(weight.untyped_storage()), weight.data_ptr(), version
