"""Work through a batch a few images at a time, so that intermediates stay in the CPU's cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def scan_chunks(
    step: Callable[..., tuple[Array | None, Array | None]],
    *batches: Array,
    lanes: int,
    size: int,
) -> tuple[Array, Array]:
    """Apply `step` to chunks of NHWC `batches`; join its first result and add up its second.

    The batch is cut into `lanes` equal runs, and every chunk takes at most `size` images from
    each. With one lane per device, a sharded batch therefore stays where it is. For the same
    reason the second result has a leading lane axis, which is summed only after the loop.
    Zero images fill the last chunk, so they must add nothing to the sum.

    A first result with the last batch's shape and type overwrites that batch, which XLA copies
    first only if it is needed again.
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

    *others, last = map(split, batches)
    piece, term = jax.eval_shape(step, *(chunks[0] for chunks in (*others, last)))
    in_place = piece is not None and (piece.shape, piece.dtype) == (last.shape[1:], last.dtype)

    def room_for(like: jax.ShapeDtypeStruct) -> Array:
        if in_place:
            return last
        # Zeros would be copied for every layer before the first runs. This fill waits for its turn.
        corners = last[:, :, 0, 0, 0].astype(like.dtype)
        return lax.broadcast_in_dim(corners, (count, *like.shape), (0, 1))

    def advance(index: Array, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        pieces, total = carry
        at: dict[str, Any] = {"index": index, "axis": 0, "allow_negative_indices": False}
        sources = (*others, pieces if in_place else last)
        piece, term = step(*(lax.dynamic_index_in_dim(x, keepdims=False, **at) for x in sources))
        if piece is not None:
            pieces = lax.dynamic_update_index_in_dim(pieces, piece, **at)
        return pieces, jax.tree.map(jnp.add, total, term)

    zero = jax.tree.map(lambda like: jnp.zeros_like(last, shape=like.shape), term)
    pieces, total = lax.fori_loop(0, count, advance, (jax.tree.map(room_for, piece), zero))
    return jax.tree.map(join, pieces), jax.tree.map(lambda total: total.sum(0), total)
