"""A band, copied to where it has whole tiles, whole vectors and a border of zeros.

The transforms then have no edges to mind, whatever the image's size and channels.
"""

from fcm_jax.ops.cpu.job import TILE, Floats
from fcm_jax.ops.cpu.kernels.bands import Band, Job, View
from fcm_jax.ops.cpu.kernels.language import inline, kernel
from fcm_jax.ops.cpu.kernels.vectors import load, load_first, splat, store, store_first, vectors_in
from fcm_jax.ops.cpu.processor import LANES


@inline
def tiles_in(length: int) -> int:
    return (length + TILE - 1) // TILE


@inline
def staged_view(job: Job, room: Floats) -> View:
    row_pitch = (TILE * tiles_in(job.width) + 2) * LANES
    return View(room + row_pitch + LANES, row_pitch, LANES, (job.band_rows + 2) * row_pitch)


@inline
def _row_of(staged: View, band: Band, row: int, vector: int) -> Floats:
    return staged.start + (row - band.top) * staged.row_pitch + vector * staged.vector_pitch


@kernel
def stage_images(job: Job, band: Band, halo: int, staged: View) -> None:
    width, channels = job.width, job.channels
    for row in range(max(band.top - halo, 0), min(band.bottom + halo, job.height)):
        for vector in range(vectors_in(channels)):
            source = job.images + (band.image * job.height + row) * width * channels
            target, count = _row_of(staged, band, row, vector), channels - vector * LANES
            for column in range(width):
                pixel = load_first(source + column * channels + vector * LANES, count)
                store(target + column * LANES, pixel)


@kernel
def clear_margins(job: Job, band: Band, channels: int, staged: View) -> None:
    """Zero whatever the band's patches cover outside the image."""
    end = TILE * tiles_in(job.width) + 1
    for vector in range(vectors_in(channels)):
        for row in range(band.top - 1, band.top + TILE * tiles_in(band.bottom - band.top) + 1):
            target = _row_of(staged, band, row, vector)
            store(target + -LANES, splat(0))
            for column in range(job.width if 0 <= row < job.height else 0, end):
                store(target + column * LANES, splat(0))


@kernel
def write_image_gradient(job: Job, band: Band, staged: View) -> None:
    """Also adds the gradient that reaches the images by the unit's shortcut."""
    width, channels, d_images, d_entry = job.width, job.channels, job.d_images, job.d_entry
    for row in range(band.top, band.bottom):
        for vector in range(vectors_in(channels)):
            source, count = _row_of(staged, band, row, vector), channels - vector * LANES
            at = (band.image * job.height + row) * width * channels + vector * LANES
            for column in range(width):
                value = load(source + column * LANES)
                if d_entry:
                    value += load_first(d_entry + at, count)
                store_first(d_images + at, value, count)
                at += channels
