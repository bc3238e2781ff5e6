"""Every kernel compiles for every GPU generation, to the instructions that it was written for."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from cases import KINDS, Case

from epmoe.formats import FAMILIES

TESTS = Path(__file__).parent
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}  # KiB for one program
PRODUCTS = ("mma.sync", "wgmma.mma_async", "tcgen05.mma")
# Between them, every decoder and every kind of product.
ON_THE_NEWEST = {
    80: ["nvfp4_a8"],
    90: ["calibrated", "nvfp4_a8", "fp8_static", "fp8_block", "mxfp8"],
    100: ["calibrated", "mxfp4"],
    120: ["mxfp8"],
}


def output_of(script, *arguments, first_paths=()):
    paths = [*first_paths, str(TESTS.parent), *sys.path]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, TESTS / script, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1000)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def uses(kernel, *prefixes):
    return any(instruction.startswith(prefixes) for instruction in kernel["instructions"])


def named(kernels, name):
    found = [kernel for kernel in kernels if kernel["name"].endswith(name)]
    assert found, name
    return found


def matrix_instruction(architecture, loop, kind):
    if loop == "blackwell":
        start = "tcgen05.mma" if architecture == 100 else "mma.sync"
        return rf"{start}.*kind::{'mxf8f6f4' if kind == 'mxfp8' else 'mxf4nvf4'}.*block_scale"
    is_fp8 = FAMILIES[Case(kind).family].tokens.name.startswith("fp8")
    if architecture == 100:
        return f"tcgen05.mma.*kind::{'f8f6f4' if is_fp8 else 'f16'}"
    operand = "bf16" if not is_fp8 else "f16" if architecture < 89 else "e4m3"
    return rf"{'wgmma.mma_async' if architecture == 90 else 'mma.sync'}.*\.{operand}\.{operand}"


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_kernels(architecture):
    kernels = output_of("offline.py", architecture)["kernels"]
    check(architecture, kernels, KINDS)
    assert not any(kernel.get("serialized") for kernel in kernels)


@pytest.mark.parametrize("architecture", sorted(ON_THE_NEWEST, key=lambda each: each != 90))
def test_kernels_on_the_newest_triton(request, architecture):
    if (folder := request.config.getoption("newest_triton")) is None:
        pytest.skip("`make test-newest-triton` runs it")
    kinds, folder = ON_THE_NEWEST[architecture], Path(folder).resolve()
    found = output_of("offline.py", architecture, *kinds, first_paths=[str(folder)])
    assert Path(found["triton"]).is_relative_to(folder)
    check(architecture, found["kernels"], kinds)


def test_cache_keys_ignore_the_order_of_use_and_survive_a_broken_gluon():
    forward, backward, broken = output_of("offline_keys.py")
    assert forward == backward and {"_hopper_gemm", "_push_kernel"} <= forward.keys()
    assert "_portable_gemm" in broken


def check(architecture, kernels, kinds):
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * SHARED_MEMORY[architecture], kernel["name"]
        assert uses(kernel, "griddepcontrol.wait") == (architecture >= 90), kernel["name"]
    gemms = named(kernels, "_gemm")
    loops = {
        "portable",
        *{90: ["hopper"], 100: ["blackwell"], 120: ["blackwell"]}.get(architecture, []),
    }
    assert {kernel["loop"] for kernel in gemms} == loops
    assert {kernel["kind"] for kernel in gemms} >= set(kinds)
    for kernel in gemms:
        # One kind of instruction for every tile, or the bits would depend on the batch.
        products = [i for i in kernel["instructions"] if i.startswith(PRODUCTS)]
        pattern = matrix_instruction(architecture, kernel["loop"], kernel["kind"])
        assert products and all(re.match(pattern, i) for i in products), kernel
    for kernel in named(kernels, "_barrier_kernel"):
        # The signal is its first store, after the earlier kernels have ended and before its wait.
        steps = [step for step in kernel["in order"] if not step.endswith("launch_dependents")]
        opening = ["griddepcontrol.wait"] * (architecture >= 90) + ["st.release.sys.global.b64"]
        assert "st.release.sys.global.b64" in steps and "ld.acquire.sys.global.b64" in steps
        assert kernel["uses nvshmem"] or steps[: len(opening)] == opening  # whose blocks lie apart
    for kernel in named(kernels, "_push_kernel"):  # an address from a table must not narrow them
        assert uses(kernel, "st.global.v2", "st.global.v4")
    if architecture == 90:
        linked = {k["name"].rpartition(".")[2] for k in kernels if k.get("uses nvshmem")}
        assert linked == {"_put_tokens_kernel", "_put_results_kernel", "_barrier_kernel"}
        assert not any(kernel.get("unresolved") for kernel in kernels)
        for kernel in named(kernels, "_hopper_gemm"):
            assert uses(kernel, "st.global.v4", "st.global.v2")
            assert not uses(kernel, "st.global.b16", "st.global.b8")
