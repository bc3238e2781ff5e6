"""`MoE.from_pretrained` against transformers' own blocks."""

import pytest
import tiny_models
import torch
from processes import CPU, run_ranks

import epmoe
from epmoe.checkpoints import CheckpointLayer
from epmoe.reference import row_errors


@pytest.fixture(autouse=True)
def torch_back_end(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def tokens(hidden):
    return torch.randn(24, hidden, generator=torch.Generator().manual_seed(0)).bfloat16().float()


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_equals_the_block_in_transformers(kind, tmp_path):
    model = tiny_models.save(kind, tmp_path)
    layer = epmoe.MoE.from_pretrained(tmp_path, tiny_models.LAYER, device="cpu")
    x = tokens(layer.experts.hidden)
    assert layer.experts.family.name == "bf16"
    assert row_errors(layer(x), tiny_models.moe_output(model, x)).max() < 0.02


def _own_experts_only(setup, rank, size, folder, want):
    read, expert = [], CheckpointLayer.expert
    CheckpointLayer.expert = lambda self, e: read.append(e) or expert(self, e)
    with setup.group(device="cpu") as group:
        layer = epmoe.MoE.from_pretrained(folder, tiny_models.LAYER, "nvfp4_a16", group)
        assert read == list(group.local_experts(layer.num_experts))
        assert row_errors(layer(tokens(layer.experts.hidden)), torch.tensor(want)).max() < 0.005


@pytest.mark.parametrize("setup", [CPU])
def test_each_rank_reads_only_its_own_experts(setup, tmp_path):
    tiny_models.save("deepseek_v3", tmp_path)
    alone = epmoe.MoE.from_pretrained(tmp_path, tiny_models.LAYER, "nvfp4_a16", device="cpu")
    run_ranks(3, setup, _own_experts_only, tmp_path, alone(tokens(alone.experts.hidden)).tolist())
