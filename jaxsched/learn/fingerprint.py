"""A run folder holds no code, so it knows a network or learner of the user's by what that makes of fixed inputs."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

MOST_NUMBERS = 16
TOLERANCE = 0.02  # of the largest number; enough for half precision on another device


def _fixed_numbers(like: Any, offset: int, scale: float = 1) -> np.ndarray:
    """They look random, and need no generator, whose draws could change from one version to the next."""
    numbers = np.sin((np.arange(math.prod(like.shape), dtype=float) + offset) ** 2)
    return (scale * numbers).reshape(like.shape).astype(like.dtype)


def _weight_scale(shape: tuple[int, ...]) -> float:
    """As at initialization. With larger weights a deep network blows rounding up, and hides its activation."""
    return math.sqrt(2 / max(2, math.prod(shape[:-1])))


def fingerprint(scores: Callable[[Any, Array], Array], weights: Any, input_shape: tuple[int, ...]) -> list[float]:
    """Some of `scores(weights, inputs)`, for fixed values. Of the given `weights` only the shapes are used."""
    shapes, layout = jax.tree.flatten(weights)
    fixed = [_fixed_numbers(one, 100 * number, _weight_scale(one.shape)) for number, one in enumerate(shapes, 1)]
    inputs = _fixed_numbers(jax.ShapeDtypeStruct(input_shape, np.float32), 1)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(scores)(jax.tree.unflatten(layout, fixed), inputs)
    return [float(f"{number:.4g}") for number in np.nan_to_num(np.asarray(found, float)[:MOST_NUMBERS])]


def is_same_code(stored: Sequence[float], found: Sequence[float]) -> bool:
    tolerance = TOLERANCE * np.abs(stored).max()
    return len(stored) == len(found) and np.allclose(found, stored, rtol=0, atol=tolerance)
