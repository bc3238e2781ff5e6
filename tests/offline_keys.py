"""Prints, as JSON, the keys in Triton's cache of kernels that fresh processes use in some order.

Nothing is compiled. It needs a process of its own, without TRITON_INTERPRET.
"""

import json
import multiprocessing

import offline
import triton
from cases import Case
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from epmoe.kernels.launch import compile_only

USES = {
    "staging": lambda: offline.call_staging(64),
    "portable": lambda: offline.call_layer(Case("fp8_block", E=2), "portable", ranks=2),
    "hopper": lambda: offline.call_layer(Case("nvfp4", E=2), "hopper"),
    "break gluon": lambda: delattr(mbarrier, "arrive"),
}
ORDERS = [
    ("staging", "portable", "hopper"),
    ("hopper", "portable", "staging"),
    ("break gluon", "portable"),
]


def keys_after(order):
    keys = {}
    triton.JITFunction.warmup = lambda f, *_, **__: keys.update({f.__name__: f.cache_key})
    for name in order:
        with compile_only():
            USES[name]()
    return keys


if __name__ == "__main__":
    offline.target(90)
    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        print(json.dumps(pool.map(keys_after, ORDERS, chunksize=1)))
