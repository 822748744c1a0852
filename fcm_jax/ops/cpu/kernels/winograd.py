"""Winograd's F(4x4, 3x3): a 3x3 convolution in a quarter of the multiplications.

Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks" (2016). A 4x4 tile of the
output is `Y = Aᵀ [(G g Gᵀ) ⊙ (Bᵀ d B)] A`, where `g` is the kernel and `d` the 6x6 patch under
the tile. Summed over channels, the elementwise product becomes one matrix product `M = V U` for
each of the 36 positions. A vector holds neighbouring channels.
"""

from collections.abc import Callable

from fcm_jax.ops.cpu.job import PATCH, POSITIONS, TILE, Floats
from fcm_jax.ops.cpu.kernels.bands import (
    Band,
    Job,
    View,
    band_at,
    bands_of,
    blocks_of,
    pixels_before,
    prefetch_part,
)
from fcm_jax.ops.cpu.kernels.language import inline, kernel
from fcm_jax.ops.cpu.kernels.matrices import Matrix, multiply, multiply_transposed
from fcm_jax.ops.cpu.kernels.pointwise import finish_band, gradient_band
from fcm_jax.ops.cpu.kernels.staging import (
    clear_margins,
    stage_images,
    staged_view,
    tiles_in,
    write_image_gradient,
)
from fcm_jax.ops.cpu.kernels.transforms import a_y_at, at_m_a, bt_d_b, g_g_gt, gt_u_g
from fcm_jax.ops.cpu.kernels.vectors import load, locals_for, store_first, vectors_in
from fcm_jax.ops.cpu.kernels.weights import packed_shape, read_weights, strips_of, weight_matrix
from fcm_jax.ops.cpu.processor import LANES

_kernel_sized = locals_for(9)


@kernel
def pack(job: Job, task: int) -> None:
    """`U = G g Gᵀ`. The backward pass convolves with the mirrored kernel."""
    g, rows = _kernel_sized(0), packed_shape(job)[0]
    u = weight_matrix(job.packed, rows)
    for strip in strips_of(job, task):
        for row in range(vectors_in(rows) * LANES):
            for offset in range(9):
                source = 8 - offset if job.backward else offset
                read_weights(job, source, row, strip, g + offset * LANES)
            at = u.start + strip * u.pitch + row * LANES
            g_g_gt(g, 3 * LANES, LANES, at, PATCH * job.weights_pitch, job.weights_pitch)


@kernel
def forward(job: Job, task: int, scratch: Floats) -> None:
    # Each product takes the place of the matrix before its own, which is still in cache.
    v, m = scratch + job.matrix_pitch, scratch
    staged = staged_view(job, scratch + 2 * job.matrices_size)
    for block in blocks_of(job, task):
        bands, tiles = bands_of(job, block), 0
        for number in bands:
            band = band_at(job, number)
            stage_images(job, band, 1, staged)
            clear_margins(job, band, job.channels, staged)
            tiles = _transform_patches(job, band, job.channels, staged, v, tiles)

        here, ahead = pixels_before(job, bands.start), pixels_before(job, bands.stop)
        for position in range(POSITIONS):
            _prefetch(job, here, ahead, position)
            u = weight_matrix(job.packed + position * job.weights_pitch, job.channels)
            left, result = _matrix(job, v, position), _matrix(job, m, position)
            multiply(left, u, result, tiles, job.channels, job.features, False)

        tiles = 0
        for number in bands:
            band = band_at(job, number)
            tiles = _assemble(job, band, job.features, staged, m, tiles)
            finish_band(job, task, band, staged)


@kernel
def backward(job: Job, task: int, scratch: Floats) -> None:
    """The images' gradient is a convolution of the output's with the mirrored kernel.

    The kernel's gradient is that convolution's own, `Gᵀ [(A x Aᵀ) ⊙ (Bᵀ d B)] G` summed over the
    tiles, so one transform of the output's gradient `d` serves both.
    """
    v, m = scratch, scratch + job.matrices_size
    staged = staged_view(job, scratch + 2 * job.matrices_size)
    d_u = scratch + 2 * job.matrices_size + job.staged_size
    for block in blocks_of(job, task):
        bands, tiles = bands_of(job, block), 0
        for number in bands:
            band = band_at(job, number)
            if job.d_weights:
                stage_images(job, band, 0, staged)
                clear_margins(job, band, job.channels, staged)
                _transform_tiles(job, band, job.channels, staged, m, tiles)
            gradient_band(job, task, band, 1, staged)
            clear_margins(job, band, job.features, staged)
            tiles = _transform_patches(job, band, job.features, staged, v, tiles)

        here, ahead = pixels_before(job, bands.start), pixels_before(job, bands.stop)
        for position in range(POSITIONS):
            _prefetch(job, here, ahead, position)
            d, x = _matrix(job, v, position), _matrix(job, m, position)
            if job.d_weights:
                sums = weight_matrix(d_u + position * job.weights_pitch, job.channels)
                multiply_transposed(
                    x, d, sums, job.channels, tiles, job.features, block > task * job.per_task
                )
            if job.d_images:  # This product takes the place of `x`, which is in cache.
                u = weight_matrix(job.packed + position * job.weights_pitch, job.features)
                multiply(d, u, x, tiles, job.features, job.channels, False)

        if job.d_images:
            tiles = 0
            for number in bands:
                band = band_at(job, number)
                tiles = _assemble(job, band, job.channels, staged, m, tiles)
                write_image_gradient(job, band, staged)
    if job.d_weights:
        _write_kernel_gradient(job, task, d_u)


@inline
def _matrix(job: Job, matrices: Floats, position: int) -> Matrix:
    """A row for each tile of the block, and a column for each channel."""
    return Matrix(matrices + position * job.matrix_pitch, job.vector_pitch)


def _for_each_tile(transform: Callable[..., None], halo: int, inward: bool) -> Callable[..., int]:
    """Apply `transform` between a staged band and the matrices' rows from `first_tile` on."""

    @kernel
    def run(
        job: Job, band: Band, channels: int, staged: View, matrices: Floats, first_tile: int
    ) -> int:
        down, across = tiles_in(band.bottom - band.top), tiles_in(job.width)
        pitch, row_pitch = job.matrix_pitch, staged.row_pitch
        for vector in range(vectors_in(channels)):
            tile = matrices + vector * job.vector_pitch + first_tile * LANES
            for i in range(down):
                row = staged.start + vector * staged.vector_pitch + (i * TILE - halo) * row_pitch
                for j in range(across):
                    pixels = row + (j * TILE - halo) * LANES
                    if inward:
                        transform(pixels, row_pitch, LANES, tile, PATCH * pitch, pitch)
                    else:
                        transform(tile, PATCH * pitch, pitch, pixels, row_pitch, LANES)
                    tile = tile + LANES
        return first_tile + down * across

    return run


_transform_patches = _for_each_tile(bt_d_b, halo=1, inward=True)
_transform_tiles = _for_each_tile(a_y_at, halo=0, inward=True)
_assemble = _for_each_tile(at_m_a, halo=0, inward=False)


@kernel
def _write_kernel_gradient(job: Job, task: int, d_u: Floats) -> None:
    g, sums = _kernel_sized(0), weight_matrix(d_u, job.channels)
    size, pitch = job.channels * job.features, job.weights_pitch
    for strip in range(vectors_in(job.features)):
        for row in range(job.channels):
            at = sums.start + strip * sums.pitch + row * LANES
            gt_u_g(at, PATCH * pitch, pitch, g, 3 * LANES, LANES)
            target = job.d_weights + task * 9 * size + row * job.features + strip * LANES
            for offset in range(9):
                mirrored = load(g + (8 - offset) * LANES)
                store_first(target + offset * size, mirrored, job.features - strip * LANES)


@kernel
def _prefetch(job: Job, here: int, ahead: int, position: int) -> None:
    """The products leave memory idle, so fetch what this block writes and the next one reads."""
    end = 2 * ahead - here + job.width
    channels, features = job.channels, job.features
    prefetch_part(job.images, ahead * channels, end * channels, position, POSITIONS)
    for read in (job.d_output, job.gate, job.raw):
        prefetch_part(read, ahead * features, end * features, position, POSITIONS)
    for written in (job.output, job.shortcut):
        prefetch_part(written, here * features, ahead * features, position, POSITIONS)
    for written in (job.d_images, job.d_entry):
        prefetch_part(written, here * channels, ahead * channels, position, POSITIONS)
