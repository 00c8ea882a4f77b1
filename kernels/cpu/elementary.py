"""exp2 and log on lanes, as polynomials good to the last digit or two of float32 or float64."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba.extending import overload

from calsweep.kernels.cpu.lanes import Lanes, convert, full, multiply_add, reinterpret, where
from calsweep.kernels.cpu.launch import inlined

LN_2 = math.log(2)
LOG2_E = 1 / LN_2
_SQRT_HALF = math.sqrt(0.5)


class Precision(NamedTuple):
    mantissa_bits: int
    exponent_bias: int
    # Below this power of two, a term's square would be subnormal, and CPUs crawl on those.
    least_exponent: float
    exp2_series: tuple[float, ...]  # of 2^x, highest power first
    atanh_series: tuple[float, ...]  # of 2·atanh(x)/x, in x²


def _precision(bits: int, bias: int, least: float, exp_terms: int, log_terms: int) -> Precision:
    exp2_series = tuple(LN_2**k / math.factorial(k) for k in reversed(range(exp_terms)))
    atanh_series = tuple(2 / (2 * k + 1) for k in reversed(range(log_terms)))
    return Precision(bits, bias, least, exp2_series, atanh_series)


_PRECISIONS = {32: _precision(23, 127, -60.0, 7, 5), 64: _precision(52, 1023, -500.0, 14, 11)}


def precision(lanes: Lanes) -> Precision:
    """The constants for these lanes' float type, chosen when the caller is compiled."""
    raise NotImplementedError("only compiled code has lanes")


def _choose_precision(lanes):  # type: ignore[no-untyped-def]  # numba compares the signatures
    chosen = _PRECISIONS[lanes.dtype.bitwidth]
    return lambda lanes: chosen


_register: Callable[..., Any] = overload(precision, jit_options={"forceinline": True})
_register(_choose_precision)


@inlined
def _polynomial(x: Lanes, series: tuple[float, ...]) -> Lanes:
    value = full(x, series[0])
    for power in range(1, len(series)):
        value = multiply_add(value, x, series[power])
    return value


@inlined
def clamp_exponent(x: Lanes) -> Lanes:
    """Raise x into the range of exp2. NaN becomes the least exponent too."""
    least = precision(x).least_exponent
    return where(x > least, x, least)


@inlined
def exp2(x: Lanes) -> Lanes:
    """2^x, from the least exponent up to 0."""
    constants = precision(x)
    # Adding this leaves round(x) in the mantissa's low bits, ready to shift into the exponent.
    rounder = 1.5 * (1 << constants.mantissa_bits)
    shifted = x + rounder
    power = _polynomial(x - (shifted - rounder), constants.exp2_series)
    return reinterpret(reinterpret(power) + (reinterpret(shifted) << constants.mantissa_bits))


@inlined
def _split(x: Lanes) -> tuple[Lanes, Lanes]:
    """k and f with x = 2^k·(1 + f), and 1 + f between √½ and √2."""
    constants = precision(x)
    bits = reinterpret(x)
    offset = reinterpret(full(x, 1.0)) - reinterpret(full(x, _SQRT_HALF))
    exponent = ((bits + offset) >> constants.mantissa_bits) - constants.exponent_bias
    return convert(exponent, x), reinterpret(bits - (exponent << constants.mantissa_bits)) - 1.0


@inlined
def _log_of_parts(exponent: Lanes, fraction: Lanes) -> Lanes:
    ratio = fraction / (fraction + 2.0)  # log(1 + f) = 2·atanh(f / (2 + f))
    series = _polynomial(ratio * ratio, precision(ratio).atanh_series)
    return multiply_add(exponent, LN_2, ratio * series)


@inlined
def log(x: Lanes) -> Lanes:
    """The natural logarithm of a positive, normal x."""
    exponent, fraction = _split(x)
    return _log_of_parts(exponent, fraction)


@inlined
def log_probability(x: Lanes) -> Lanes:
    """The logarithm of an x from 0 to 1, which may be subnormal."""
    is_tiny = x < 2.0**-100
    exponent, fraction = _split(where(is_tiny, x * 2.0**60, x))
    logs = _log_of_parts(where(is_tiny, exponent - 60.0, exponent), fraction)
    return where(x > 0.0, logs, -math.inf)


@inlined
def log1p(x: Lanes) -> Lanes:
    """log(1 + x) for x > −1, with all the digits of a tiny x."""
    exponent, fraction = _split(x + 1.0)
    return _log_of_parts(exponent, where(exponent == 0.0, x, fraction))
