"""Any other convolution, as one product: a row for each output pixel holds the patch it sees."""

from collections.abc import Callable

from fcm_jax.ops.cpu.job import Floats
from fcm_jax.ops.cpu.kernels.bands import (
    Band,
    Job,
    View,
    band_at,
    bands_of,
    blocks_of,
    pixels_before,
)
from fcm_jax.ops.cpu.kernels.language import inline, kernel
from fcm_jax.ops.cpu.kernels.matrices import Matrix, multiply, multiply_transposed
from fcm_jax.ops.cpu.kernels.pointwise import finish_band, gradient_band
from fcm_jax.ops.cpu.kernels.vectors import (
    clear,
    load,
    load_lanes,
    store,
    store_first,
    store_lanes,
    vectors_in,
)
from fcm_jax.ops.cpu.kernels.weights import packed_shape, read_weights, strips_of, weight_matrix
from fcm_jax.ops.cpu.processor import LANES


@kernel
def pack(job: Job, task: int) -> None:
    rows = packed_shape(job)[0]
    packed = weight_matrix(job.packed, rows)
    for strip in strips_of(job, task):
        for row in range(vectors_in(rows) * LANES):
            read_weights(job, 0, row, strip, packed.start + strip * packed.pitch + row * LANES)


@kernel
def forward(job: Job, task: int, scratch: Floats) -> None:
    patches = Matrix(scratch, job.vector_pitch)
    products = Matrix(scratch + job.matrices_size, job.vector_pitch)
    for block in blocks_of(job, task):
        bands = bands_of(job, block)
        pixels = pixels_before(job, bands.stop) - pixels_before(job, bands.start)
        _read_patches(job, bands, patches)
        weights = weight_matrix(job.packed, job.depth)
        multiply(patches, weights, products, pixels, job.depth, job.features, False)
        for number in bands:
            finish_band(job, task, band_at(job, number), _view(job, products, bands, number))


@kernel
def backward(job: Job, task: int, scratch: Floats) -> None:
    """The patches of neighbouring bands overlap, so a task here takes whole images."""
    patches = Matrix(scratch, job.vector_pitch)
    d = Matrix(scratch + job.matrices_size, job.vector_pitch)
    sums = weight_matrix(scratch + 2 * job.matrices_size, job.depth)
    for block in blocks_of(job, task):
        bands = bands_of(job, block)
        pixels = pixels_before(job, bands.stop) - pixels_before(job, bands.start)
        for number in bands:
            gradient_band(job, task, band_at(job, number), 0, _view(job, d, bands, number))
        if job.d_weights:
            _read_patches(job, bands, patches)
            multiply_transposed(
                patches, d, sums, job.depth, pixels, job.features, block > task * job.per_task
            )
        if job.d_images:
            weights = weight_matrix(job.packed, job.features)
            multiply(d, weights, patches, pixels, job.features, job.depth, False)
            for number in bands:
                band = band_at(job, number)
                if band.top == 0:
                    _start_image_gradient(job, band.image)
                _add_to_images(job, band, job.d_images, _view(job, patches, bands, number))
    if job.d_weights:
        _write_kernel_gradient(job, task, sums)


@inline
def _view(job: Job, matrix: Matrix, bands: range, number: int) -> View:
    """One band's rows in the matrix of a block."""
    before = pixels_before(job, number) - pixels_before(job, bands.start)
    return View(matrix.start + before * LANES, job.out_width * LANES, LANES, matrix.pitch)


def _for_each_piece(move: Callable[..., None]) -> Callable[..., None]:
    """Call `move` on each vector of each row of a patch, with the lanes that lie in the image."""

    @kernel
    def run(job: Job, band: Band, images: Floats, patches: View) -> None:
        line, step = job.width * job.channels, job.stride * job.channels
        length = job.kernel_width * job.channels
        for row in range(band.top, band.bottom):
            for i in range(job.kernel_height):
                y = row * job.stride + i - job.top
                if not 0 <= y < job.height:
                    continue
                pixels = images + (band.image * job.height + y) * line
                for vector in range(i * length // LANES, vectors_in((i + 1) * length)):
                    patch = patches.start + (row - band.top) * patches.row_pitch
                    patch = patch + vector * patches.vector_pitch
                    lane = i * length - vector * LANES
                    at = -lane - job.left * job.channels
                    for column in range(job.out_width):
                        start, stop = max(lane, -at), min(lane + length, line - at)
                        move(pixels + at, patch + column * LANES, start, stop)
                        at += step

    return run


@_for_each_piece
@inline
def _add_to_patches(pixel: Floats, patch: Floats, start: int, stop: int) -> None:
    if start <= 0 and stop >= LANES:
        store(patch, load(pixel))
    else:
        store(patch, load(patch) + load_lanes(pixel, start, stop))


@_for_each_piece
@inline
def _add_to_images(pixel: Floats, patch: Floats, start: int, stop: int) -> None:
    if start <= 0 and stop >= LANES:
        store(pixel, load(pixel) + load(patch))
    else:
        store_lanes(pixel, load_lanes(pixel, start, stop) + load(patch), start, stop)


@kernel
def _read_patches(job: Job, bands: range, patches: Matrix) -> None:
    clear(patches.start, vectors_in(job.depth) * patches.pitch)
    for number in bands:
        _add_to_patches(job, band_at(job, number), job.images, _view(job, patches, bands, number))


@kernel
def _start_image_gradient(job: Job, image: int) -> None:
    size, d_images, d_entry = job.height * job.width * job.channels, job.d_images, job.d_entry
    for at in range(image * size, (image + 1) * size):
        d_images[at] = d_entry[at] if d_entry else 0


@kernel
def _write_kernel_gradient(job: Job, task: int, sums: Matrix) -> None:
    for row in range(job.depth):
        target = job.d_weights + (task * job.depth + row) * job.features
        for strip in range(vectors_in(job.features)):
            value = load(sums.start + strip * sums.pitch + row * LANES)
            store_first(target + strip * LANES, value, job.features - strip * LANES)
