"""Which of vLLM's activations, with which constants, are epmoe's of the same name."""

from vllm.model_executor.layers.fused_moe import FusedMoEConfig

from epmoe.formats import ACTIVATIONS
from epmoe.integrations.vllm.refusal import NotServed

# What vLLM takes each constant to be where a model leaves it out.
_DEFAULTS = {
    "swiglu_alpha": 1.0,
    "swiglu_beta": 0.0,
    "activation_situ_beta": None,
    "activation_situ_linear_beta": None,
}
# The constants that epmoe's formula has instead. vLLM's "swigluoai" is missing, because its gate
# and up alternate row by row.
_FIXED: dict[str, dict[str, float]] = {
    "silu": {},
    "gelu": {},
    "gelu_tanh": {},
    "swiglustep": {},
    "relu2_no_mul": {},
    "swigluoai_uninterleave": {"swiglu_alpha": 1.702, "swiglu_beta": 1.0},
    "situ": {"activation_situ_beta": 4.0, "activation_situ_linear_beta": 25.0},
}


def check_activation(config: FusedMoEConfig) -> None:
    name, limit = config.activation.value, config.swiglu_limit
    if name not in _FIXED:
        raise NotServed(f"its activation is {name!r}")
    for constant, ours in (_DEFAULTS | _FIXED[name]).items():
        given = getattr(config, constant)
        if (_DEFAULTS[constant] if given is None else given) != ours:
            raise NotServed(f"its {name!r} has {constant}={given}, where epmoe's has {ours}")
    if limit is None:
        is_defined = name != "swigluoai_uninterleave"
    else:
        is_defined = limit > 0 and ACTIVATIONS[name].takes_limit
    if not is_defined:
        raise NotServed(f"its {name!r} has swiglu_limit={limit}")
