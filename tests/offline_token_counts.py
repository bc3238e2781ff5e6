"""Fails if, after a first call, any token count needs another kernel on an H100 that is not there.

Triton looks each kernel up as it would on a GPU, but nothing is compiled or run. It needs a process
of its own, without TRITON_INTERPRET.
"""

from unittest.mock import patch

import torch
import triton
from cases import KINDS, Backend, Case
from offline import connection, target

import epmoe
from epmoe.options import Options

COUNTS = (0, 1, 16, 65, 300, 4096)
compiled = []


class Idle:
    """A compiled kernel that does nothing, on any grid."""

    module = None

    def __getitem__(self, grid):
        return lambda *arguments: None


def pretend_to_compile(function, key, signature, device, *others):
    compiled.append((function.__name__, signature))
    return function.device_caches[device][0].setdefault(key, Idle())


def calls(layer, batch, rows):
    x, ids, weights = batch.rows(rows)
    layer(x, topk_ids=ids, topk_weights=weights)
    layer(x, is_padding=ids.new_empty(len(batch.x), dtype=torch.bool)[rows])


def check(kind, main_loop, ranks):
    case = Case(kind, K=3)
    router = epmoe.Router(torch.ones(case.E, case.H, dtype=torch.bfloat16))
    layer = case.layer(Backend(torch.device("cpu"), None), router=router).to("meta")
    layer._compute = layer.experts.compute(Options(main_loop))
    if ranks:
        layer._local = connection(layer, ranks, None)
        layer._local.lanes[0].inputs = None  # all meta tensors would seem to lie within them
    batch = case.batch(max(COUNTS) + 7).to("meta")
    calls(layer, batch, slice(2))
    first = len(compiled)
    for tokens in COUNTS:
        calls(layer, batch, slice(tokens % 7, tokens % 7 + tokens))
        assert not compiled[first:], (kind, main_loop, ranks, tokens, compiled[first:])


if __name__ == "__main__":
    target(90)
    with (
        patch.object(triton.JITFunction, "_do_compile", pretend_to_compile),
        patch.object(torch.cuda, "current_device", return_value=-1),  # that of a meta tensor
    ):
        for kind in KINDS:
            check(kind, "hopper", ranks=0)
        for kind in ("nvfp4", "fp8_block", "bf16"):
            check(kind, "portable", ranks=3)
        check("mxfp8", "blackwell", ranks=0)
    assert {"_hopper_gemm", "_portable_gemm", "_push_kernel"} <= {name for name, _ in compiled}
