"""A launch that has been made, as the cheapest call that repeats it."""

from collections.abc import Callable
from inspect import getclosurevars, isbuiltin
from typing import Any, NamedTuple

import triton
from triton.backends.nvidia import driver

STREAM = object()  # stands for the stream among a launch's arguments


class Launch(NamedTuple):
    function: Callable[..., None]
    arguments: tuple[Any, ...]  # a tensor's address may take its place


def repeatable(compiled: Any, grid: tuple[int, ...], arguments: tuple[Any, ...]) -> Launch:
    """Triton's launch hooks are left out."""
    run, head = compiled.run, (*grid, STREAM, compiled.function)
    metadata = (compiled.packed_metadata, None, None, None)
    is_known = triton.__version__.startswith("3.6.")
    if not is_known or run.global_scratch_size or run.profile_scratch_size:
        return Launch(run, (*head, *metadata, *arguments))
    # The Python around the launcher's C function takes several times as long as the launch, most
    # of it to encode tensor maps again. How to call that function changes between releases.
    function, options = run.launch, (run.launch_cooperative_grid, run.launch_pdl, None, None)
    if not isbuiltin(function):
        around = getclosurevars(function).nonlocals
        function = around["launcher"]
        expanded: list[Any] = []
        maps = dict(
            zip(sorted(around["tensordesc_indices"]), around["tensordesc_meta"], strict=True)
        )
        for at, value in enumerate(arguments):
            expanded += driver.make_tensordesc_arg(value, maps[at]) if at in maps else [value]
        arguments = tuple(expanded)
    return Launch(function, (*head, *options, *metadata, *arguments))
