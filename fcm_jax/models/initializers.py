"""Flax's `he_normal` and `lecun_normal`, value for value, in a fraction of the compile time.

XLA takes up to half a second to compile a random draw, for each shape. A longer draw begins with
the same numbers, so a few lengths can serve all shapes.
"""

import functools
import math

import jax
import numpy as np
from jax import Array

SHORTEST_DRAW = 4**8
TRUNCATED_DEVIATION = np.float32(0.87962566103423978)
"""Of a standard normal that is cut off at -2 and 2."""


def _truncated_normal(gain: float, key: Array, shape: tuple[int, ...]) -> Array:
    length = max(SHORTEST_DRAW, 4 ** math.ceil(math.log(math.prod(shape), 4)))
    deviation = np.sqrt(np.float32(gain / math.prod(shape[:-1]))) / TRUNCATED_DEVIATION
    return _cut(jax.random.truncated_normal(key, -2, 2, (length,), np.float32), deviation, shape)


@functools.partial(jax.jit, static_argnums=2)
def _cut(draw: Array, deviation: Array, shape: tuple[int, ...]) -> Array:
    return draw[: math.prod(shape)].reshape(shape) * deviation


he_normal = functools.partial(_truncated_normal, 2)
lecun_normal = functools.partial(_truncated_normal, 1)
