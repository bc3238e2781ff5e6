"""What only a GPU shows of one rank's layer: tile shapes, graphs, compilation and large sizes."""

import os

import pytest
import torch
from cases import (
    KINDS,
    Backend,
    Case,
    assert_rows_close,
    no_compiling,
    same_bits,
)
from processes import run_without_the_interpreter

import epmoe
from epmoe import reference
from epmoe.compute import MAIN_LOOPS
from epmoe.formats import FAMILIES

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu(device):
    return Backend(device, None)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", MAIN_LOOPS)
def test_no_tiling_and_no_batch_changes_a_bit(device, name, kind, monkeypatch):
    case = Case(kind, H=1040, I=720, E=24, K=2)
    if obstacle := MAIN_LOOPS[name].obstacle(
        torch.cuda.get_device_capability(), FAMILIES[case.family]
    ):
        pytest.skip(obstacle)
    batch = case.batch(1200)
    # Expert e gets about 8 e rows, so that every width of every tiling runs.
    batch.ids.copy_(torch.rand(1200, 2, generator=torch.Generator().manual_seed(0)).sqrt() * 24)
    layer = case.layer(Backend(device, name))
    want = batch.through(layer)
    case.verify(want, batch)
    for tokens in (1, 5, 70, 500):
        assert same_bits(batch.rows(slice(tokens)).through(layer), want[:tokens])
    assert all(same_bits(batch.through(layer), want) for _ in range(10))
    for loop in layer._compute._loops:
        monkeypatch.setattr(MAIN_LOOPS[name], "choose", lambda *_, loop=loop: [loop] * 2)
        assert same_bits(batch.through(case.layer(Backend(device, name))), want), loop


@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4_a16"])
def test_a_graph_survives_a_larger_call_and_replays_new_routing(gpu, kind):
    case = Case(kind)
    layer, static = case.layer(gpu), case.batch(2).to(gpu.device)
    static.through(layer)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = static.through(layer)
    case.batch(4096).through(layer)
    canaries = [torch.full((2**n,), 7, device=gpu.device) for n in range(4, 22)]
    for seed in (1, 2, 3):
        for target, source in zip(static, case.batch(2, seed), strict=True):
            target.copy_(source)
        graph.replay()
        assert same_bits(y, static.through(layer))
        case.verify(y, case.batch(2, seed))
    assert all((canary == 7).all() for canary in canaries)


@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4_a16", "fp8_block"])
def test_after_the_first_call_nothing_compiles_or_synchronizes(gpu, kind):
    case = Case(kind, K=3)
    router = epmoe.Router(torch.randn(case.E, case.H).bfloat16()).to(gpu.device)
    layer, batch = case.layer(gpu, router=router), case.batch(5000).to(gpu.device)
    batch.rows(slice(2)).through(layer)
    layer(batch.x[:2])
    torch.cuda.set_sync_debug_mode("error")
    try:
        with no_compiling():
            for tokens in [*range(300), 4096]:
                rows = batch.rows(slice(tokens % 7, tokens % 7 + tokens))
                rows.through(layer)
                layer(rows.x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


FIRST_ANSWER = """
import torch
from cases import Backend
from probes import Probe

probe = Probe("nvfp4")
assert probe.answer(probe.layer(Backend(torch.device("cuda", 0), None), plan=16)) == [1.5, 7.5]
"""


def test_a_first_start_needs_no_cuda_toolkit_and_a_second_compiles_nothing(tmp_path):
    def kernels_after_a_start():
        run_without_the_interpreter("-c", FIRST_ANSWER, **environment)
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.cubin")}

    folders = [folder for folder in os.get_exec_path() if "cuda" not in folder]
    environment = {
        "PATH": os.pathsep.join(folders),
        "CUDA_HOME": "",
        "TRITON_CACHE_DIR": str(tmp_path),
    }
    first = kernels_after_a_start()
    assert first and kernels_after_a_start() == first


def test_experts_built_on_the_cpu_and_on_the_gpu_are_the_same(gpu):
    case = Case()
    batch = case.batch(9)
    moved = case.layer(Backend(torch.device("cpu"), None)).to(gpu.device)
    assert same_bits(batch.through(moved), batch.through(case.layer(gpu)))
    assert_rows_close(batch.through(moved), reference.moe(*batch, case.dense), case.family)


@pytest.mark.parametrize("kind", ["nvfp4", "nvfp4_a16"])
def test_repeated_calls_follow_new_tensors_and_a_changed_router(gpu, kind):
    case, shared = Case(kind), Case("nvfp4_a16", E=1).experts(gpu.device)
    weights = torch.randn(2, case.E, case.H, device=gpu.device).bfloat16()

    def build(weight, **settings):
        return case.layer(gpu, router=epmoe.Router(weight, **settings), shared=shared)

    layer = build(weights[0])
    for seed in range(3):
        batch = case.batch(9, seed).to(gpu.device)
        x = batch.x.clone()
        assert same_bits(layer(x, out=x if seed == 0 else None), build(weights[0])(batch.x))
        assert same_bits(batch.through(layer), batch.through(build(weights[0])))
    assert [tape is not None for tape in layer._launcher.tapes.values()] == [True, True]
    layer.router.routed_scaling_factor = 3.0
    assert same_bits(layer(x), build(weights[0], routed_scaling_factor=3)(x))
    layer.router.weight = weights[1]
    assert same_bits(layer(x), build(weights[1], routed_scaling_factor=3)(x))
