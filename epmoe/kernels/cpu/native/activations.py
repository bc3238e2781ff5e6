"""The activations in vectors of float32, each within a few units of the last place."""

import math
from collections.abc import Callable, Sequence

from epmoe.kernels.cpu.native.ir import Value

_LN2_HIGH = 355 / 512  # so few bits that its multiples are exact
_ROUNDER = 1.5 * 2**23  # a sum with it is an integer, which stands in its low bits


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        result = result.fma(x, coefficient)
    return result


def _exp(x: Value) -> Value:
    """2^n exp(x - n ln 2). At the bounds, the bits of 2^n are those of zero and of infinity."""
    x = x.at_least(-88).at_most(89)
    shifted = x.fma(1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    rest = n.fma(_LN2_HIGH - math.log(2), n.fma(-_LN2_HIGH, x))
    power = (shifted.view("i32") + 127 << 23).view("float")
    return _polynomial(rest, [1 / math.factorial(k) for k in range(8)]) * power


def _times_sigmoid(value: Value, argument: Value) -> Value:
    return value / (1 + _exp(0 - argument))


def _softly_capped(value: Value, cap: float) -> Value:
    """cap * tanh(value / cap). Near zero, where the sigmoid would cancel, by its series."""
    square = value * value * cap**-2
    series = value * _polynomial(square, [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835])
    far = _times_sigmoid(value.like(2 * cap), value * (2 / cap)) - cap
    return series.where(square < 1 / 16, far)


def _gelu(x: Value) -> Value:
    """With erfc from Abramowitz and Stegun's 7.1.26, which is off by at most 1.5e-7."""
    t = 1 / abs(x).fma(0.3275911 / math.sqrt(2), 1)
    terms = [0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    tail = 0.5 * _polynomial(t, terms) * _exp(-0.5 * x * x)
    return x * tail.where(x < 0, 1 - tail)


def _silu(x: Value) -> Value:
    return _times_sigmoid(x, x)


def _within(value: Value, limit: Value) -> Value:
    return value.at_least(0 - limit).at_most(limit)


# Of the gate, the up projection and the limit, which may be infinite.
ACTIVATIONS: dict[str, Callable[[Value, Value, Value], Value]] = {
    "silu": lambda g, u, limit: _silu(g.at_most(limit)) * _within(u, limit),
    "swiglustep": lambda g, u, limit: _silu(g).at_most(limit) * _within(u, limit),
    "swigluoai": lambda g, u, limit: (
        _times_sigmoid(g.at_most(limit), 1.702 * g.at_most(limit)) * (_within(u, limit) + 1)
    ),
    "situ": lambda g, u, _: _times_sigmoid(_softly_capped(g, 4), g) * _softly_capped(u, 25),
    "gelu": lambda g, u, _: _gelu(g) * u,
    # (1 + tanh(z)) / 2 is sigmoid(2 z).
    "gelu_tanh": lambda g, u, _: (
        _times_sigmoid(g, (g + 0.044715 * g * g * g) * math.sqrt(8 / math.pi)) * u
    ),
    "relu2_no_mul": lambda g, u, _: u.at_least(0) * u.at_least(0),
}
