"""Compiles every kernel for a GPU that is not there, and prints what it finds as JSON.

    python tests/offline.py 90 [KIND ...]

It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import re
import subprocess
import sys
import tempfile
from importlib.resources import files
from pathlib import Path

import torch
import triton
from cases import KINDS, Backend, Case
from triton.backends.compiler import GPUTarget

import epmoe
from epmoe.call import Call
from epmoe.comm import nvshmem
from epmoe.comm.arena import Arena
from epmoe.comm.barrier import Barrier, Control, Links
from epmoe.comm.fabric import Agreement, Layout
from epmoe.comm.peer import PeerTransport
from epmoe.comm.placement import Placement
from epmoe.comm.puts import Remote
from epmoe.comm.regions import Regions, carve
from epmoe.comm.teams import Teams
from epmoe.comm.transport import Connection
from epmoe.compute import MAIN_LOOPS
from epmoe.formats import ACTIVATIONS, FAMILIES, Rows
from epmoe.kernels.launch import compile_only
from epmoe.options import Options


class AbsentGpu:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return self.architecture  # Triton keeps one cache of kernels for each device

    def get_current_stream(self, device):
        return 0


def target(architecture):
    """After this, `compile_only()` compiles calls on meta tensors for sm_<architecture>."""
    triton.runtime.driver.set_active(AbsentGpu(architecture))


def connection(layer, size, network):
    """The peer transport of rank 0. With a network, its last rank is on another node."""
    remote, placement = (size - 1,) if network else (), Placement(layer.num_experts, [layer.held])
    layout = Layout(Teams.consecutive(size), 0, 16, 1, remote, len(remote))
    agreement = Agreement(0, layer._shape, layer._shape, placement, layer.experts.token_scale)
    buffers = carve(layer._shape, layout, Regions(Arena(), Arena(), Arena(), Arena()))
    words, load = Arena()((size,), torch.int64), Arena()((layer.num_experts,), torch.int64)
    far = network and Remote.of(network, layout, words.device)
    links = Links(0, words, far, network.options if network else {}, words)
    barrier = Barrier(*Control.allocate(size, 1, Arena()), links, 1)
    transport = PeerTransport(agreement, layout, buffers, barrier)
    return Connection([transport], agreement.token_scale, placement.table(0).to("meta"), load)


def call_layer(case, main_loop, ranks=0, plan=None, network=None):
    router = epmoe.Router(torch.ones(case.E, case.H, dtype=torch.bfloat16))
    layer = case.layer(Backend(torch.device("cpu"), None), router=router).to("meta")
    layer._compute = layer.experts.compute(Options(main_loop, plan))
    x = torch.empty(0, case.H, dtype=torch.bfloat16, device="meta")
    if ranks:
        layer._local = connection(layer, ranks, network)
    layer._run(Call(Rows(x), None, None, None, x.new_empty(0, dtype=torch.bool), x))


def call_staging(hidden):
    def empty(width, dtype):
        return torch.empty(2, width, dtype=dtype, device="meta")

    x, weights, ids = empty(hidden, torch.bfloat16), empty(8, torch.float32), empty(8, torch.int64)
    sink = empty(hidden // 2, torch.uint8), empty(hidden // 16, torch.uint8)
    padding = empty(1, torch.bool)[:, 0]
    epmoe.staging.prepare_megamoe_nvfp4_inputs(x, weights, ids, *sink, ids, weights, padding)
    epmoe.staging.prepare_megamoe_nvfp4_with_norm(x, x[0], 1e-6, 1, *sink)


def describe(kernel):
    ptx = kernel.asm["ptx"]
    found = {
        "name": f"{kernel.src.fn.__module__}.{kernel.name}",
        "shared": kernel.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:ld|st|w?g?mma|tcgen05|griddep)[\w.:]+", ptx))),
    }
    if "comm" in found["name"]:
        order = r"\b(?:st\.release|ld\.acquire|griddepcontrol|st\.(?:volatile\.)?global)[\w.]*"
        found["in order"] = re.findall(order, ptx)
        found["unresolved"] = re.findall(r"\.extern \.func.*nvshmem\w+", ptx)
        found["uses nvshmem"] = "nvshmemi_device_state_d" in ptx
    if "hopper" in found["name"]:
        with tempfile.NamedTemporaryFile() as file:
            Path(file.name).write_bytes(kernel.asm["cubin"])
            command = [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name]
            sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        # Only a product that sets this scoreboard can be waited for.
        found["serialized"] = all("gsb0" in line for line in re.findall(r"GMMA\..*", sass))
    return found


def main(architecture, kinds):
    """Each main loop and format at its largest tile, with epilogues pairwise; then other tiles."""
    target(architecture)
    triton.knobs.runtime.jit_post_compile_hook = lambda **_: None  # as other libraries leave one
    capability, found = divmod(architecture, 10), []
    functions = sorted({activation.name for activation in ACTIVATIONS.values()})

    def compile_and_describe(labels, call, *arguments, **options):
        with compile_only() as kernels:
            call(*arguments, **options)
        found.extend(labels | describe(kernel) for kernel in dict.fromkeys(kernels))

    for turn, kind in enumerate(kinds, architecture):
        case = Case(kind, activation=functions[turn % len(functions)], biased=turn % 2 == 0)
        for name, loop in MAIN_LOOPS.items():
            is_used = name != "blackwell" or architecture >= 100
            if is_used and not loop.obstacle(capability, FAMILIES[case.family]):
                every_tile = name != "portable" and kind in ("nvfp4", "fp8", "fp8_block")
                labels, plan = {"kind": kind, "loop": name}, None if every_tile else 256
                compile_and_describe(labels, call_layer, case, name, plan=plan)
    for kind in ("nvfp4", "fp8_block", "bf16"):
        labels = {"kind": kind, "loop": "portable"}
        compile_and_describe(labels, call_layer, Case(kind, H=1024), "portable", ranks=3, plan=8)
    if architecture == 90:  # the GPU that NVSHMEM's bitcode is made for
        bitcode = files("nvidia.nvshmem") / "lib" / "libnvshmem_device.bc"
        options = {"ranks": 3, "plan": 8, "network": nvshmem.network(range(3), str(bitcode))}
        compile_and_describe(
            labels | {"kind": "nvfp4"}, call_layer, Case(H=1024), "portable", **options
        )
    compile_and_describe({}, call_staging, 7168)
    print(json.dumps({"triton": triton.__file__, "kernels": found}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or KINDS)
