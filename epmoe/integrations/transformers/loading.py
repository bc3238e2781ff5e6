"""Builds a whole model from a checkpoint: epmoe reads the MoE blocks, and transformers the rest."""

import math
import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from epmoe import ExpertGroup, MoE
from epmoe.checkpoints import Checkpoint
from epmoe.checkpoints.files import CONFIG, Files
from epmoe.checkpoints.names import LAYER
from epmoe.checkpoints.routed import LatentLayer
from epmoe.checkpoints.validity import check_finite
from epmoe.formats import FLOAT_DTYPES
from epmoe.integrations.transformers import configs
from epmoe.integrations.transformers.activations import recognize
from epmoe.integrations.transformers.backbone import Lazy, backbone
from epmoe.integrations.transformers.conversion import adapt_methods, block_names, is_block
from epmoe.integrations.transformers.dense import holds_experts
from epmoe.integrations.transformers.modules import RoutedExperts, WholeBlock
from epmoe.integrations.transformers.norms import expert_norm
from epmoe.loading import checked_target, load_experts, load_layer, progress


def load(
    model_id: str | os.PathLike[str],
    family: str | None = None,
    group: ExpertGroup | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
) -> Any:
    """A transformers model from a checkpoint folder or hub id, with only this rank's experts.

    `family` and `device` are as in `MoE.from_pretrained`. Everything outside the MoE blocks is
    held whole and unquantized, in `dtype`: by default the config's, or else bf16.
    """
    target = checked_target(family, group, device)
    if isinstance(dtype, torch.dtype) and dtype not in FLOAT_DTYPES:
        raise ValueError(f"dtype is {dtype}; pass {' or '.join(map(str, FLOAT_DTYPES))}")
    checkpoint = Checkpoint(model_id)
    files = checkpoint.files
    skeleton, generation = configs.skeleton(checkpoint), configs.generation_config(files)
    # A block with latent projections stays transformers' own, but for its experts.
    is_latent = checkpoint.config.is_latent
    part, is_ours = (".experts", holds_experts) if is_latent else ("", is_block)
    layers = {_number(name): name + part for name in block_names(skeleton)}
    depth = skeleton.config.get_text_config().num_hidden_layers
    tensors = backbone(checkpoint, layers, depth, target)
    _check_size(skeleton, layers.values(), tensors, files)
    model = _without(is_ours, skeleton, tensors, dtype or skeleton.config.dtype, files).to(target)
    for block in block_names(skeleton):  # what transformers has read of it, if anything
        for name, tensor in model.get_submodule(block).state_dict(prefix=f"{block}.").items():
            check_finite(name, tensor)
    stand_in = _latent_experts if is_latent else _whole_block
    for layer, name in progress(layers.items(), group, desc="Loading MoE layers"):
        theirs = skeleton.get_submodule(name)
        model.set_submodule(name, stand_in(theirs, checkpoint, layer, family, group, target))
    model.generation_config = generation or model.generation_config
    model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
    model.name_or_path = model.config.name_or_path = files.name
    adapt_methods(model, group)
    return model.eval().requires_grad_(False)


def _whole_block(
    block: Any,
    checkpoint: Checkpoint,
    layer: int,
    family: str | None,
    group: ExpertGroup | None,
    target: torch.device,
) -> nn.Module:
    moe = MoE(**load_layer(checkpoint, layer, family, group, target), group=group)
    _check_activation(layer, block.experts, moe)
    return WholeBlock(moe, block)


def _latent_experts(
    module: nn.Module,
    checkpoint: Checkpoint,
    layer: int,
    family: str | None,
    group: ExpertGroup | None,
    target: torch.device,
) -> nn.Module:
    source = LatentLayer(checkpoint, layer)
    if (norm := expert_norm(module, source.hidden)) is not None:
        assert source.expert_norm is not None  # the model's naming has one
        norm = replace(norm, weight=source.expert_norm.to(target, torch.float32))
    experts = load_experts(source, family or source.family, group, target)
    moe = MoE(experts, source.num_experts, source.top_k, group=group, expert_norm=norm)
    _check_activation(layer, module, moe)
    return RoutedExperts(moe)


def _refuse_router_logits(_model: nn.Module, _arguments: object, options: dict[str, Any]) -> None:
    if options.get("output_router_logits"):
        raise ValueError(
            "a loaded model has no output_router_logits; load it with transformers and convert it"
        )


def _number(block: str) -> int:
    if (prefix := LAYER.match(block)) is None:
        raise ValueError(f"{block} is outside the decoder's layers; load the model and convert it")
    return int(prefix[1])


def _check_activation(layer: int, experts: nn.Module, moe: MoE) -> None:
    """transformers may honour a key of the config that epmoe's reader does not know."""
    theirs, _ = recognize(experts, moe.experts.intermediate)
    if theirs != (ours := moe.experts.activation.name):
        raise ValueError(
            f"transformers gives layer {layer} the activation {theirs}, but epmoe reads {ours} "
            f"from {CONFIG}; load the model and convert it"
        )


def _check_size(
    skeleton: Any, blocks: Iterable[str], tensors: dict[str, Lazy], files: Files
) -> None:
    """transformers allocates a tensor that is missing or has another shape before it reports it."""
    in_blocks = tuple(f"{name}." for name in blocks)
    wanted = {k: v.shape for k, v in skeleton.state_dict().items() if not k.startswith(in_blocks)}
    stored = sum(math.prod(tensor.shape) for tensor in tensors.values())
    if sum(map(math.prod, wanted.values())) > 2 * stored + 2**24:  # tied weights count twice
        name = max(wanted, key=lambda name: math.prod(wanted[name]))
        raise ValueError(
            f"{CONFIG} implies far more than {files.name} holds, such as {name} of shape "
            f"{list(wanted[name])}; check that the two belong together"
        )


def _without(
    is_ours: Callable[[object], bool],
    skeleton: Any,
    tensors: dict[str, Lazy],
    dtype: torch.dtype,
    files: Files,
) -> Any:
    """transformers allocates whatever a checkpoint lacks, so our modules go as they are built."""
    thread = threading.get_ident()

    def leave_out(_parent: nn.Module, _name: str, module: nn.Module) -> Any:
        return nn.Module() if threading.get_ident() == thread and is_ours(module) else None

    with register_module_module_registration_hook(leave_out):
        model, report = type(skeleton).from_pretrained(
            None,
            config=skeleton.config,
            state_dict=tensors,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # refused below, by name
        )
    problems = {
        "is missing": report["missing_keys"],
        "has another shape": [name for name, *_ in report["mismatched_keys"]],
        "has no place in the model": list(filter(LAYER.match, report["unexpected_keys"])),
    }
    for problem, names in problems.items():
        if names:
            raise ValueError(
                f"in {files.name}, {min(names)} {problem}; check that the checkpoint is complete "
                f"and that {CONFIG} belongs to it"
            )
    return model
