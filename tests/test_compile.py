"""Every kernel compiles for every GPU generation, to the instructions that it was written for."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
SHARED_MEMORY = {80: 163, 89: 99, 90: 227, 100: 227, 120: 99}  # KiB for one program


def compiled(architecture):
    paths = [str(TESTS.parent), *sys.path]
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    command = [sys.executable, TESTS / "offline.py", str(architecture)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1000)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def uses(kernel, *prefixes):
    return any(instruction.startswith(prefixes) for instruction in kernel["instructions"])


def named(kernels, name):
    found = [kernel for kernel in kernels if kernel["name"].endswith(name)]
    assert found, name
    return found


@pytest.mark.parametrize("architecture", SHARED_MEMORY)
def test_kernels(architecture):
    kernels = compiled(architecture)
    for kernel in kernels:
        assert kernel["shared"] <= 1024 * SHARED_MEMORY[architecture], kernel["name"]
        assert uses(kernel, "griddepcontrol.wait") == (architecture >= 90), kernel["name"]
    for kernel in named(kernels, "_portable_gemm"):
        assert uses(kernel, "mma.sync", "wgmma.mma_async", "tcgen05.mma")
    for kernel in named(kernels, "_barrier_kernel"):
        assert uses(kernel, "st.release.sys") and uses(kernel, "ld.acquire.sys")
    for kernel in named(kernels, "_push_kernel"):  # an address from a table must not narrow them
        assert uses(kernel, "st.global.v2", "st.global.v4")
    if architecture == 90:
        for kernel in named(kernels, "_hopper_gemm"):
            assert uses(kernel, "wgmma.mma_async") and not kernel["serialized"]
            assert uses(kernel, "st.global.v4") and not uses(kernel, "st.global.b16")
