"""`epmoe bench` and `epmoe doctor`, and what a wheel holds."""

import json
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from test_fallback import on_a_new_triton

from epmoe import MoE, cli, reference
from epmoe.cli import doctor, plot, timing, workload
from epmoe.formats import FAMILIES

ROOT = Path(__file__).parent.parent
BENCH = ["bench", "--device=cpu", "--shapes", "64,32,4,2", "--tokens", "200", "1"]


@pytest.fixture(autouse=True)
def as_a_user(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


@pytest.fixture
def known_limits(monkeypatch):
    monkeypatch.setattr(timing, "copy_bandwidth", lambda device: 1e9)
    monkeypatch.setattr(timing, "product_rate", lambda device: 1e11)


def test_the_floor_is_the_slower_of_bytes_and_flops(known_limits, capsys):
    assert cli.main([*BENCH, "--families", "nvfp4", "bf16", "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["rows"]
    weights = 3 * 64 * 32
    product = 200 * 2 * 2 * weights / 1e5
    assert [(row["family"], row["tokens"]) for row in rows] == [
        (family, tokens) for family in ("nvfp4", "bf16") for tokens in (1, 200)
    ]
    # Packing may pad a small matrix.
    assert 2 * weights * 9 / 16 <= rows[0]["bytes"] == rows[1]["bytes"] / 2
    assert rows[0]["floor_us"] == pytest.approx(rows[0]["bytes"] / 1e3)
    assert rows[1]["floor_us"] == pytest.approx(product)
    assert all(row["ok"] and row["epmoe_us"] > 0 and row["torch_us"] > 0 for row in rows)


def test_the_table_and_the_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    assert cli.main([*BENCH, "--families", "fp8", "--plot", str(tmp_path / "times.png")]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[3:]]
    assert [line[:4] for line in lines] == [["64,32,4,2", "fp8", "torch", t] for t in ("1", "200")]
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")
    times = {"epmoe_us": 3, "floor_us": 2, "torch_us": 5}
    (axes,) = plot.draw([{"shape": "s", "family": "fp8", "tokens": 7, **times}], "").axes
    drawn = {line.get_label(): line.get_xydata().tolist() for line in axes.lines}
    assert drawn == {"fp8": [[7, 3]], "floor of fp8": [[7, 2]], "plain torch, bf16": [[7, 5]]}


def test_plain_torch_computes_the_layer():
    torch.manual_seed(0)
    shape, cpu = workload.Shape(64, 32, 4, 2), torch.device("cpu")
    dense, given = workload.dense_weights(shape, cpu), workload.batch(9, shape, cpu)
    want = reference.moe(
        *given.values(), reference.DenseExperts(*(w.float() for w in dense), "bf16")
    )
    assert (reference.row_errors(workload.plain_torch(dense, **given)(), want) < 0.02).all()


@pytest.mark.parametrize("command", [BENCH, ["doctor", "--device=cpu"]])
def test_a_wrong_output_fails(command, known_limits, monkeypatch, capsys):
    forward = MoE.forward
    monkeypatch.setattr(MoE, "forward", lambda *given, **named: 1.05 * forward(*given, **named))
    assert cli.main(command) == 1
    assert "FAILED" in capsys.readouterr().out.splitlines()[2 if "doctor" in command else -1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plot", "times.txt"], "ends in .png"),
        (["--plot", "absent/times.png"], "a folder that exists"),
        (["--main-loop", "hopper"], "does not run on cpu"),
        (["--shapes", "64,32,4,2", "40,32,4,2"], "in --shapes 40,32,4,2, the hidden size H is 40"),
        (["--shapes", f"{2**24},{2**20},4096,2"], "out of memory"),  # more than can be addressed
    ],
)
def test_bench_errors_are_one_line(arguments, message, known_limits, capsys):
    assert cli.main([*BENCH, *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_plot_that_cannot_be_saved_is_an_error_of_one_piece(known_limits, tmp_path, monkeypatch):
    (link := tmp_path / "times.png").symlink_to(tmp_path / "absent/times.png")
    pieces = []
    monkeypatch.setattr(sys.stderr, "write", pieces.append)
    assert cli.main([*BENCH, "--plot", str(link)]) == 2
    assert pieces[-1].startswith("epmoe: error:") and pieces[-1].endswith("times.png'\n")


def test_doctor_names_the_kernels_that_run(capsys):
    assert cli.main(["doctor", "--families", "nvfp4", "bf16", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [check["family"] for check in report["checks"]] == ["nvfp4", "bf16"]
    for check in report["checks"]:
        assert check["kernels"] == report["kernels"][check["family"]]["name"]
        assert (check["transport"], check["transport_reason"]) == ("local", "there is one rank")


@pytest.mark.parametrize(
    ("capability", "family", "name", "reason"),
    [
        ((8, 9), "nvfp4", "portable", "8.9 is neither"),
        ((9, 0), "bf16", "hopper", "9.0"),
        ((10, 0), "nvfp4", "blackwell", "10.0"),
        ((10, 0), "bf16", "portable", "block-scaled"),
    ],
)
def test_doctor_says_why(capability, family, name, reason, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    found = doctor.kernels_for(FAMILIES[family], torch.device("cuda", 0))
    assert found["name"] == name and reason in found["reason"]


@pytest.mark.parametrize(
    ("fault", "name", "reason"),
    [("import", "portable", "cannot be imported"), (None, "hopper", "--families bf16")],
)
def test_doctor_promises_no_kernels_that_it_has_not_tried(fault, name, reason, monkeypatch):
    on_a_new_triton(monkeypatch, fault)
    monkeypatch.setattr(doctor, "RUN_ON", ())
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    found = doctor.kernels_for(FAMILIES["bf16"], torch.device("cuda", 0))
    assert found["name"] == name and reason in found["reason"]


@pytest.mark.interpreter
@pytest.mark.filterwarnings("ignore:Conversion of an array:DeprecationWarning")
def test_doctor_says_that_a_family_has_fallen_back_and_why(monkeypatch, capsys):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    on_a_new_triton(monkeypatch, "results")
    monkeypatch.setattr(doctor, "kernels_for", lambda *_, **__: {"name": "hopper", "reason": ""})
    monkeypatch.setattr(doctor, "_TOKENS", 1)
    for name, size in {"_E": 2, "_K": 1, "_H": 48, "_I": 32}.items():
        monkeypatch.setattr(cli.run, name, size)
    with pytest.warns(RuntimeWarning, match="portable kernels"):
        assert cli.main(["doctor", "--families", "nvfp4_a16"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[2].startswith("ok: nvfp4_a16, portable kernels")
    (row,) = (line for line in lines if line.startswith("nvfp4_a16 "))
    assert row.split()[1] == "portable" and "give wrong results" in row


@pytest.mark.gpu
def test_bench_on_a_gpu(capsys):
    assert cli.main(["bench", "--shapes", "2048,768,16,8", "--tokens", "1", "200", "--json"]) == 0
    assert [row["ok"] for row in json.loads(capsys.readouterr().out)["rows"]] == [True] * 4


def test_a_wheel_holds_the_package_and_the_command(tmp_path):
    shutil.copytree(
        ROOT / "epmoe", tmp_path / "epmoe", ignore=shutil.ignore_patterns("__pycache__")
    )
    shutil.copy(ROOT / "epmoe_vllm.py", tmp_path)
    files = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path)
    build = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
        (scripts,) = (name for name in wheel.namelist() if name.endswith("entry_points.txt"))
        assert b"epmoe = epmoe.cli:main" in wheel.read(scripts)
        assert b"[vllm.general_plugins]\nepmoe = epmoe_vllm:register" in wheel.read(scripts)
