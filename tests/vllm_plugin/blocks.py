"""An MoE block from vLLM's own factory, loader, router and runner, and what it should give."""

from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from types import SimpleNamespace
from unittest.mock import patch

import torch
from cases import assert_rows_close
from stored import KINDS
from vllm import distributed
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype

from epmoe import reference

DEVICE = torch.device(current_platform.device_type)
NAME = "model.layers.0.mlp.experts"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
ROUTING = {"scoring_func": "sigmoid", "num_expert_group": 3, "topk_group": 2}


@contextmanager
def joined(address, rank=0, size=1, **options):
    """vLLM's groups of ranks, and its plugins."""
    load_general_plugins()
    config = VllmConfig(**options)
    with set_current_vllm_config(config):
        distributed.init_distributed_environment(size, rank, address, rank, "gloo")
        distributed.initialize_model_parallel(config.parallel_config.tensor_parallel_size)
    yield
    distributed.destroy_model_parallel()


class Shared(torch.nn.Module):
    """Stands for shared experts, of whose sum each tensor-parallel rank gives a part."""

    def forward(self, x):
        return x.flip(1) / distributed.get_tensor_model_parallel_world_size()


@dataclass
class Block:
    kind: str = "bf16"
    H: int = 384
    I: int = 256
    E: int = 9
    K: int = 2
    factory: dict = field(default_factory=dict)  # further arguments of FusedMoEFactory
    options: dict = field(default_factory=dict)  # of VllmConfig
    family: str | None = None  # that is expected, if not the kind's own

    def __post_init__(self):
        self.family = self.family or KINDS[self.kind].family
        self.activation = self.factory.get("activation", "silu")
        self.is_gated = not self.activation.endswith("_no_mul")

    @cached_property
    def input_scales(self):
        """[E] for the tokens and for down. The first experts' would clip most of a token."""
        unit = 1 / 448 if KINDS[self.kind].family == "fp8" else 1 / (6 * 448)
        steps = torch.linspace(0, 1, self.E)
        return unit * (0.05 + 4.1307 * steps**8), unit * (170 - 110 * steps)

    @cached_property
    def _stored(self):
        kind, generator = KINDS[self.kind], torch.Generator().manual_seed(0)
        tensors, values, biases = {}, {}, {}
        for name in PROJECTIONS[not self.is_gated :]:
            is_down = name == "down_proj"
            rows, columns = (self.H, self.I) if is_down else (self.I, self.H)
            for e in range(self.E):
                # Each matrix has its own size, and each row, so every scale differs.
                sizes = 0.5 + 2 * torch.rand(1 + rows, 1, generator=generator)
                w = torch.randn(rows, columns, generator=generator) * sizes[0] * sizes[1:]
                own, decoded = kind.encode(w / (2 * columns) ** 0.5)
                if kind.input_scale:
                    scale = self.input_scales[is_down][e]
                    own[kind.input_scale] = 1 / scale if "global" in kind.input_scale else scale
                if self.factory.get("has_bias"):
                    own["bias"] = torch.randn(rows, generator=generator).bfloat16()
                    biases.setdefault(name, []).append(own["bias"])
                values.setdefault(name, []).append(decoded)
                tensors |= {f"{e}.{name}.{suffix}": tensor for suffix, tensor in own.items()}
        stacks = (
            [torch.stack(parts[name]) if name in parts else None for name in PROJECTIONS]
            for parts in (values, biases)
        )
        return tensors, *stacks

    @property
    def checkpoint(self):
        return self._stored[0]

    def create(self):
        """vLLM's runner, before any weight is loaded."""
        self.config = VllmConfig(**self.options)
        arguments = {"quant_config": KINDS[self.kind].config(), **ROUTING, **self.factory}
        checks = nullcontext()
        if not self.is_gated:
            arguments["ckpt_names"] = ("up_proj", "down_proj", None)
            # vLLM allows experts without a gate only on its own platforms.
            checks = patch.object(moe_config, "current_platform")
        with self._loading(), DEVICE, checks:
            sizes = (self.E, self.K, self.H, self.I)
            self.runner = FusedMoEFactory(*sizes, prefix=NAME, use_grouped_topk=True, **arguments)
        return self.runner

    def load(self):
        self.create()
        return self.read().finish()

    def read(self):
        tensors = self.checkpoint.items()
        with self._loading():
            list(self.runner.load_weights(tensors))
        return self

    def finish(self):
        model_config = SimpleNamespace(word_embeddings_untied_by_checkpoint=False)
        with self._loading():
            process_weights_after_loading(self.runner, model_config, DEVICE)
        return self

    @contextmanager
    def _loading(self):
        dtype = self.factory.get("params_dtype", torch.bfloat16)
        with set_current_vllm_config(self.config), set_default_torch_dtype(dtype):
            yield

    @property
    def method(self):
        return self.runner.routed_experts.quant_method

    def batch(self, tokens, seed=0):
        """Tokens and logits. No two logits of a token are close."""
        generator = torch.Generator().manual_seed(seed)
        x = torch.randn(tokens, self.H, generator=generator)
        logits = torch.rand(tokens, self.E, generator=generator).argsort() / 2 - 2
        return x.to(DEVICE, self.runner.moe_config.in_dtype), logits.to(DEVICE)

    @torch.inference_mode()
    def __call__(self, x, logits, **context):
        with set_forward_context(None, self.config, num_tokens=len(x), **context):
            return self.runner(x, logits)

    def verify(self, got, x, logits, parts=1):
        """`parts` ranks split I, and each quantizes its own part of FC1's output."""
        x, factor = x.cpu(), self.factory.get("routed_scaling_factor", 1.0)
        weights, ids = reference.route(
            logits.cpu(), self.K, renormalize=self.factory.get("renormalize", True), **ROUTING
        )
        tokens = x
        if self.factory.get("apply_router_weight_on_input"):
            tokens, weights = x * weights.to(x.dtype), torch.ones_like(weights)
        want = factor * sum(
            reference.moe(tokens, ids, weights, self._reference(part, parts))
            for part in range(parts)
        )
        if "shared_experts" in self.factory:
            want += x.flip(1)
        assert got.dtype == x.dtype
        assert_rows_close(got, want, self.family)

    def _reference(self, part, parts):
        _, (*first, down), (*first_biases, down_bias) = self._stored
        own = slice(part * self.I // parts, (part + 1) * self.I // parts)
        gate, up, *biases = (t if t is None else t[:, own] for t in (*first, *first_biases))
        limit, calibration = self.factory.get("swiglu_limit"), ()
        if KINDS[self.kind].input_scale and self.family in ("nvfp4", "fp8"):
            calibration = (float(self.input_scales[0].max()), self.input_scales[1])
        return reference.DenseExperts(
            *(gate, up, down[..., own], self.family, self.activation, limit and [limit] * self.E),
            (*biases, None if part else down_bias),
            *calibration,
        )

    def check(self, tokens=33, parts=1):
        batch = self.batch(tokens)
        self.verify(self(*batch), *batch, parts)
