"""Replaces the experts of a model that is in memory."""

from functools import partial
from typing import Any, NoReturn, TypeVar

from torch import nn

from epmoe import ExpertGroup
from epmoe.errors import check_type, lookup
from epmoe.formats import FAMILIES
from epmoe.integrations.transformers.dense import DenseExperts, holds_experts, is_llama4
from epmoe.integrations.transformers.lockstep import in_step
from epmoe.integrations.transformers.modules import FusedForward, Llama4Block, RoutedExperts
from epmoe.integrations.transformers.routers import plain_router

Model = TypeVar("Model", bound=nn.Module)


def convert(model: Model, family: str = "nvfp4", group: ExpertGroup | None = None) -> Model:
    """Quantizes this rank's routed experts, a layer at a time, and frees the dense ones.

    It works in place and returns the model. Shared experts stay transformers' own, and so do
    routers, unless a block is only a softmax router and its experts.
    """
    check_type("model", model, nn.Module)
    lookup("family", family, FAMILIES)
    check_type("group", group, ExpertGroup, optional=True)
    # All layers are checked first, so that a model that is refused stays as it was.
    pending = [_checked(model, name) for name in block_names(model)]
    while pending:
        name, dense, top_k = pending.pop(0)
        block: Any = model.get_submodule(name)
        if is_llama4(block.experts):
            model.set_submodule(name, Llama4Block(dense.layer(1, family, group), block))
            continue
        gate, router = plain_router(block, top_k) or (None, None)
        block.experts = RoutedExperts(dense.layer(top_k, family, group, router=router))
        if gate is not None:
            block.forward = FusedForward(block, gate)
    adapt_methods(model, group)
    return model


def is_block(module: object) -> bool:
    return holds_experts(getattr(module, "experts", None))


def block_names(model: nn.Module) -> list[str]:
    names = [name for name, module in model.named_modules() if is_block(module)]
    if not names:
        raise ValueError(
            f"{type(model).__name__} has no experts that epmoe can read; it is dense, is "
            "converted already, or does not use transformers' experts interface"
        )
    return names


def adapt_methods(model: Any, group: ExpertGroup | None) -> None:
    """Overrides those of the model's methods that would hang, or lose the experts."""
    model.save_pretrained = _refuse_saving
    if group is not None and group.size > 1 and hasattr(model, "generate"):
        model.generate = partial(_generate, model)
        model.generation_config.disable_compile = True  # ranks agree on each step on the host


def _generate(model: Any, /, *arguments: Any, **options: Any) -> Any:
    with in_step(model):
        return type(model).generate(model, *arguments, **options)


def _refuse_saving(*_arguments: object, **_options: object) -> NoReturn:
    raise TypeError("packed experts live in memory only; keep the checkpoint and load it again")


def _checked(model: nn.Module, name: str) -> tuple[str, DenseExperts, int]:
    block: Any = model.get_submodule(name)
    stated = [getattr(module, "top_k", None) for module in (block, *block.children())]
    stated.append(getattr(getattr(block.experts, "config", None), "num_experts_per_tok", None))
    top_k = next((value for value in stated if isinstance(value, int)), None)
    if top_k is None:
        raise ValueError(f"{name} does not say how many experts a token takes; set its top_k")
    return name, DenseExperts(block.experts), top_k
