"""The matrices Bᵀ, G and Aᵀ of F(4, 3), from section 4.3 of Lavin and Gray (2016).

Each function multiplies a column of vectors by one matrix, sharing the sums that rows have in
common. `_on_both_sides` nests it into the two-dimensional form.
"""

from collections.abc import Callable

from fcm_jax.ops.cpu.job import PATCH, TILE, Floats
from fcm_jax.ops.cpu.kernels.language import inline
from fcm_jax.ops.cpu.kernels.vectors import Vector, load, locals_for, store
from fcm_jax.ops.cpu.processor import LANES

type Column = tuple[Vector, ...]


@inline
def _bt(d: Floats, step: int) -> Column:
    """
    4  0 -5  0  1  0
    0 -4 -4  1  1  0
    0  4 -4 -1  1  0
    0 -2 -1  2  1  0
    0  2 -1 -2  1  0
    0  4  0 -5  0  1
    """
    d0, d1, d2 = _three(d, step)
    d3, d4, d5 = _three(d + 3 * step, step)
    even, odd, near, far = d4 - 4 * d2, d3 - 4 * d1, d4 - d2, d3 - d1
    first, last = 4 * (d0 - d2) + near, (d5 - d3) - 4 * far
    return first, even + odd, even - odd, near + 2 * far, near - 2 * far, last


@inline
def _g(g: Floats, step: int) -> Column:
    """
     1/4     0     0
    -1/6  -1/6  -1/6
    -1/6   1/6  -1/6
    1/24  1/12   1/6
    1/24 -1/12   1/6
       0     0     1
    """
    g0, g1, g2 = _three(g, step)
    ends, weighted = -1 / 6 * (g0 + g2), 1 / 24 * g0 + 1 / 6 * g2
    sixth, twelfth = 1 / 6 * g1, 1 / 12 * g1
    return 1 / 4 * g0, ends - sixth, ends + sixth, weighted + twelfth, weighted - twelfth, g2


@inline
def _at(m: Floats, step: int) -> Column:
    """
    1  1  1  1  1  0
    0  1 -1  2 -2  0
    0  1  1  4  4  0
    0  1 -1  8 -8  1
    """
    m0, m1, m2 = _three(m, step)
    m3, m4, m5 = _three(m + 3 * step, step)
    sum1, difference1, sum2, difference2 = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    last = difference1 + m5 + 8 * difference2
    return m0 + sum1 + sum2, difference1 + 2 * difference2, sum1 + 4 * sum2, last


@inline
def _a(y: Floats, step: int) -> Column:
    """The transpose of `_at`."""
    y0, y1, y2 = _three(y, step)
    y3 = load(y + 3 * step)
    even1, odd1, even2, odd2 = y0 + y2, y1 + y3, y0 + 4 * y2, y1 + 4 * y3
    return y0, even1 + odd1, even1 - odd1, even2 + 2 * odd2, even2 - 2 * odd2, y3


@inline
def _gt(u: Floats, step: int) -> Column:
    """The transpose of `_g`."""
    u0, u1, u2 = _three(u, step)
    u3, u4, u5 = _three(u + 3 * step, step)
    sum1, sum2 = u1 + u2, u3 + u4
    first = 1 / 4 * u0 - 1 / 6 * sum1 + 1 / 24 * sum2
    return first, 1 / 6 * (u2 - u1) + 1 / 12 * (u3 - u4), 1 / 6 * (sum2 - sum1) + u5


@inline
def _three(start: Floats, step: int) -> Column:
    return load(start), load(start + step), load(start + 2 * step)


def _on_both_sides(matrix: Callable[..., Column], inputs: int, outputs: int) -> Callable[..., None]:
    """`matrix @ source @ matrix.T`. Each square is given as its start, row step and column step."""
    registers = locals_for(outputs * inputs)

    @inline
    def transform(
        source: Floats, down: int, across: int, target: Floats, target_down: int, target_across: int
    ) -> None:
        half = registers(0)
        for j in range(inputs):
            column = matrix(source + j * across, down)
            for i in range(outputs):
                store(half + (i * inputs + j) * LANES, column[i])
        for i in range(outputs):
            row = matrix(half + i * inputs * LANES, LANES)
            for j in range(outputs):
                store(target + i * target_down + j * target_across, row[j])

    return transform


bt_d_b = _on_both_sides(_bt, PATCH, PATCH)
g_g_gt = _on_both_sides(_g, 3, PATCH)
at_m_a = _on_both_sides(_at, PATCH, TILE)
a_y_at = _on_both_sides(_a, TILE, PATCH)
gt_u_g = _on_both_sides(_gt, PATCH, 3)
