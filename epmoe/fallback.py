"""Where a Triton release breaks the Hopper kernels, the portable ones take their place.

Only those are written in Gluon, which changes from release to release. Both take the same weights.
"""

import warnings
from collections.abc import Hashable
from dataclasses import replace

import torch
import triton

from epmoe.compute import Compute
from epmoe.selfcheck import check_path, path_of

_faults: dict[Hashable, str] = {}  # so that no later layer compiles the broken kernels again


def checked(compute: Compute) -> Compute:
    """`compute` once it has passed the self-check, or what may stand in for it."""
    if not may_fall_back(compute):
        check_path(compute)
        return compute
    if (path := path_of(compute)) not in _faults:
        try:
            check_path(compute)
            return compute
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            _faults[path] = _summary(error)
    return fall_back(compute, f"with Triton {triton.__version__} ({_faults[path]})")


def may_fall_back(compute: Compute) -> bool:
    return compute.main_loop.name == "hopper" and compute.options.main_loop is None


def fall_back(compute: Compute, where: str) -> Compute:
    options = replace(compute.options, main_loop="portable")
    check_path(portable := Compute(compute.family, compute.fc1, compute.fc2, options))
    portable.fallback_reason = reason = f"the hopper kernels fail {where}"
    warnings.warn(
        f"the family {compute.family.name!r} gets the slower portable kernels, since {reason}",
        RuntimeWarning,
        stacklevel=1,
    )
    return portable


def _summary(error: BaseException) -> str:
    """Triton wraps an error once for each calling function, and quotes their source."""
    while error.__cause__ is not None:
        error = error.__cause__
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"
