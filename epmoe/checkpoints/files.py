"""The files of a checkpoint, in a folder or on the hub, and the tensors in them."""

import json
import os
from bisect import bisect_left
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HFValidationError

from epmoe.checkpoints.shard import Shape, Shard
from epmoe.checkpoints.validity import check_finite

CONFIG = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_LARGEST_JSON = 2**28  # bytes: an index of two million tensors


class MissingFileError(ValueError):
    """The checkpoint has no file of that name."""


class Files:
    """A local folder, or one commit of a hub repository whose files arrive on first use."""

    def __init__(self, model: str | os.PathLike[str]) -> None:
        self.name = os.fspath(model)
        folder = Path(os.path.expanduser(model))
        self.folder = folder if folder.is_dir() else None
        self._commit: str | None = None
        self._optional: dict[str, dict[str, Any]] = {}
        if self.folder is None:
            if not isinstance(model, str) or folder.exists():
                raise ValueError(f"{self.name} is not a folder; pass the one that holds {CONFIG}")
            # The cache names a snapshot after its commit. Staying on that commit keeps a push
            # to the repository from mixing two versions.
            self._commit = self.path(CONFIG).parent.name

    def path(self, file: str) -> Path:
        if self.folder is not None:
            if not os.path.isfile(self.folder / file):
                raise MissingFileError(f"{self.name} has no file {file}; download it again")
            return self.folder / file
        try:
            return Path(hf_hub_download(self.name, file, revision=self._commit))
        except HFValidationError as error:
            raise ValueError(
                f"{self.name} is not a folder, nor a hub id such as org/model; check the path"
            ) from error
        except (EntryNotFoundError, OSError) as error:
            kind = MissingFileError if isinstance(error, EntryNotFoundError) else ValueError
            raise kind(
                f"{self.name} is not a local folder, and the hub did not supply its {file}: {error}"
            ) from error

    def json(self, file: str) -> dict[str, Any]:
        path = self.path(file)
        try:
            if (size := path.stat().st_size) > _LARGEST_JSON:
                raise ValueError(f"it has {size} bytes; the most is {_LARGEST_JSON}")
            content = json.loads(path.read_bytes())
        except (OSError, RecursionError, ValueError) as error:
            raise ValueError(f"cannot read {path} as JSON: {error}") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
        return content

    def optional_json(self, file: str) -> dict[str, Any]:
        """Empty if there is no such file. It is looked for once."""
        if file not in self._optional:
            try:
                self._optional[file] = self.json(file)
            except MissingFileError:
                self._optional[file] = {}
        return self._optional[file]


class Tensors:
    """Tensors by name. A shard is opened when a tensor in it is first needed."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self._opened: dict[str, Shard] = {}
        # The single file goes first, as in transformers: saving again can leave a stale index.
        try:
            self.shard_of = dict.fromkeys(self._open(SINGLE_FILE).entries, SINGLE_FILE)
        except MissingFileError:
            self.shard_of = _read_index(files)
        self._sorted = sorted(self.shard_of)

    def under(self, prefix: str) -> list[str]:
        """The names that start so, in order."""
        first, last = (bisect_left(self._sorted, prefix + end) for end in ("", "\U0010ffff"))
        return self._sorted[first:last]

    def require(self, name: str) -> None:
        if name not in self.shard_of:
            raise ValueError(
                f"{self.files.name} has no tensor {name}; the checkpoint is incomplete, "
                f"or {CONFIG} belongs to another one"
            )

    def shape(self, name: str) -> Shape:
        return self._locate(name).shape(name)

    def dtype(self, name: str) -> torch.dtype:
        return self._locate(name).dtype(name)

    def check_shape(self, name: str, shape: Shape) -> None:
        if (found := self.shape(name)) != shape:
            raise ValueError(
                f"{name} has shape {list(found)} but {CONFIG} implies {list(shape)}; "
                "check that the two belong together"
            )

    def read(self, name: str, shape: Shape, index: int | slice | None = None) -> torch.Tensor:
        """Copies out a tensor that must have `shape`, or only `index` of its first axis."""
        self.check_shape(name, shape)
        return self._locate(name).read(name, index)

    def read_floats(
        self, name: str, shape: Shape, index: int | slice | None = None
    ) -> torch.Tensor:
        """Like `read`, for a tensor that must hold real values rather than quantized codes."""
        values = self.read(name, shape, index)
        if not values.is_floating_point() or values.element_size() < 2:
            raise ValueError(
                f"{name} holds {values.dtype} where a float of 16 bits or more belongs; "
                "if it is quantized, its scales are missing"
            )
        return values

    def read_weights(
        self, name: str, shape: Shape, index: int | slice | None = None
    ) -> torch.Tensor:
        """Like `read_floats`, for values that must be finite."""
        check_finite(name, values := self.read_floats(name, shape, index))
        return values

    def _locate(self, name: str) -> Shard:
        self.require(name)
        file = self.shard_of[name]
        try:
            shard = self._open(file)
        except ValueError as error:
            raise ValueError(f"cannot read {name}: {error}") from error
        if name not in shard.entries:
            raise ValueError(
                f"{INDEX} puts {name} in {file}, which does not hold it; download both again"
            )
        return shard

    def _open(self, file: str) -> Shard:
        if file not in self._opened:
            self._opened[file] = Shard(self.files.path(file))
        return self._opened[file]


def _read_index(files: Files) -> dict[str, str]:
    try:
        shard_of = files.json(INDEX).get("weight_map")
    except MissingFileError as error:
        raise ValueError(
            f"found neither {SINGLE_FILE} nor {INDEX} for {files.name}; only safetensors "
            "checkpoints are read"
        ) from error
    if not isinstance(shard_of, dict) or not all(isinstance(f, str) for f in shard_of.values()):
        raise ValueError(f"{INDEX} of {files.name} needs a weight_map from tensors to file names")
    for file in set(shard_of.values()):
        # The name is judged, not its target, because hub caches link to blobs outside the folder.
        # Windows paths split at both kinds of slash.
        name = PureWindowsPath(file)
        if name.anchor or ".." in name.parts:
            raise ValueError(f"{INDEX} names {file!r}; shards must lie inside {files.name}")
    return shard_of
