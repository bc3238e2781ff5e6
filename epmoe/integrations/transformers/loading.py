"""Builds a whole model from a checkpoint: epmoe reads the MoE blocks, and transformers the rest."""

import math
import os
import threading
from collections.abc import Iterable
from typing import Any

import torch
from huggingface_hub.utils import tqdm
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook

from epmoe import ExpertGroup, MoE
from epmoe.checkpoints import Checkpoint
from epmoe.checkpoints.files import CONFIG, Files
from epmoe.checkpoints.names import LAYER
from epmoe.formats import FLOAT_DTYPES
from epmoe.integrations.transformers import configs
from epmoe.integrations.transformers.activations import recognize
from epmoe.integrations.transformers.backbone import Lazy, backbone
from epmoe.integrations.transformers.conversion import adapt_methods, block_names, is_block
from epmoe.integrations.transformers.modules import WholeBlock
from epmoe.loading import checked_target, load_layer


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
    layers = {_number(name): name for name in block_names(skeleton)}
    depth = skeleton.config.get_text_config().num_hidden_layers
    tensors = backbone(checkpoint, layers, depth, target)
    _check_size(skeleton, layers.values(), tensors, files)
    model = _without_blocks(skeleton, tensors, dtype or skeleton.config.dtype, files).to(target)
    quiet = group is not None and group.rank > 0
    for layer, name in tqdm(layers.items(), desc="Loading MoE layers", disable=quiet or None):
        block = skeleton.get_submodule(name)
        moe = MoE(**load_layer(checkpoint, layer, family, group, target), group=group)
        _check_activation(name, block, moe)
        model.set_submodule(name, WholeBlock(moe, block))
    model.generation_config = generation or model.generation_config
    model.register_forward_pre_hook(_refuse_router_logits, with_kwargs=True)
    model.name_or_path = model.config.name_or_path = files.name
    adapt_methods(model, group)
    return model.eval().requires_grad_(False)


def _refuse_router_logits(_model: nn.Module, _arguments: object, options: dict[str, Any]) -> None:
    if options.get("output_router_logits"):
        raise ValueError(
            "a loaded model has no output_router_logits; load it with transformers and convert it"
        )


def _number(block: str) -> int:
    if (prefix := LAYER.match(block)) is None:
        raise ValueError(f"{block} is outside the decoder's layers; load the model and convert it")
    return int(prefix[1])


def _check_activation(name: str, block: Any, moe: MoE) -> None:
    """transformers may honour a key of the config that epmoe's reader does not know."""
    theirs, _ = recognize(block.experts, moe.experts.intermediate)
    if theirs != (ours := moe.experts.activation.name):
        raise ValueError(
            f"transformers gives {name} the activation {theirs}, but epmoe reads {ours} from "
            f"{CONFIG}; load the model and convert it"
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


def _without_blocks(
    skeleton: Any, tensors: dict[str, Lazy], dtype: torch.dtype, files: Files
) -> Any:
    """transformers allocates whatever a checkpoint lacks, so the blocks go as they are built."""
    thread = threading.get_ident()

    def leave_out(_parent: nn.Module, _name: str, module: nn.Module) -> Any:
        return nn.Module() if threading.get_ident() == thread and is_block(module) else None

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
