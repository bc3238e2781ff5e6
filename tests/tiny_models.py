"""Tiny seeded transformers MoE models, saved as real checkpoints.

Every model has an MoE block at `LAYER`. For inputs of unit variance the router's logits and the
experts' pre-activations spread widely enough for groups, biases and limits to change the output.
"""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

HIDDEN, INTERMEDIATE, EXPERTS, TOP_K = 64, 32, 8, 3
LAYER = 1

_COMMON = dict(
    vocab_size=32,
    hidden_size=HIDDEN,
    num_hidden_layers=2,
    num_attention_heads=2,
    num_key_value_heads=2,
    num_experts_per_tok=TOP_K,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=2,
)
_MIXTRAL = dict(intermediate_size=INTERMEDIATE, num_local_experts=EXPERTS)
_QWEN = dict(intermediate_size=96, moe_intermediate_size=INTERMEDIATE, num_experts=EXPERTS)
_QWEN_SHARED = dict(_QWEN, shared_expert_intermediate_size=48)
_QWEN_HYBRID = dict(_QWEN_SHARED, head_dim=32, layer_types=["full_attention"] * 2)
_ROUTED = dict(moe_intermediate_size=INTERMEDIATE, n_routed_experts=EXPERTS)
_GROUPED = dict(_ROUTED, intermediate_size=96, n_group=4, topk_group=2, routed_scaling_factor=2.5)
_GLM = dict(_GROUPED, first_k_dense_replace=1, n_shared_experts=2)
_DEEPSEEK = dict(
    _GLM, q_lora_rank=16, kv_lora_rank=16, qk_rope_head_dim=8, qk_nope_head_dim=8, v_head_dim=16
)
_SPARSE_ATTENTION = dict(_DEEPSEEK, index_n_heads=2, index_head_dim=16)

# Keyed by model_type. Layer 0 is dense wherever the model allows it.
KINDS = {
    "deepseek_v2": dict(_DEEPSEEK, topk_method="group_limited_greedy"),
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _SPARSE_ATTENTION,
    "deepseek_v4": dict(
        _ROUTED,
        mlp_layer_types=["hash_moe", "moe"],
        swiglu_limit=3.0,
        num_key_value_heads=1,
        head_dim=32,
        q_lora_rank=16,
        o_groups=2,
        o_lora_rank=16,
    ),
    "glm4_moe": dict(_GLM, norm_topk_prob=False),
    "glm4_moe_lite": dict(_DEEPSEEK, n_group=1, topk_group=1),
    "glm_moe_dsa": _SPARSE_ATTENTION,
    # I = H here, and 2I = H elsewhere: a transposed read has the right shape in both.
    "gpt_oss": dict(_MIXTRAL, intermediate_size=HIDDEN),
    "granitemoe": _MIXTRAL,
    "llama4_text": dict(
        _MIXTRAL, num_experts_per_tok=1, intermediate_size_mlp=96, moe_layers=[1], head_dim=32
    ),
    "minimax": _MIXTRAL,
    "minimax_m2": dict(_MIXTRAL, head_dim=32),
    "mixtral": _MIXTRAL,
    "nemotron_h": dict(
        _GROUPED, layers_block_type=["mlp", "moe"], moe_shared_expert_intermediate_size=48
    ),
    "olmoe": dict(intermediate_size=INTERMEDIATE, num_experts=EXPERTS),
    "qwen2_moe": dict(_QWEN_SHARED, mlp_only_layers=[0]),
    "qwen3_5_moe_text": _QWEN_HYBRID,
    "qwen3_moe": dict(_QWEN, mlp_only_layers=[0], norm_topk_prob=True),
    "qwen3_next": dict(_QWEN_HYBRID, mlp_only_layers=[0]),
    "qwen3_vl_moe": dict(_QWEN, mlp_only_layers=[0], head_dim=32),
    "step3p7": dict(
        _ROUTED,
        intermediate_size=96,
        head_dim=32,
        mlp_layer_types=["dense", "sparse"],
        share_expert_dim=48,
        sliding_window=4,
        moe_router_scaling_factor=3.0,
        swiglu_limits=[0.0, 2.0],
        swiglu_limits_shared=[0.0, 4.0],
    ),
}

# Their experts work between two projections, so no single layer is the block.
LATENT = {
    "muse_spark": dict(
        _MIXTRAL, moe_intermediate_size=INTERMEDIATE, head_dim=32, moe_hidden_size=48
    ),
    "nemotron_h": dict(KINDS["nemotron_h"], moe_latent_size=48),
}

_VISION = {
    "muse_spark": dict(
        num_hidden_layers=1, hidden_size=16, intermediate_size=16, num_attention_heads=2
    ),
    "qwen3_vl_moe": dict(
        depth=1,
        hidden_size=16,
        intermediate_size=16,
        num_heads=2,
        out_hidden_size=HIDDEN,
        deepstack_visual_indexes=[],
    ),
    "step3p7": dict(
        num_hidden_layers=1, hidden_size=16, num_attention_heads=2, image_size=56, patch_size=14
    ),
}
_TOWERS = {
    "muse_spark": dict(
        audio_config=dict(hidden_sizes=[8] * 4, depths=[1] * 4, out_hidden_size=HIDDEN),
        out_hidden_size=64,
        projector_hidden_size=16,
    )
}


def build(kind, dtype=torch.float32, **overrides):
    """A model of type `kind`, the same on every call. `overrides` go into its text config."""
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    options = _COMMON | (LATENT | KINDS)[kind] | overrides
    auto = transformers.AutoModelForCausalLM
    if kind in _VISION:
        options = dict(text_config=options, vision_config=_VISION[kind], **_TOWERS.get(kind, {}))
        auto = transformers.AutoModelForImageTextToText
    config = transformers.AutoConfig.for_model(kind, **options)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = auto.from_config(config, dtype=dtype, experts_implementation="eager").eval()
        for layer in range(config.get_text_config().num_hidden_layers):
            for name, tensor in moe_block(model, layer).state_dict().items():
                if tensor.is_floating_point():
                    tensor.normal_(std=_spread(name))
    return model.requires_grad_(False)


def save(kind, folder, dtype=torch.float32, **overrides):
    """Builds a model, saves it under its published tensor names, and returns it."""
    model = build(kind, dtype, **overrides)
    model.save_pretrained(folder)
    return model


def save_nvfp4(folder, declared, calibrated=True, kind="deepseek_v3", scope=".experts."):
    """Saves a model in NVFP4, and returns a float32 one that holds the rounded weights.

    `declared` is its quantization_config or, without a quant_method, its hf_quant_config.json.
    Tensors with `scope` in their name are quantized. Expert e's input scales are e + 1 times
    1/64 (gate), 1/32 (up) and 1/8 (down).
    """
    save(kind, folder)
    rounded, changes = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        if scope not in name:
            continue
        data, scale, global_scale, rounded[name] = quantize(weight)
        *_, owner, projection, _ = name.split(".")
        e = int(owner) if owner.isdigit() else EXPERTS
        input_scale = torch.tensor(
            (e + 1) / dict(gate_proj=64, up_proj=32, down_proj=8)[projection]
        )
        if declared.get("quant_method") == "compressed-tensors":
            stored = dict(
                weight=None, weight_packed=data, weight_global_scale=1 / global_scale[None]
            )
            inputs = dict(input_global_scale=1 / input_scale[None])
        else:
            stored = dict(weight=data, weight_scale_2=global_scale)
            inputs = dict(input_scale=input_scale)
        stored |= dict(weight_scale=scale) | (inputs if calibrated else {})
        changes |= {name.removesuffix("weight") + key: value for key, value in stored.items()}
    edit_tensors(folder, rounded)
    auto = transformers.AutoModelForCausalLM
    model = auto.from_pretrained(folder, experts_implementation="eager").requires_grad_(False)
    edit_tensors(folder, changes)
    if "quant_method" in declared:
        edit_json(folder / "config.json", quantization_config=declared)
    else:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": declared}))
    return model


def quantize(weight):
    """ModelOpt's packed data, block scales, global scale and rounded values for a matrix."""
    quantizer = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    packed, scale, global_scale = quantizer.quantize(weight, 16)
    rounded = packed.dequantize(
        torch.float32, scale=scale, double_scale=global_scale, block_sizes={-1: 16}
    )
    return packed._quantized_data, scale, global_scale, rounded


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: content[key] for key in content if key not in drop}))


def edit_tensors(folder, changes):
    """Replaces or adds tensors; None removes one."""
    tensors = load_file(folder / "model.safetensors") | changes
    kept = {
        k: v.clone(memory_format=torch.contiguous_format)
        for k, v in tensors.items()
        if v is not None
    }
    (folder / "model.safetensors").unlink()
    save_file(kept, folder / "model.safetensors")


def moe_block(model, layer=LAYER):
    """The feed-forward module of a decoder layer."""
    decoder = getattr(model.model, "language_model", model.model)
    children = dict(decoder.layers[layer].named_children())
    names = ("mlp", "block_sparse_moe", "feed_forward", "mixer")
    return next(children[name] for name in names if name in children)


def moe_output(model, x, layer=LAYER):
    """transformers' own output of that module for tokens x, [T, H] -> [T, H]."""
    output = moe_block(model, layer)(x[None])
    return (output[0] if isinstance(output, tuple) else output).reshape(x.shape)


def _spread(name):
    if "gate_proj" in name or "up_proj" in name:
        return 0.5  # pre-activations of about 4, so that some pass gpt-oss's limit of 7
    return 0.3 if "bias" in name else 0.15
