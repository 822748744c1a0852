"""Matrix products.

Every matrix is stored in strips one vector wide, each holding all its rows: the element in `row`
and `column` is at `column // LANES * pitch + row * LANES + column % LANES`. Whatever the sizes,
the innermost loop then walks through memory in order, with constant offsets.
"""

from collections.abc import Callable
from typing import NamedTuple

from fcm_jax.ops.cpu.job import Floats
from fcm_jax.ops.cpu.kernels.language import inline, kernel
from fcm_jax.ops.cpu.kernels.vectors import load, locals_for, splat, store, vectors_in
from fcm_jax.ops.cpu.processor import BLOCK_ROWS, BLOCK_VECTORS, LANES


class Matrix(NamedTuple):
    start: Floats
    pitch: int


def _register_block(width: int, transposed: bool) -> Callable[..., None]:
    """`BLOCK_ROWS` rows and `width` vectors of a product, summed in registers."""
    registers = locals_for(BLOCK_ROWS * width)
    row_step = 1 if transposed else LANES

    @inline
    def add_outer_product(sums: Floats, column: Floats, row: Floats, pitch: int) -> None:
        for i in range(BLOCK_ROWS):
            for j in range(width):
                at = sums + (i * width + j) * LANES
                store(at, load(at) + column[i * row_step] * load(row + j * pitch))

    @inline
    def block(a: Matrix, b: Matrix, c: Matrix, row: int, strip: int, depth: int, add: bool) -> None:
        sums = registers(0)
        right, result = b.start + strip * b.pitch, c.start + strip * c.pitch + row * LANES
        for i in range(BLOCK_ROWS):
            for j in range(width):
                so_far = load(result + j * c.pitch + i * LANES) if add else splat(0)
                store(sums + (i * width + j) * LANES, so_far)
        if transposed:
            left = a.start + row // LANES * a.pitch + row % LANES
            for k in range(depth):
                add_outer_product(sums, left + k * LANES, right + k * LANES, b.pitch)
        else:
            for group in range(vectors_in(depth)):
                left = a.start + group * a.pitch + row * LANES
                for k in range(LANES):
                    add_outer_product(sums, left + k, right + (group * LANES + k) * LANES, b.pitch)
        for i in range(BLOCK_ROWS):
            for j in range(width):
                store(result + j * c.pitch + i * LANES, load(sums + (i * width + j) * LANES))

    return block


def _product(transposed: bool) -> Callable[..., None]:
    wide, narrow = _register_block(BLOCK_VECTORS, transposed), _register_block(1, transposed)

    @kernel
    def product(
        a: Matrix, b: Matrix, c: Matrix, rows: int, depth: int, columns: int, add: bool
    ) -> None:
        strips = vectors_in(columns)
        whole = strips - strips % BLOCK_VECTORS
        for strip in range(0, whole, BLOCK_VECTORS):
            for row in range(0, rows, BLOCK_ROWS):
                wide(a, b, c, row, strip, depth, transposed and add)
        for strip in range(whole, strips):
            for row in range(0, rows, BLOCK_ROWS):
                narrow(a, b, c, row, strip, depth, transposed and add)

    return product


multiply = _product(transposed=False)
"""`c = a @ b`. Both must hold zeros from `depth` to the next multiple of `LANES`."""

multiply_transposed = _product(transposed=True)
"""`c = a.T @ b`, or with `add`, `c += a.T @ b`."""
