"""Winograd's F(4x4, 3x3): a 3x3 convolution in a quarter of the multiplications.

Each 4x4 tile of the output is `Aᵀ [(G k Gᵀ) ⊙ (Bᵀ d B)] A`, where `k` is the kernel and `d` the
6x6 patch under the tile (Lavin and Gray 2016). Summed over channels, the products become one
matrix product for each of the 36 positions.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from fcm_jax.models.conv.chunks import scan_chunks
from fcm_jax.models.conv.reference import Padding, Window

TILE, PATCH = 4, 6
TILES_PER_CHUNK = 128
# A lone device splits each operation over its threads, which only pays for larger ones.
TILES_PER_THREADED_CHUNK = 1024

Matrix = Sequence[Sequence[float]]

# Interpolation at 0, ±1, ±2 and infinity.
B_T = (
    (4, 0, -5, 0, 1, 0),
    (0, -4, -4, 1, 1, 0),
    (0, 4, -4, -1, 1, 0),
    (0, -2, -1, 2, 1, 0),
    (0, 2, -1, -2, 1, 0),
    (0, 4, 0, -5, 0, 1),
)
G = (
    (1 / 4, 0, 0),
    (-1 / 6, -1 / 6, -1 / 6),
    (-1 / 6, 1 / 6, -1 / 6),
    (1 / 24, 1 / 12, 1 / 6),
    (1 / 24, -1 / 12, 1 / 6),
    (0, 0, 1),
)
A_T = (
    (1, 1, 1, 1, 1, 0),
    (0, 1, -1, 2, -2, 0),
    (0, 1, 1, 4, 4, 0),
    (0, 1, -1, 8, -8, 1),
)
A = tuple(zip(*A_T, strict=True))
G_G = [[a * b for a in upper for b in lower] for upper in G for lower in G]


def pays_off(images: Array, kernel: Array, window: Window) -> bool:
    """Whether the saved multiplications outweigh the transforms."""
    batch, height, width, channels = images.shape
    tiles = _tiles(height) * _tiles(width)
    return (
        kernel.shape[:2] == (3, 3)
        and window.stride == window.groups == 1
        and all(0 <= margin <= 2 for margins in window.padding for margin in margins)
        and images.dtype in (jnp.float32, jnp.float64)  # Half precision would drown in rounding.
        and min(channels, kernel.shape[3]) >= 8
        and height * width >= 8 * tiles
        and batch * tiles >= 128
    )


def output(
    images: Array, kernel: Array, bias: Array | None = None, *, window: Window, lanes: int
) -> list[Array]:
    """With a `bias`, also adds it and applies a ReLU while the chunk is in cache."""
    size = [
        n + sum(margins) - 2 for n, margins in zip(images.shape[1:3], window.padding, strict=True)
    ]
    weights = _transform_kernel(kernel)

    def step(chunk: Array) -> tuple[Array, None]:
        patches = _transform(chunk, B_T, window.padding, size)
        result = _assemble(patches @ weights, size)
        return result if bias is None else jnp.maximum(result + bias, 0), None

    return [scan_chunks(step, images, lanes=lanes, size=_chunk_size(images, kernel, lanes))[0]]


def gradients(
    images: Array, kernel: Array, d_output: Array, *, window: Window, lanes: int
) -> list[Array]:
    """The image gradient is a convolution with the mirrored kernel, and the kernel gradient is
    that convolution's own, so one transform of `d_output` serves both."""
    size = images.shape[1:3]
    padding = tuple((2 - before, 2 - after) for before, after in window.padding)
    weights = _transform_kernel(kernel[::-1, ::-1].swapaxes(2, 3))

    def by_lane(tiles: Array) -> Array:
        return tiles.reshape(PATCH * PATCH, lanes, -1, tiles.shape[-1]).swapaxes(0, 1)

    def step(chunk: Array, d_chunk: Array) -> tuple[Array, Array]:
        patches = _transform(d_chunk, B_T, padding, size)
        tiles = _transform(chunk, A, ((0, 0), (0, 0)), size)
        d_weights = jnp.einsum("lpti,lpto->lpio", by_lane(tiles), by_lane(patches))
        return _assemble(patches @ weights, size), d_weights

    d_images, d_weights = scan_chunks(
        step, images, d_output, lanes=lanes, size=_chunk_size(images, kernel, lanes)
    )
    d_kernel = jnp.array(G_G, kernel.dtype).T[::-1] @ d_weights.reshape(PATCH * PATCH, -1)
    return [d_images, d_kernel.reshape(kernel.shape)]


def _tiles(length: int) -> int:
    return -(-length // TILE)


def _chunk_size(images: Array, kernel: Array, lanes: int) -> int:
    """Few enough images to stay in cache, yet enough tiles to be worth reading the weights for."""
    wanted_tiles = max(
        TILES_PER_CHUNK if lanes > 1 else TILES_PER_THREADED_CHUNK, 2 * max(kernel.shape[2:])
    )
    tiles = _tiles(images.shape[1]) * _tiles(images.shape[2])
    return 2 ** max(0, round(math.log2(wanted_tiles / tiles)))


def _combine(matrix: Matrix, parts: Sequence[Array], axis: int) -> Array:
    """`matrix @ parts`, stacked on `axis`. As sums it skips the zeros and fuses into one loop."""
    rows = []
    for row in matrix:
        terms = [part if c == 1 else c * part for c, part in zip(row, parts, strict=True) if c]
        rows.append(sum(terms[1:], terms[0]))
    return jnp.stack(rows, axis)


def _transform_kernel(kernel: Array) -> Array:
    weights = jnp.array(G_G, kernel.dtype) @ kernel.reshape(9, -1)
    return weights.reshape(PATCH * PATCH, *kernel.shape[2:])


def _transform(images: Array, matrix: Matrix, padding: Padding, size: Sequence[int]) -> Array:
    """`matrix @ patch @ matrix.T` for each tile of a `size` grid, as (position, tile, channel)."""
    span = len(matrix[0])
    margins = [
        (before, TILE * (_tiles(wanted) - 1) + span - length - before)
        for (before, _), wanted, length in zip(padding, size, images.shape[1:3], strict=True)
    ]
    padded = jnp.pad(images, [(0, 0), *margins, (0, 0)])

    def offsets(x: Array, axis: int) -> list[Array]:
        reach = x.shape[axis] - span + 1
        return [lax.slice_in_dim(x, i, i + reach, TILE, axis) for i in range(span)]

    rows = _combine(matrix, offsets(padded, 1), axis=0)
    return _combine(matrix, offsets(rows, 3), axis=1).reshape(PATCH * PATCH, -1, images.shape[3])


def _assemble(products: Array, size: Sequence[int]) -> Array:
    """Turn (position, tile, channel) products back into images of `size`."""
    height, width = size
    down, across, channels = _tiles(height), _tiles(width), products.shape[-1]
    products = products.reshape(PATCH, PATCH, -1, down, across, channels)
    columns = _combine(A_T, [products[:, i] for i in range(PATCH)], axis=4)
    tiles = _combine(A_T, list(columns), axis=2)
    return tiles.reshape(-1, down * TILE, across * TILE, channels)[:, :height, :width]
