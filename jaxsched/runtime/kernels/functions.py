"""Logarithms, exponentials and their kin in plain arithmetic, since LLVM has none for vectors or for PTX.

They are traced with 64-bit types on. Like XLA on a CPU, they take subnormal numbers for zero.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive

from jaxsched.runtime.kernels.program import Unsupported

_fma = Primitive("fma")  # a * b + c, rounded once; only a kernel can run it
_fma.def_abstract_eval(lambda *avals: max(avals, key=lambda aval: aval.ndim).update(weak_type=False))

LN2_HIGH, LN2_LOW = 0.693359375, -2.1219444005469057e-4  # their sum is ln 2, and multiples of the first are exact
TURN_BITS = 0x28BE60DB9391054A7F09D5F47D4D377036D8A5664F10E4107F9458EAF7AEF158  # 2^256 / (2 pi)
# Giles, "Approximating the erfinv function" (2010): the centre and the tails, highest power first.
ERF_INV = (
    (2.81022636e-8, 3.43273939e-7, -3.5233877e-6, -4.39150654e-6, 2.1858087e-4, -1.25372503e-3, -4.17768164e-3),
    (-2.00214257e-4, 1.00950558e-4, 1.34934322e-3, -3.67342844e-3, 5.73950773e-3, -7.6224613e-3, 9.43887047e-3),
)
ERF_INV_LAST = (0.246640727, 1.50140941), (1.00167406, 2.83297682)


def fma(a: Array, b: Any, c: Any) -> Array:
    return _fma.bind(a, jnp.asarray(b, a.dtype), jnp.asarray(c, a.dtype))


def _polynomial(x: Array, coefficients: Sequence[float]) -> Array:
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = fma(x, total, coefficient)
    return total


def _only_float32(name: str, x: Array) -> None:
    if x.dtype != np.float32:
        raise Unsupported(f"{name} of {x.dtype}")


def bits(x: Array) -> Array:
    return lax.bitcast_convert_type(x, np.dtype(f"i{x.dtype.itemsize}"))


def _two_to(n: Array, dtype: Any) -> Array:
    return lax.bitcast_convert_type((n + (np.finfo(dtype).maxexp - 1)) << np.finfo(dtype).nmant, dtype)


def _split_log(x: Array) -> tuple[Array, Array]:
    """A whole e and log(m), where x = m 2^e and m is within a factor of sqrt(2) of 1."""
    width, least = np.finfo(x.dtype).nmant, np.sqrt(x.dtype.type(0.5)).view(f"i{x.dtype.itemsize}")
    shifted = bits(x) - least
    f = lax.bitcast_convert_type((shifted & (2**width - 1)) + least, x.dtype) - 1
    s = f / (f + 2)  # log(1 + f) is 2 atanh(s), and 2 s is f - s f
    series = _polynomial(s * s, [2 / k for k in range(9 if width < 30 else 21, 1, -2)])
    ordinary = jnp.where(x < np.inf, fma(s, fma(s * s, series, -f), f), x)
    special = jnp.where(lax.abs(x) < np.finfo(x.dtype).tiny, x.dtype.type(-np.inf), x.dtype.type(np.nan))
    return (shifted >> width).astype(x.dtype), jnp.where(x >= np.finfo(x.dtype).tiny, ordinary, special)


def log(x: Array) -> Array:
    exponent, rest = _split_log(x)
    return fma(exponent, LN2_HIGH, fma(exponent, LN2_LOW, rest))


def log2(x: Array) -> Array:
    exponent, rest = _split_log(x)
    return fma(rest, math.log2(math.e), exponent)


def log1p(x: Array) -> Array:
    rounded = 1 + x
    return log(rounded) + jnp.where((rounded > 0) & (x < np.inf), (x - (rounded - 1)) / rounded, 0)


def _small_expm1(r: Array) -> Array:
    """For |r| up to ln(2) / 2."""
    return fma(r * r, _polynomial(r, [1 / math.factorial(k) for k in range(7 if r.itemsize == 4 else 13, 1, -1)]), r)


def _scaled(x: Array, n: Array) -> Array:
    """x 2^n for a whole n, in two steps, since 2^n alone may overflow."""
    whole = bits(n + 1.5 * 2.0 ** np.finfo(x.dtype).nmant).astype(np.int16).astype(f"i{x.dtype.itemsize}")
    return x * _two_to(whole >> 1, x.dtype) * _two_to(whole - (whole >> 1), x.dtype)


def _nearest(x: Array) -> Array:
    return lax.round(x, lax.RoundingMethod.TO_NEAREST_EVEN)


def _split_exp(x: Array) -> tuple[Array, Array]:
    """A whole n and exp(r) - 1, where x = n ln(2) + r."""
    limit = float(np.finfo(x.dtype).maxexp)
    x = jnp.clip(x, -limit, limit)
    n = _nearest(x * math.log2(math.e))
    return n, _small_expm1(fma(n, -LN2_LOW, fma(n, -LN2_HIGH, x)))


def exp(x: Array) -> Array:
    n, rest = _split_exp(x)
    return _scaled(rest + 1, n)


def exp2(x: Array) -> Array:
    limit = 1.5 * np.finfo(x.dtype).maxexp
    x = jnp.clip(x, -limit, limit)
    return _scaled(_small_expm1((x - _nearest(x)) * math.log(2)) + 1, _nearest(x))


def expm1(x: Array) -> Array:
    n, rest = _split_exp(x)
    return jnp.where(n == 0, rest, _scaled(rest + 1, n) - 1)


def tanh(x: Array) -> Array:
    less = expm1(-2 * lax.abs(x))
    return jnp.where(x < 0, less, -less) / (less + 2)


def power(x: Array, y: Array) -> Array:
    """In float64, so that a float32 result is rounded once. Powers of two are exact."""
    dtype, (x, y) = x.dtype, jnp.broadcast_arrays(x.astype(np.float64), y.astype(np.float64))
    size, whole = exp2(y * log2(lax.abs(x))), y == lax.floor(y)
    size = jnp.where((y == 0) | (x == 1) | ((x == -1) & (lax.abs(y) == np.inf)), 1, size)
    signed = jnp.where((bits(x) < 0) & whole & (y / 2 != lax.floor(y / 2)), -size, size)
    return jnp.where((x < 0) & (x > -np.inf) & ~whole, np.nan, signed).astype(dtype)


def sine(x: Array, quarter_turns: int = 0) -> Array:
    """The angle is cut down to one turn exactly: each piece of 1 / (2 pi) is short enough to multiply unrounded."""
    _only_float32("a sine or cosine", x)
    x, turns = x.astype(np.float64), jnp.float64(quarter_turns / 4)
    for end in range(28, 197, 28):
        piece = x * ((TURN_BITS >> (256 - end) & (2**28 - 1)) / 2**end)
        turns = turns + (piece - _nearest(piece))
    halves = _nearest(2 * turns)
    angle = (turns - halves / 2) * (2 * math.pi)
    value = angle * _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(6, -1, -1)])
    return jnp.where(halves / 2 == lax.floor(halves / 2), value, -value).astype(np.float32)


def atan2(y: Array, x: Array) -> Array:
    """The angle is cut down to an eighth of a turn, and halved three times for the series."""
    small, large = jnp.minimum(abs(x), abs(y)), jnp.maximum(abs(x), abs(y))
    t = jnp.where(small == large, (small > 0).astype(x.dtype), small / large)
    for _ in range(3):
        t = t / (1 + lax.sqrt(1 + t * t))
    angle = 8 * t * _polynomial(t * t, [(-1) ** k / (2 * k + 1) for k in range(8, -1, -1)])
    angle = jnp.where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return jnp.copysign(jnp.where(bits(x) < 0, math.pi - angle, angle), y)


def erfc(x: Array) -> Array:
    """exp(-x^2) times a smooth factor, which is interpolated here in t = 2 / (2 + |x|)."""
    from scipy.special import erfcx

    _only_float32("an error function", x)
    factor = np.polynomial.Chebyshev.interpolate(lambda t: erfcx(2 / t - 2) / t, 12, domain=[0.1, 1])
    size = jnp.minimum(lax.abs(x.astype(np.float64)), 18)
    t = 2 / (2 + size)
    tail = exp(-size * size) * t * _polynomial(t, factor.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())
    return jnp.where(x < 0, 2 - tail, tail).astype(np.float32)


def erf(x: Array) -> Array:
    series = [(-1) ** k * 2 / math.sqrt(math.pi) / math.factorial(k) / (2 * k + 1) for k in range(6, -1, -1)]
    return jnp.where(lax.abs(x) < 0.5, x * _polynomial(x * x, series), 1 - erfc(x))


def erf_inv(x: Array) -> Array:
    _only_float32("erf_inv", x)
    w = -log(1 - x * x)
    centre = _polynomial(w - 2.5, ERF_INV[0] + ERF_INV_LAST[0])
    tails = _polynomial(lax.sqrt(w) - 3, ERF_INV[1] + ERF_INV_LAST[1])
    return x * jnp.where(lax.abs(x) == 1, np.float32(np.inf), jnp.where(w < 5, centre, tails))


def remainder(x: Array, y: Array) -> Array:
    """C's fmod, exactly: each round takes away a multiple of y whose count is small enough to be a float."""
    x, y = jnp.broadcast_arrays(x, y)
    width, divisor = np.finfo(x.dtype).nmant, lax.abs(y)
    defined = (lax.abs(x) < np.inf) & (divisor >= np.finfo(x.dtype).tiny)

    def take_away(rest: Array) -> Array:
        shift = jnp.maximum((bits(rest) >> width) - (bits(divisor) >> width) - (width - 3), 0)
        multiple = lax.bitcast_convert_type(bits(divisor) + (shift << width), x.dtype)
        less = fma(-lax.floor(rest / multiple), multiple, rest)
        return jnp.where(rest >= divisor, jnp.where(less < 0, less + multiple, less), rest)

    start = jnp.where(defined, lax.abs(x), x.dtype.type(np.nan))
    rest = lax.while_loop(lambda rest: jnp.any(rest >= divisor), take_away, start)
    return jnp.where(bits(x) < 0, -rest, rest)
