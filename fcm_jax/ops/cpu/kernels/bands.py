"""The job as kernels see it, and its bands of rows."""

from typing import NamedTuple

from fcm_jax.ops.cpu.job import CACHE_LINE, Buffers, Floats, Plan
from fcm_jax.ops.cpu.kernels.language import inline, struct
from fcm_jax.ops.cpu.kernels.vectors import prefetch


class Progress:
    next_task: int
    next_worker: int
    running: int
    api: int
    future: int


@struct
class Job(Progress, Buffers, Plan):
    """In memory the plan comes first, then the buffers, then the progress."""


class Band(NamedTuple):
    """The output rows from `top` up to `bottom` of one image."""

    number: int
    image: int
    top: int
    bottom: int


class View(NamedTuple):
    """Where a band's pixels lie. `start` is the first vector of its top left pixel."""

    start: Floats
    row_pitch: int
    pixel_pitch: int
    vector_pitch: int


@inline
def band_at(job: Job, number: int) -> Band:
    top = number % job.bands_per_image * job.band_rows
    bottom = min(top + job.band_rows, job.out_height)
    return Band(number, number // job.bands_per_image, top, bottom)


@inline
def blocks_of(job: Job, task: int) -> range:
    return range(task * job.per_task, min((task + 1) * job.per_task, job.blocks))


@inline
def bands_of(job: Job, block: int) -> range:
    bands = job.batch * job.bands_per_image
    return range(block * job.bands_per_block, min((block + 1) * job.bands_per_block, bands))


@inline
def pixels_before(job: Job, number: int) -> int:
    band = band_at(job, number)
    return (band.image * job.out_height + band.top) * job.out_width


@inline
def prefetch_part(array: Floats, start: int, stop: int, part: int, parts: int) -> None:
    """Ask for one of `parts` equal shares of a range, if there is such an array."""
    if array:
        lines = (stop - start) // (CACHE_LINE * parts) + 1
        for line in range(part * lines, (part + 1) * lines):
            prefetch(array + start + line * CACHE_LINE)
