"""Check the labels that a measurement is given."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from fcm_jax.errors import InputError


def checked_labels(labels: ArrayLike, images: int, classes: int) -> jax.Array:
    """Indexing would wrap a negative label round, and give one past the end no gradient.

    Traced labels have no values yet, so only their type and shape are checked.
    """
    traced = isinstance(labels, jax.core.Tracer)
    array = jnp.asarray(labels) if traced else np.asarray(labels)
    if array.shape != (images,) or not np.issubdtype(array.dtype, np.integer):
        raise InputError(
            f"labels must be {images} integers, one for each image, "
            f"not {array.dtype} of shape {array.shape}"
        )
    if not traced and ((array < 0) | (array >= classes)).any():
        raise InputError(
            f"labels must be from 0 to {classes - 1} for a model of {classes} classes, "
            f"but they run from {array.min()} to {array.max()}"
        )
    return jnp.asarray(array, jnp.int32)


def poisoned(loss: jax.Array, labels: jax.Array, classes: int) -> jax.Array:
    """Under a caller's `jit`, bad labels cannot be refused, so they make every gradient NaN."""
    return loss * jnp.where(((labels >= 0) & (labels < classes)).all(), 1, jnp.nan)
