"""Work through a batch a few images at a time, so that intermediates stay in the CPU's cache."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax


def scan_chunks(
    step: Callable[..., tuple[Array | None, Array | None]],
    *batches: Array,
    lanes: int,
    size: int,
) -> tuple[Array, Array]:
    """Apply `step` to chunks of `batches`; concatenate its first result and add up its second.

    The batch is cut into `lanes` equal runs, and every chunk takes at most `size` images from
    each. With one lane per device, a sharded batch therefore stays where it is. For the same
    reason the second result has a leading lane axis, which is summed only after the loop.
    Zero images fill the last chunk, so they must add nothing to the sum.
    """
    per_lane = batches[0].shape[0] // lanes
    count = -(-per_lane // size)
    size = -(-per_lane // count)

    def split(batch: Array) -> Array:
        rest = batch.shape[1:]
        filler = [(0, 0), (0, count * size - per_lane)] + [(0, 0)] * len(rest)
        runs = jnp.pad(batch.reshape(lanes, per_lane, *rest), filler)
        return runs.reshape(lanes, count, size, *rest).swapaxes(0, 1).reshape(count, -1, *rest)

    def join(chunks: Array) -> Array:
        rest = chunks.shape[2:]
        runs = chunks.reshape(count, lanes, size, *rest).swapaxes(0, 1).reshape(lanes, -1, *rest)
        return runs[:, :per_lane].reshape(-1, *rest)

    def accumulate(total: Array | None, chunk: list[Array]) -> tuple[Array | None, Array | None]:
        piece, term = step(*chunk)
        return jax.tree.map(jnp.add, total, term), piece

    chunks = [split(batch) for batch in batches]
    _, term = jax.eval_shape(step, *(chunk[0] for chunk in chunks))
    zero = jax.tree.map(lambda like: jnp.zeros_like(batches[0], shape=like.shape), term)
    total, pieces = lax.scan(accumulate, zero, chunks)
    return jax.tree.map(join, pieces), jax.tree.map(lambda total: total.sum(0), total)
