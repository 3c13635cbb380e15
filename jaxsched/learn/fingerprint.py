"""A run folder holds no code, so it knows a network or learner of the user's by what that makes of fixed inputs."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

MOST_NUMBERS = 16
TOLERANCE = 0.02  # of the largest number; enough for half precision on another device


def _fixed_numbers(like: Any, offset: int) -> np.ndarray:
    """They look random, and need no generator, whose draws could change from one version to the next."""
    numbers = np.sin((np.arange(prod(like.shape), dtype=float) + offset) ** 2)
    return numbers.reshape(like.shape).astype(like.dtype)


def fingerprint(scores: Callable[[Any, Array], Array], weights: Any, input_shape: tuple[int, ...]) -> list[float]:
    """Some of `scores(weights, inputs)`, for fixed values. Of the given `weights` only the shapes are used."""
    shapes, layout = jax.tree.flatten(weights)
    fixed = [_fixed_numbers(shape, 100 * number) for number, shape in enumerate(shapes, 1)]
    inputs = _fixed_numbers(jax.ShapeDtypeStruct(input_shape, np.float32), 1)
    with jax.default_matmul_precision("highest"):
        found = jax.jit(scores)(jax.tree.unflatten(layout, fixed), inputs)
    return [float(f"{number:.4g}") for number in np.nan_to_num(np.asarray(found, float)[:MOST_NUMBERS])]


def is_same_code(stored: Sequence[float], found: Sequence[float]) -> bool:
    tolerance = TOLERANCE * np.abs(stored).max()
    return len(stored) == len(found) and np.allclose(found, stored, rtol=0, atol=tolerance)
