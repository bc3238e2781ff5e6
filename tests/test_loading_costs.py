"""Loading takes little memory beyond what it keeps, few launches, and one look at each file."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import tiny_models
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from epmoe import Experts, Weight
from epmoe.checkpoints.files import Files
from epmoe.formats import FAMILIES, codec
from epmoe.integrations.transformers import load

# In a process of its own, whose heap has no free room yet. The first load is a warm-up.
MEASURE = """
import re, sys, torch
from epmoe.formats import codec
from epmoe.integrations.transformers import load

def mib(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) / 1024

torch.set_num_threads(1)
codec.PIECE["cpu"] = 2**17
load(sys.argv[1], "nvfp4", device="cpu")
before = mib("VmRSS")
model = load(sys.argv[2], "nvfp4", device="cpu", dtype=torch.bfloat16)
experts = model.model.layers[0].mlp.moe.experts
kept = [*model.parameters(), *experts.fc1.tensors.values(), *experts.fc2.tensors.values()]
print(mib("VmHWM") - before - sum(tensor.nbytes for tensor in kept) / 2**20)
"""


def test_load_needs_one_expert_beyond_what_it_keeps(tmp_path):
    """In float32, each of the embeddings has 64 MiB, and each of 4 experts 24."""
    if "VmHWM" not in Path("/proc/self/status").read_text():
        pytest.skip("this kernel keeps no high-water mark")
    tiny_models.save("mixtral", small := tmp_path / "small")
    sizes = dict(hidden_size=512, intermediate_size=4096, num_local_experts=4, vocab_size=2**15)
    tiny_models.save("mixtral", large := tmp_path / "large", num_hidden_layers=1, **sizes)
    command = [sys.executable, "-c", MEASURE, small, large]
    root = Path(__file__).parent.parent
    # Otherwise malloc keeps 10 to 15 MiB of what is freed, by chance.
    environment = {**os.environ, "MALLOC_MMAP_THRESHOLD_": str(2**17)}
    assert float(subprocess.check_output(command, cwd=root, env=environment)) < 2 * 24


def matrices(count, width, hidden):
    generator = torch.Generator().manual_seed(0)
    shapes = [(count, width, hidden), (count, width, hidden), (count, hidden, width)]
    return [
        torch.randn(shape, generator=generator)
        * torch.randn(shape[1], 1, generator=generator).exp()
        for shape in shapes
    ]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_of_the_pieces_changes_no_bit(device, monkeypatch, family):
    dense = [each.to(device) for each in matrices(2, 272, 400)]
    fp8 = [Weight(w.to(torch.float8_e4m3fn), w.abs().amax(2) / 99) for w in dense]

    def packed():
        both = Experts.from_dense(*dense, family)
        return both.dequantize(), Experts.from_quantized(
            *fp8, family, weight_format="fp8"
        ).dequantize()

    whole = packed()
    monkeypatch.setitem(codec.PIECE, device.type, 1)
    torch.testing.assert_close(packed(), whole, rtol=0, atol=0)


def test_packing_an_expert_takes_few_launches(monkeypatch):
    """At 10 microseconds each, 128 experts then take a quarter of a second."""
    monkeypatch.setenv("TRITON_INTERPRET", "1")  # so that it takes the steps of a GPU
    calls = Counter()

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            calls[function] += not function.is_view
            return function(*arguments, **options or {})

    dense = matrices(16, 64, 128)
    with Counting():
        Experts.from_dense(*dense, "nvfp4_a16")
    assert calls.total() < 16 * 190
    assert calls[torch.ops.aten._local_scalar_dense.default] <= 16 * 3  # each waits for the device


def test_load_looks_for_no_file_once_for_each_layer(tmp_path, monkeypatch):
    """On the hub, each look may be a request."""
    tiny_models.build("mixtral", num_hidden_layers=6).save_pretrained(tmp_path)
    scales = {f"model.layers.{n}.self_attn.o_proj.weight": torch.ones(64, 64) for n in range(6)}
    codes = {name: value.to(torch.float8_e4m3fn) for name, value in scales.items()}
    tiny_models.edit_tensors(tmp_path, codes | {f"{name}_scale": torch.ones(()) for name in codes})
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {}}))
    looks, path = [], Files.path
    monkeypatch.setattr(Files, "path", lambda self, file: looks.append(file) or path(self, file))
    load(tmp_path, device="cpu")
    assert max(Counter(looks).values()) <= 2
