"""What a layer does to each value after its convolution, and the way back.

The convolutions call these on a band that is in cache. BatchNorm in training needs sums over the
whole batch first, so they are kernels of their own too.
"""

import math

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
from fcm_jax.ops.cpu.kernels.vectors import (
    Vector,
    at_least,
    clear,
    load_first,
    splat,
    store,
    store_first,
    vectors_in,
    where_positive,
)
from fcm_jax.ops.cpu.processor import LANES

NEVER = -1


@inline
def _optional(array: Floats, at: int, count: int, default: float) -> Vector:
    return load_first(array + at, count) if array else splat(default)


@inline
def _accumulate(array: Floats, at: int, vector: Vector, count: int) -> None:
    if array:
        store_first(array + at, load_first(array + at, count) + vector, count)


@inline
def _first_tapped_column(job: Job, row: int) -> int:
    return 0 if job.tap_stride and row % job.tap_stride == 0 else NEVER


@kernel
def finish_band(job: Job, task: int, band: Band, source: View) -> None:
    """Write the output, add it and its square to the task's sums, and sum the tapped pixels."""
    features, width, tap_stride = job.features, job.out_width, job.tap_stride
    shortcut, output = job.shortcut, job.output
    activation_floor = splat(0 if job.relu_activation else -math.inf)
    output_floor = splat(0 if job.relu_output else -math.inf)
    if job.pooled:
        clear(job.pooled + band.number * features, features)
    for row in range(band.top, band.bottom):
        first_tapped = _first_tapped_column(job, row)
        for vector in range(vectors_in(features)):
            feature = vector * LANES
            count = features - feature
            gain = _optional(job.gain, feature, count, 1.0)
            shift = _optional(job.shift, feature, count, 0.0)
            values = source.start + (row - band.top) * source.row_pitch
            values = values + vector * source.vector_pitch
            at = (band.image * job.out_height + row) * width * features + feature
            total = squares = pooled = splat(0)
            tapped = first_tapped
            for column in range(width):
                raw = load_first(values + column * source.pixel_pitch, count)
                value = at_least(raw * gain + shift, activation_floor)
                if column == tapped:
                    pooled += value
                    tapped += tap_stride
                if shortcut:
                    value += load_first(shortcut + at, count)
                value = at_least(value, output_floor)
                store_first(output + at, value, count)
                total += value
                squares += value * value
                at += features
            _accumulate(job.pooled, band.number * features + feature, pooled, count)
            _accumulate(job.sums, 2 * task * features + feature, total, count)
            _accumulate(job.sums, (2 * task + 1) * features + feature, squares, count)


@kernel
def gradient_band(job: Job, task: int, band: Band, halo: int, target: View) -> None:
    """The gradient of the convolution's result, for a band and `halo` rows above and below.

    With `g` for the gradient behind the ReLU and `z` for `raw - centre`, that is
    `g * gain + z * slope + shift`. The band's own `g` and `g * z` are added to the task's sums.
    """
    features, width, tap_stride = job.features, job.out_width, job.tap_stride
    d_output, gate, raw, d_shortcut = job.d_output, job.gate, job.raw, job.d_shortcut
    gated_tap = job.relu_activation
    for row in range(max(band.top - halo, 0), min(band.bottom + halo, job.out_height)):
        first_tapped = _first_tapped_column(job, row)
        for vector in range(vectors_in(features)):
            feature = vector * LANES
            count = features - feature
            gain = _optional(job.gain, feature, count, 1.0)
            shift = _optional(job.shift, feature, count, 0.0)
            slope = _optional(job.slope, feature, count, 0.0)
            centre = _optional(job.centre, feature, count, 0.0)
            d_pooled = _optional(job.d_pooled, band.image * features + feature, count, 0.0)
            values = target.start + (row - band.top) * target.row_pitch
            values = values + vector * target.vector_pitch
            at = (band.image * job.out_height + row) * width * features + feature
            total = moment = splat(0)
            tapped = first_tapped
            for column in range(width):
                passed = _optional(gate, at, count, 1.0)
                g = where_positive(passed, load_first(d_output + at, count))
                if d_shortcut:
                    store_first(d_shortcut + at, g, count)
                if column == tapped:
                    g += where_positive(passed, d_pooled) if gated_tap else d_pooled
                    tapped += tap_stride
                z = _optional(raw, at, count, 0.0) - centre
                if target.start:
                    store(values + column * LANES, g * gain + (z * slope + shift))
                total += g
                moment += g * z
                at += features
            if band.top <= row < band.bottom:
                _accumulate(job.sums, 2 * task * features + feature, total, count)
                _accumulate(job.sums, (2 * task + 1) * features + feature, moment, count)


@kernel
def finish(job: Job, task: int) -> None:
    row_pitch = job.out_width * job.features
    for block in blocks_of(job, task):
        for number in bands_of(job, block):
            start = job.raw + pixels_before(job, number) * job.features
            source = View(start, row_pitch, job.features, LANES)
            finish_band(job, task, band_at(job, number), source)


@kernel
def gradient_sums(job: Job, task: int) -> None:
    nowhere = View(job.d_images, 0, 0, 0)
    for block in blocks_of(job, task):
        for number in bands_of(job, block):
            gradient_band(job, task, band_at(job, number), 0, nowhere)


@kernel
def total(job: Job, task: int) -> None:
    """Add up what the tasks of another kernel left in `raw`, always in the same order."""
    terms, size = job.raw, job.term_size
    for at in range(task * job.per_task, min((task + 1) * job.per_task, size), LANES):
        result = splat(0)
        for term in range(job.terms):
            result += load_first(terms + term * size + at, size - at)
        store_first(job.output + at, result, size - at)
