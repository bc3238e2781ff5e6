"""Has transformers read a checkpoint's JSON files, with the tolerance and errors of our readers."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import GENERATION_CONFIG_NAME

from epmoe.checkpoints import Checkpoint
from epmoe.checkpoints.files import CONFIG, Files, MissingFileError
from epmoe.checkpoints.models import WRAPPERS
from epmoe.checkpoints.names import LAYER


def skeleton(checkpoint: Checkpoint) -> Any:
    """The model without memory. It is always transformers' own code, never the checkpoint's."""
    files = checkpoint.files
    numbers = [int(prefix[1]) for prefix in map(LAYER.match, checkpoint.tensors.shard_of) if prefix]
    checkpoint.config.check_depth(max(numbers, default=-1) + 1)
    # Our reader names the key of an unknown activation; transformers would not.
    checkpoint.config.activation(0, shared=False)
    with _reading(files, CONFIG, files.path(CONFIG).parent) as folder:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)  # transformers gets floats
            if getattr(each, "output_router_logits", False):  # as training leaves it
                each.output_router_logits = False
        auto: Any = transformers.AutoModelForCausalLM
        if config.model_type in WRAPPERS:
            auto = transformers.AutoModelForImageTextToText
        with torch.device("meta"):
            dtype = config.dtype or torch.bfloat16
            return auto.from_config(config, dtype=dtype, trust_remote_code=False)


def generation_config(files: Files) -> Any:
    """None if the checkpoint has none."""
    with suppress(MissingFileError):
        stored = files.path(GENERATION_CONFIG_NAME).parent
        with _reading(files, GENERATION_CONFIG_NAME, stored) as folder:
            return transformers.GenerationConfig.from_pretrained(folder)
    return None


def tokenizer(files: Files) -> Any:
    with _reading(files, "the tokenizer", files.folder) as folder:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


@contextmanager
def _reading(files: Files, what: str, folder: Path | None) -> Iterator[Path | str]:
    """The folder, or without one the hub id. transformers takes only UTF-8 without a BOM."""
    try:
        paths = list(folder.iterdir()) if folder else []
        encodings = {path: _encoding(path) for path in paths}
        if set(encodings.values()) <= {"utf-8"}:
            yield folder or files.name
            return
        with tempfile.TemporaryDirectory() as twin:
            for path, encoding in encodings.items():
                if encoding == "utf-8":
                    Path(twin, path.name).symlink_to(path.absolute())
                else:
                    Path(twin, path.name).write_text(path.read_text(encoding), "utf-8")
            yield twin
    except Exception as error:  # a bad value raises whatever the code that first uses it does
        reason = " ".join(str(error).split())
        raise ValueError(
            f"transformers cannot use {what} of {files.name}: {type(error).__name__}: {reason}"
        ) from error


def _encoding(path: Path) -> str:
    if path.suffix != ".json" or not path.is_file():
        return "utf-8"
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
