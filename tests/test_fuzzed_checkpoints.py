"""Any damage to a checkpoint gives a result or a clear error, quickly and in little memory."""

import json
import math
import random
import resource
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny_models
import torch
from read_back import MLP, UP5, refused
from safetensors.torch import load_file, save
from tiny_models import HIDDEN, LAYER, edit_json, edit_tensors

import epmoe
from epmoe.checkpoints import files, open_layer
from epmoe.integrations.transformers import load

VALUES = [None, True, -1, 0, 1, 3, 48, 2**24, 2**31 - 1, 2**64, 10**400, 0.5, math.nan, math.inf]
VALUES += ["", "fp8", "NVFP4", "mxfp4", "..", "/", "\0", "\ud800", "config.json", "x" * 5000]
VALUES += ["F4", "F6_E2M3", "C64", "BOOL", "I32", "U8", [], [0], [2**62, 0], [[]], {}, {"": {}}]
DTYPES = [torch.bool, torch.uint8, torch.int8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2]
DTYPES += [torch.float8_e8m0fnu, torch.float16, torch.float64, torch.complex64]


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


@contextmanager
def memory_cap(room=2**29):
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (used + room, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def sharded(folder):
    tiny_models.build("qwen2_moe").save_pretrained(folder, max_shard_size="200KB")


def stacked(folder):
    tiny_models.save("gpt_oss", folder)


def nvfp4(folder):
    groups = {"group_0": {"weights": {"block_structure": None}, "input_activations": {"a": 1}}}
    declared = {"quant_algo": "NVFP4", "quantized_layers": {MLP[:-1]: {"quant_algo": "NVFP4"}}}
    tiny_models.save_nvfp4(folder, declared | {"config_groups": groups}, scope="experts.")


def block_fp8(folder):
    tiny_models.save("mixtral", folder, num_local_experts=3)
    changes = {}
    for name, weight in load_file(folder / files.SINGLE_FILE).items():
        if ".experts." in name or "q_proj" in name:
            scale = {name + "_scale_inv": torch.full((1, 1), 0.01)}
            changes |= {name: (weight * 100).to(torch.float8_e4m3fn)} | scale
    edit_tensors(folder, changes)
    declared = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    edit_json(folder / files.CONFIG, quantization_config=declared)


def with_another_value(tree, draw):
    """One entry at any depth is dropped or replaced. Numbers are often just off."""
    if isinstance(tree, dict | list) and tree and draw.random() < 0.97:
        key = draw.choice(list(tree) if isinstance(tree, dict) else range(len(tree)))
        if draw.random() < 0.1:
            del tree[key]
        else:
            tree[key] = with_another_value(tree[key], draw)
        return tree
    if type(tree) is int and draw.random() < 0.5:
        return draw.choice([tree - 1, 2 * tree, 2**20, 2**24])
    return draw.choice(VALUES)


def with_another_tensor(path, draw):
    """The file stays well formed."""
    tensors = load_file(path)
    old = tensors.pop(name := draw.choice(sorted(tensors)))
    shapes = [(), (1,), (0,), (2**40, 0), old.shape[::-1], (1, *old.shape), (old.numel(),)]
    if (way := draw.randrange(5)) == 0:
        tensors[name] = torch.ones(draw.choice(shapes)).to(old.dtype)
    elif way == 1:
        tensors[name] = torch.ones(old.shape).to(draw.choice(DTYPES))
    elif way == 2:
        value = draw.choice([0, -1, 1e-40, 3e38, math.inf, math.nan])
        tensors[name] = torch.full(old.shape, value).to(old.dtype)
    elif way == 3:
        tensors |= {name: old, name + draw.choice(["_scale", "_scale_inv", ".x"]): old.clone()}
    return save(tensors)


def damaged(path, draw):
    data, way = path.read_bytes(), draw.random()
    is_json = path.suffix == ".json"
    end = len(data) if is_json else 8 + int.from_bytes(data[:8], "little")  # of the header
    if way < 0.05:
        return data[: draw.randrange(len(data))]
    if way < 0.2:
        at = draw.randrange(draw.choice([min(8, end), end]))
        return data[:at] + draw.randbytes(1) + data[at + 1 :]
    if is_json:
        return json.dumps(with_another_value(json.loads(data), draw)).encode()
    if way > 0.4:
        return with_another_tensor(path, draw)
    header = json.dumps(with_another_value(json.loads(data[8:end]), draw)).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def one_layer(folder):
    layer = epmoe.MoE.from_pretrained(folder, LAYER, device="cpu")
    assert layer(torch.ones(1, HIDDEN)).shape == (1, HIDDEN)


def whole_model(folder):
    load(folder, device="cpu")


def fuzz(folder, read, seeds):
    read(folder)
    paths, refusals = sorted(folder.iterdir()), 0
    for seed in seeds:
        draw = random.Random(seed)
        path = draw.choice(paths)
        original, new = path.read_bytes(), damaged(path, draw)
        path.write_bytes(new)
        start = time.process_time()
        try:
            with memory_cap():
                read(folder)
        except ValueError as error:
            refusals += 1
            named = (str(folder), ".json", ".weight", "layers.", "no experts")
            assert any(part in str(error) for part in named), (seed, path.name)
        assert time.process_time() - start < 5, (seed, path.name)
        path.write_bytes(original)
    assert len(seeds) / 20 < refusals < len(seeds)


@pytest.mark.parametrize(("read", "count"), [(one_layer, 120), (whole_model, 30)])
@pytest.mark.parametrize("write", [sharded, stacked, nvfp4, block_fp8])
def test_any_damage_gives_a_result_or_a_clear_error(tmp_path, write, read, count):
    write(tmp_path)
    fuzz(tmp_path, read, range(count))


@pytest.mark.parametrize(
    ("read", "key", "message"),
    [
        (one_layer, "moe_intermediate_size", "experts.0.gate_proj.weight has shape"),
        (whole_model, "vocab_size", "of shape [16777216, 64]"),
        (whole_model, "num_hidden_layers", "an integer from 1 to 2"),
    ],
)
def test_sizes_are_compared_before_they_are_allocated(tmp_path, read, key, message):
    sharded(tmp_path)
    edit_json(tmp_path / files.CONFIG, **{key: 2**24})
    with memory_cap(), refused(message):
        read(tmp_path)


def test_a_huge_empty_tensor_costs_nothing(tmp_path):
    stacked(tmp_path)
    edit_tensors(tmp_path, {"model.norm.weight": torch.ones(2**50, 0)})
    with memory_cap(), refused("model.norm.weight has another shape"):
        whole_model(tmp_path)


def test_a_huge_json_file_is_not_read(tmp_path):
    with (tmp_path / files.CONFIG).open("wb") as file:
        file.truncate(2**32)
    with memory_cap(), refused(files.CONFIG, f"{2**32} bytes"):
        open_layer(tmp_path, LAYER)


def test_an_index_stays_in_its_folder_but_its_files_may_be_links(tmp_path):
    """As in the hub's cache."""
    sharded(blobs := tmp_path / "blobs")
    (folder := tmp_path / "snapshot" / "sub").mkdir(parents=True)
    folder = folder.parent
    for blob in blobs.iterdir():
        (folder / blob.name).symlink_to(Path("..", "blobs", blob.name))
    one_layer(folder)

    shard_of = json.loads((folder / files.INDEX).read_text())["weight_map"]
    shard = shard_of[UP5 + ".weight"]
    ways_out = ["../blobs/", "sub/../../blobs/", "..\\blobs\\", f"{blobs}/", f"/{blobs}/", "C:"]
    for way in ways_out:
        edit_json(folder / files.INDEX, weight_map=shard_of | {UP5 + ".weight": way + shard})
        with refused("must lie inside"):
            one_layer(folder)


def test_a_shard_that_changes_while_it_is_open_is_refused(tmp_path):
    stacked(tmp_path)
    layer = open_layer(tmp_path, LAYER)
    edit_tensors(tmp_path, {"a": torch.ones(1000)})
    with refused("cannot read", "has changed"):
        layer.expert(0)
