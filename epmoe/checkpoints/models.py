"""What each `model_type` computes, and the values that its config class gives absent keys."""

from dataclasses import dataclass, field, replace
from typing import Any

from epmoe.checkpoints import names

# What a model does unless its entry says otherwise.
PLAIN: dict[str, Any] = {
    "scoring_func": "softmax",
    "norm_topk_prob": True,
    "topk_method": "greedy",
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 1.0,
    "hidden_act": "silu",
    "swiglu_limit": None,
    "swiglu_limits": None,
    "swiglu_limits_shared": None,
    "mlp_bias": False,
}

# Other spellings of a key.
ALIASES = {
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "num_experts_per_tok": ("moe_top_k",),
    "scoring_func": ("moe_router_activation",),
    "norm_topk_prob": ("norm_expert_weight",),
    "routed_scaling_factor": ("moe_router_scaling_factor",),
    "share_expert_dim": ("share_expert_dims",),
    "hidden_act": ("mlp_hidden_act",),
}


@dataclass(frozen=True)
class Model:
    namings: tuple[names.Naming, ...]
    sizes: tuple[int, int, int, int | None]  # the defaults of H, I, E and K
    # Keys that the config may set, with their defaults.
    options: dict[str, Any] = field(default_factory=lambda: {"hidden_act": "silu"})
    # Keys that the model's code ignores, with what it does. A config may only repeat them:
    # implementations disagree about any other value.
    fixed: dict[str, Any] = field(default_factory=dict)
    width_key: str = "moe_intermediate_size"
    shared_key: str | None = None  # the shared expert's width, or "n_shared_experts"
    latent_key: str | None = None  # where it is set, the block projects tokens to this size
    limited_activation: str = "silu"  # replaces `hidden_act` wherever there is a limit
    selection_bias: bool = False
    logit_bias: bool = False
    weight_on_input: bool = False
    either_orientation: bool = False  # the fused tensors are published both ways round

    @property
    def defaults(self) -> dict[str, Any]:
        keys = ("hidden_size", self.width_key, "num_experts", "num_experts_per_tok")
        return dict(zip(keys, self.sizes, strict=True)) | self.options

    def like(self, sizes: tuple[int, int, int, int | None], **options: Any) -> "Model":
        return replace(self, sizes=sizes, options=self.options | options)


_SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
_GROUPED = {"norm_topk_prob": True, "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1.0}

_MIXTRAL = Model(names.MIXTRAL, (4096, 14336, 8, 2), width_key="intermediate_size")
_QWEN = Model(names.QWEN, (2048, 1408, 60, 4))
_QWEN_SHARED = replace(_QWEN, shared_key="shared_expert_intermediate_size")
_GLM = Model(
    names.DEEPSEEK,
    (4096, 1408, 128, 8),
    {**_GROUPED, "hidden_act": "silu", "n_shared_experts": 1},
    _SIGMOID,
    shared_key="n_shared_experts",
    selection_bias=True,
)
_DEEPSEEK_V3 = _GLM.like((7168, 2048, 256, 8), n_group=8, topk_group=4, routed_scaling_factor=2.5)

MODELS = {
    "deepseek_v2": Model(
        names.DEEPSEEK,
        (4096, 1407, 64, None),
        {
            "hidden_act": "silu",
            "n_shared_experts": 2,
            "topk_method": "greedy",
            "n_group": None,
            "topk_group": None,
            "routed_scaling_factor": 1.0,
        },
        {"norm_topk_prob": False},
        shared_key="n_shared_experts",
    ),
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": Model(
        names.DEEPSEEK_V4,
        (4096, 2048, 256, 6),
        {"scoring_func": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 10.0},
        {"topk_method": "noaux_tc", "n_shared_experts": 1},
        shared_key="n_shared_experts",
        selection_bias=True,
    ),
    "glm4_moe": _GLM,
    "glm4_moe_lite": _GLM.like((2048, 1536, 64, 4), routed_scaling_factor=1.8),
    "glm_moe_dsa": _GLM.like((6144, 2048, 256, 8), routed_scaling_factor=2.5),
    "gpt_oss": Model(
        names.GPT_OSS,
        (2880, 2880, 128, 4),
        {},
        {"swiglu_limit": 7.0, "swiglu_alpha": 1.702},
        width_key="intermediate_size",
        limited_activation="swigluoai",
        logit_bias=True,
    ),
    "granitemoe": Model(names.GRANITE, (4096, 11008, 8, 2), width_key="intermediate_size"),
    "kimi_k2": _DEEPSEEK_V3,
    "llama4_text": Model(
        names.LLAMA4,
        (5120, 8192, 16, 1),
        fixed={"scoring_func": "sigmoid", "norm_topk_prob": False},
        width_key="intermediate_size",
        shared_key="intermediate_size",
        weight_on_input=True,
    ),
    "minimax": _MIXTRAL,
    "minimax_m2": replace(
        _MIXTRAL, sizes=(3072, 1536, 256, 8), fixed=_SIGMOID, selection_bias=True
    ),
    "mixtral": _MIXTRAL,
    "muse_spark_text": Model(
        names.MUSE_SPARK,
        (8192, 4096, 256, 8),
        {"hidden_act": "silu", "routed_scaling_factor": 1.0, "moe_hidden_size": 4096},
        _SIGMOID,
        latent_key="moe_hidden_size",
        selection_bias=True,
    ),
    "nemotron_h": Model(
        names.NEMOTRON,
        (4096, 7688, 8, 2),
        {**_GROUPED, "hidden_act": "relu2", "moe_shared_expert_intermediate_size": 7688},
        _SIGMOID,
        shared_key="moe_shared_expert_intermediate_size",
        latent_key="moe_latent_size",
        selection_bias=True,
    ),
    "olmoe": replace(_QWEN, width_key="intermediate_size").like(
        (2048, 2048, 64, 8), norm_topk_prob=False
    ),
    "qwen2_moe": _QWEN_SHARED.like(
        _QWEN.sizes, norm_topk_prob=False, shared_expert_intermediate_size=5632
    ),
    "qwen3_5_moe_text": _QWEN_SHARED.like((2048, 512, 256, 8), shared_expert_intermediate_size=512),
    "qwen3_moe": _QWEN.like((2048, 768, 128, 8), norm_topk_prob=False),
    "qwen3_next": _QWEN_SHARED.like(
        (2048, 512, 512, 10), norm_topk_prob=True, shared_expert_intermediate_size=512
    ),
    "qwen3_vl_moe_text": replace(_QWEN, either_orientation=True),
    "step3p5": Model(
        names.STEP,
        (4096, 1280, 288, 8),
        {
            "routed_scaling_factor": 1.0,
            "share_expert_dim": 1280,
            "swiglu_limits": None,
            "swiglu_limits_shared": None,
        },
        _SIGMOID,
        shared_key="share_expert_dim",
        limited_activation="swiglustep",
        selection_bias=True,
    ),
}

# Multimodal models, and the type of a `text_config` that does not state its own.
WRAPPERS = {
    "kimi_k25": "deepseek_v3",
    "llama4": "llama4_text",
    "muse_spark": "muse_spark_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
    "step3p7": "step3p5",
}
