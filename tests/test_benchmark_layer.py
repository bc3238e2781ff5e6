"""benchmarks/layer.py on a CPU, where torch's grouped product is the one peer that runs."""

import json

import pytest
import torch

import epmoe
from benchmarks import layer
from benchmarks.comparison import Results
from benchmarks.rivals import RIVALS, Rival, grouped_mm, weights
from epmoe import reference
from epmoe.cli import workload

SMALL = ["--device=cpu", "--shapes", "64,32,4,2", "--tokens", "200", "1", "--families", "bf16"]


@pytest.fixture(autouse=True)
def as_a_user(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")


def test_peers_that_are_missing_or_wrong_get_no_time(tmp_path, monkeypatch, capsys):
    pytest.importorskip("matplotlib")

    def missing(*given):
        import absent_library  # noqa: F401

    def wrong(*given):
        right = grouped_mm.build(*given)
        return lambda **batch: 1.05 * right(**batch)

    monkeypatch.setitem(RIVALS, "missing", Rival("bf16", missing))
    monkeypatch.setitem(RIVALS, "wrong", Rival("bf16", wrong))
    files = [f"--json={tmp_path}/all.json", f"--plot={tmp_path}/all.png"]
    assert layer.main([*SMALL, *files, "--peers", "missing", "wrong", "marlin", "grouped-mm"]) == 0
    results, text = json.loads((tmp_path / "all.json").read_text()), capsys.readouterr().out
    assert [(row["peer"], row["tokens"]) for row in results["peers"]] == [
        ("grouped-mm", 1),
        ("grouped-mm", 200),
    ]
    assert [row["peer"] for row in results["skipped"]] == ["missing", "wrong"]
    assert "- missing at 64,32,4,2: ModuleNotFoundError: No module named 'absent_library'" in text
    assert "- wrong at 64,32,4,2: ArithmeticError: at 1 tokens a row is wrong by 0.05" in text
    assert f"| `bf16` | 2 | {results['summary'][0]['geometric_mean']:.2f}x |" in text
    assert (tmp_path / "all.png").read_bytes().startswith(b"\x89PNG")


def test_a_wrong_answer_of_epmoe_fails(monkeypatch, capsys):
    forward = epmoe.MoE.forward
    monkeypatch.setattr(epmoe.MoE, "forward", lambda *a, **named: 1.05 * forward(*a, **named))
    assert layer.main([*SMALL, "--peers", "grouped-mm"]) == 1
    text = capsys.readouterr().out
    assert "| `bf16` | FAILED | FAILED |" in text and "Geometric mean" not in text


def test_each_case_counts_its_fastest_peer_with_the_same_weights():
    ours = [
        {"shape": "s", "family": "nvfp4_a16", "tokens": tokens, "ok": True, "epmoe_us": 10}
        for tokens in (1, 8, 32)
    ]
    times = [("a", "nvfp4", 1, 80), ("b", "nvfp4", 1, 90), ("a", "nvfp4", 8, 6)]
    times += [("b", "nvfp4", 8, 5), ("c", "fp8", 8, 1)]
    keys = ("shape", "peer", "weights", "tokens", "us")
    peers = [dict(zip(keys, ("s", *row), strict=True)) for row in times]
    lines = Results("", ours, peers).markdown().splitlines()
    assert "| b | 90.0 | 5.0 |  |" in lines
    assert lines[-1] == "| `nvfp4_a16` | 2 | 2.00x | 0.50x | s | 8 | b |"


@pytest.mark.parametrize(
    "name", ["marlin", "matmul-ogs", "triton-fp8", "triton-fp8-static", "deepgemm"]
)
def test_peers_get_weights_in_the_layout_of_checkpoints(name):
    torch.manual_seed(0)
    rival = RIVALS[name]
    dense = workload.dense_weights(workload.Shape(384, 256, 3, 2), torch.device("cpu"))
    fc1, fc2, stored = weights.quantize(dense, rival.quantizer)

    def halves(part):
        return [part] * 2 if part is None or part.dim() == 1 else part.chunk(2, 1)

    parts = [*zip(*map(halves, fc1), strict=True), fc2]
    given = [epmoe.Weight(d, f) if s is None else epmoe.Weight(d, s, f) for d, s, f in parts]
    read = epmoe.Experts.from_quantized(*given, rival.weight_format).dequantize()
    for values, want, original in zip(
        read, (stored.gate, stored.up, stored.down), dense, strict=True
    ):
        torch.testing.assert_close(values, want)
        assert reference.row_errors(values, original).max() < 0.2
