"""`epmoe run`, as users start it."""

import json
import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from epmoe import cli

ROOT = Path(__file__).parent.parent
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def as_a_user(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)


def report_of(*command):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_the_version_needs_no_command(capsys):
    with pytest.raises(SystemExit, match="0"):
        cli.main(["--version"])
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert capsys.readouterr().out == f"epmoe {version}\n"


def test_own_ranks_with_seeded_weights():
    report = report_of(sys.executable, "-m", "epmoe", "run", "--ranks", 3, "--json")
    transport = "peer" if DEVICE == "cuda" else "collective"
    wanted = {"ranks": 3, "family": "nvfp4", "transport": transport, "device": DEVICE, "ok": True}
    assert wanted.items() <= report.items()
    assert 0 < report["max_row_error"] < 0.05
    assert [row["experts"] for row in report["per_rank"]] == [6, 5, 5]


def test_torchrun_with_a_checkpoint_and_given_tokens(tmp_path):
    tiny_models = pytest.importorskip("tiny_models")
    model = tiny_models.save("deepseek_v3", tmp_path)
    save_file({"x": torch.randn(1, 7, model.config.hidden_size)}, tmp_path / "x.tokens")
    arguments = [
        "--model",
        tmp_path,
        "--layer",
        tiny_models.LAYER,
        "--input",
        tmp_path / "x.tokens",
    ]
    report = report_of("bash", ROOT / "launch/one_node.sh", 2, *arguments, "--json")
    assert (report["ok"], report["family"]) == (True, "bf16")
    assert [row["tokens"] for row in report["per_rank"]] == [4, 3]


@pytest.mark.parametrize("family", ["nvfp4_a16", "nvfp4_a8"])
def test_the_table(capsys, family):
    assert cli.main(["run", "--family", family, "--tokens", "5"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"seeded weights: H=512 I=256 E=16 K=4, {family}"
    assert lines[4].split()[:3] == ["0", "5", "16"] and lines[-1].startswith("ok")


@pytest.mark.parametrize("factor", [0, 1.05, torch.nan])
def test_a_wrong_output_fails(factor, monkeypatch, capsys):
    forward = cli.run.MoE.forward
    monkeypatch.setattr(cli.run.MoE, "forward", lambda self, x: forward(self, x) * factor)
    assert cli.main(["run", "--tokens", "5", "--json"]) == 1
    assert json.loads(capsys.readouterr().out, parse_constant=pytest.fail)["ok"] is False


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--layer", "3"], "got --layer 3 without --model"),
        (["--model", "."], "config.json"),
        (["--input", "absent"], "absent"),
        (["--input", "text"], "text is no complete safetensors file"),
        (["--input", "narrow"], "has shape [2, 64]; pass one of shape [T, 512]"),
        (["--device", "cpu", "--main-loop", "hopper"], "'hopper' does not run on cpu"),
        (["--ranks", "257"], "pass at most 256"),
    ],
)
def test_errors_are_one_line(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text("1, 2, 3")
    save_file({"x": torch.ones(2, 64)}, "narrow")
    assert cli.main(["run", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_tensor_of_the_wrong_dtype_is_one_line(tmp_path, capsys):
    tiny_models = pytest.importorskip("tiny_models")
    tiny_models.save("qwen3_moe", tmp_path)
    name = "model.layers.1.mlp.gate.weight"
    weight = load_file(tmp_path / "model.safetensors")[name]
    tiny_models.edit_tensors(tmp_path, {name: weight.double()})
    capsys.readouterr()
    assert cli.main(["run", "--layer=1", "--model", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert "the router's weight has dtype torch.float64; convert it" in line


def test_an_error_on_one_rank_is_printed_once(tmp_path):
    tiny_models = pytest.importorskip("tiny_models")
    tiny_models.save("qwen3_moe", tmp_path)
    name = f"model.layers.1.mlp.experts.{tiny_models.EXPERTS - 1}.up_proj.weight"
    weight = load_file(tmp_path / "model.safetensors")[name]
    tiny_models.edit_tensors(tmp_path, {name: weight * torch.nan})
    command = [sys.executable, "-m", "epmoe", "run", "--ranks=2", "--layer=1", "--model", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=400)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert done.stderr.count("epmoe: error:") == done.stderr.count(f"rank 1: {name} holds nan") == 1


def test_the_readmes_example(tmp_path):
    tiny_models = pytest.importorskip("tiny_models")
    tiny_models.save("granitemoe", tmp_path, num_hidden_layers=6)
    example = (ROOT / "README.md").read_text().split("```python\n")[1].split("```")[0]
    local = example.replace('"ibm-granite/granite-3.1-1b-a400m-instruct"', repr(str(tmp_path)))
    (tmp_path / "example.py").write_text(local)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = subprocess.run([*command, tmp_path / "example.py"], capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count(b"torch.Size([16, %d])" % tiny_models.HIDDEN) == 2
