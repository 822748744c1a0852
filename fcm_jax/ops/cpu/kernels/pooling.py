"""Max pooling over 3x3 windows of a zero-padded image. A task takes whole images."""

import math

from fcm_jax.ops.cpu.kernels.bands import Job, blocks_of
from fcm_jax.ops.cpu.kernels.language import inline, kernel
from fcm_jax.ops.cpu.kernels.vectors import (
    Vector,
    clear,
    load_first,
    maximum,
    splat,
    store_first,
    where_positive,
)
from fcm_jax.ops.cpu.processor import LANES

OUTSIDE = -1
POOL_SIZE = 3


@kernel
def pool(job: Job, task: int) -> None:
    """Write the output, or send its gradient to the first pixel that holds each maximum."""
    channels, size = job.channels, job.height * job.width * job.channels
    for image in blocks_of(job, task):
        if job.d_images:
            clear(job.d_images + image * size, size)
        for row in range(job.out_height):
            for column in range(job.out_width):
                pixel = ((image * job.out_height + row) * job.out_width + column) * channels
                for channel in range(0, channels, LANES):
                    _window(job, image, row, column, channel, pixel + channel)


@inline
def _window(job: Job, image: int, row: int, column: int, channel: int, result: int) -> None:
    count, largest = job.channels - channel, splat(-math.inf)
    for i in range(POOL_SIZE):
        for j in range(POOL_SIZE):
            at = _place(job, image, row * job.stride + i, column * job.stride + j, channel)
            largest = maximum(largest, _value(job, at, count))
    if job.output:
        store_first(job.output + result, largest, count)
        return
    unclaimed = load_first(job.d_output + result, count)
    for i in range(POOL_SIZE):
        for j in range(POOL_SIZE):
            at = _place(job, image, row * job.stride + i, column * job.stride + j, channel)
            rest = where_positive(largest - _value(job, at, count), unclaimed)
            if at != OUTSIDE:
                so_far = load_first(job.d_images + at, count)
                store_first(job.d_images + at, so_far + (unclaimed - rest), count)
            unclaimed = rest


@inline
def _place(job: Job, image: int, padded_row: int, padded_column: int, channel: int) -> int:
    y, x = padded_row - job.top, padded_column - job.left
    if 0 <= y < job.height and 0 <= x < job.width:
        return ((image * job.height + y) * job.width + x) * job.channels + channel
    return OUTSIDE


@inline
def _value(job: Job, at: int, count: int) -> Vector:
    return splat(0) if at == OUTSIDE else load_first(job.images + at, count)
