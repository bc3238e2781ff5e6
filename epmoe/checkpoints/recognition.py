"""Chooses the encoding of a set of experts, from their tensors' names and the configs."""

from dataclasses import replace
from typing import Any

from epmoe.checkpoints.encodings import ENCODINGS, OPEN_LABELS, Encoding
from epmoe.checkpoints.files import CONFIG, Files
from epmoe.checkpoints.names import Layout
from epmoe.checkpoints.projection import Projection
from epmoe.checkpoints.quantized import has_shapes_of

MODELOPT_CONFIG = "hf_quant_config.json"
_READABLE = "use an unquantized checkpoint, or one in NVFP4, FP8, 128 x 128 FP8, MXFP8 or MXFP4"


def recognize(layout: Layout, sample: Projection, config: dict[str, Any]) -> Encoding | None:
    """How the experts of `layout` are quantized, or None if they are not.

    The tensors' names decide, because a config describes the whole model and its parts can differ.
    The config rules out formats that use the same names for something else. Only if several
    remain is a shard opened, for the shapes of `sample`, which is the same on every rank.
    """
    tensors, pattern = sample.tensors, layout.pattern()
    names = (name for stem in layout.stems for name in tensors.under(stem))
    found = {match[1]: match[0] for match in map(pattern.match, names) if match}
    suffixes = found.keys() - {layout.bias, ".bias"}
    extra = sorted(suffixes - {layout.weight})
    if not extra:
        return None

    declared = _declaration(tensors.files, config)
    if declared.get("transform_config"):
        raise ValueError(
            f"{CONFIG} of {tensors.files.name} has a transform_config, but epmoe does not rotate "
            "activations; use a checkpoint quantized without transforms"
        )
    method = str(declared.get("quant_method") or "")
    label = str(_stated_format(declared, sample.name) or method)
    allowed = _allowed(label.lower(), method.lower())
    if not layout.weight:
        allowed = [encoding.for_parameter() for encoding in allowed]
    if label.lower() in OPEN_LABELS:
        allowed = [each for each in allowed if suffixes.issuperset(each.required)]
    closest = _closest(allowed, suffixes)
    if not closest:
        raise ValueError(
            f"{found[extra[0]]} belongs to experts quantized as "
            f"{label or 'a format that no config names'}; {_READABLE}"
        )
    encoding = closest[0] if len(closest) == 1 else _by_shape(closest, sample)
    if encoding.format.block_rows > 1:
        _check_tiles(declared, encoding, sample)
    return replace(encoding, weight_only=_is_weight_only(declared, label))


def _allowed(label: str, method: str) -> list[Encoding]:
    """A model that was quantized twice has a label from each time, but the later must be known."""
    if label in OPEN_LABELS:
        return list(ENCODINGS)
    if not any(label in encoding.labels for encoding in ENCODINGS):
        return []
    return [each for each in ENCODINGS if label in each.labels or method in each.labels]


def _closest(encodings: list[Encoding], suffixes: set[str]) -> list[Encoding]:
    """Near misses count, so that a tensor too few or too many is later reported as such."""
    distances = {e: len((suffixes - {e.input_scale}) ^ set(e.required)) for e in encodings}
    return [each for each, distance in distances.items() if distance == min(distances.values())]


def _by_shape(encodings: list[Encoding], sample: Projection) -> Encoding:
    for encoding in encodings:
        if has_shapes_of(encoding, sample):
            return encoding
    data, scale = (sample.name + suffix for suffix in encodings[0].required[:2])
    raise ValueError(
        f"{scale} has shape {list(sample.tensors.shape(scale))} and its data "
        f"{list(sample.tensors.shape(data))}, which is no known format of the "
        f"{sample.rows} x {sample.columns} matrix that {CONFIG} implies; {_READABLE}"
    )


def _check_tiles(declared: dict[str, Any], encoding: Encoding, sample: Projection) -> None:
    """Tiles of another size can give a grid of scales of the same shape."""
    sizes = [_section(g, "weights", CONFIG).get("block_structure") for g in _groups(declared)]
    for size in (declared.get("weight_block_size"), *sizes):
        if size not in (None, [encoding.format.block_rows, encoding.format.block]):
            raise ValueError(
                f"{sample.name}{encoding.scale} is for blocks of {size}, says {CONFIG}; {_READABLE}"
            )


def _declaration(files: Files, config: dict[str, Any]) -> dict[str, Any]:
    """What the checkpoint says about its quantization. ModelOpt may use either file, or both."""
    in_config = _section(config, "quantization_config", CONFIG) or _section(
        _section(config, "text_config", CONFIG), "quantization_config", CONFIG
    )
    own_file = files.optional_json(MODELOPT_CONFIG)
    return in_config | _section(own_file, "quantization", MODELOPT_CONFIG)


def _stated_format(declared: dict[str, Any], projection: str) -> Any:
    """The entry for the projection, or a module around it, in a mixed model; else the model's."""
    modules = _section(declared, "quantized_layers", MODELOPT_CONFIG)
    while projection and projection not in modules:
        projection = projection.rpartition(".")[0]
    own = _section(modules, projection, MODELOPT_CONFIG).get("quant_algo")
    return own or declared.get("quant_algo") or declared.get("format")


def _is_weight_only(declared: dict[str, Any], label: str) -> bool:
    inputs = [group.get("input_activations") for group in _groups(declared)]
    return label.lower() == "w4a16_nvfp4" or (bool(inputs) and not any(inputs))


def _groups(declared: dict[str, Any]) -> list[dict[str, Any]]:
    groups = _section(declared, "config_groups", CONFIG)
    return [_section(groups, name, CONFIG) for name in groups]


def _section(parent: dict[str, Any], key: str, file: str) -> dict[str, Any]:
    section = parent.get(key)
    if not isinstance(section, dict | None):
        raise ValueError(f"{key} in {file} must be a JSON object, not a {type(section).__name__}")
    return section or {}
