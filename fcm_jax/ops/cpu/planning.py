"""Choose a convolution's algorithm, and cut its work into blocks and tasks; see `job`."""

import dataclasses
import math

from fcm_jax.ops.cpu.job import POSITIONS, TILE, Kernel, Plan
from fcm_jax.ops.cpu.processor import BLOCK_ROWS, LANES
from fcm_jax.ops.reference import POOL_SIZE, POOL_STRIDE, Layer, Window

MAX_TASKS = 32
MIN_TILES, MAX_TILES = 16, 64
MIN_PIXELS = 64
TASK_MULTIPLICATIONS = 2**20
"""Waking a thread for less work than this does not pay."""
TASK_FLOATS = 2**17
"""The same, for kernels that only move memory."""
ROWS_PER_GRADIENT = 128
"""A task writes a whole kernel gradient. It needs this many tiles or pixels to show for it."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, size: int) -> int:
    return ceil_div(count, size) * size


def describe(layer: Layer, images: tuple[int, ...], kernel: tuple[int, ...]) -> Plan:
    """The part of a plan that all of a layer's kernels share."""
    (batch, height, width, channels), (rows, columns, _, features) = images, kernel
    stride, (above, beside) = layer.window.stride, layer.window.padding
    tiles = ceil_div(height, TILE) * ceil_div(width, TILE)
    winograd = (
        (rows, columns, stride, above, beside) == (3, 3, 1, (1, 1), (1, 1))
        and channels >= 8
        and height * width >= 6 * tiles
        # Below this, transforming the kernel takes longer than it saves.
        and batch * tiles >= min(channels, features) // 16
    )
    return Plan(
        winograd=winograd,
        huge_pages=batch * height * width * features >= TASK_FLOATS * stride**2,
        batch=batch,
        height=height,
        width=width,
        channels=channels,
        out_height=(height + sum(above) - rows) // stride + 1,
        out_width=(width + sum(beside) - columns) // stride + 1,
        features=features,
        kernel_height=rows,
        kernel_width=columns,
        stride=stride,
        top=above[0],
        left=beside[0],
        depth=channels if winograd else rows * columns * channels,
        relu_activation=layer.relu == "activation",
        relu_output=layer.relu == "output",
        tap_stride=layer.tap_stride or 0,
    )


def convolution(plan: Plan, backward: bool) -> Plan:
    side = TILE if plan.winograd else 1
    widest = max(plan.depth, plan.features)
    # A block reads all the weights, so the more there are, the more rows it should have.
    wanted = min(max(MIN_TILES, widest // 4), MAX_TILES) if plan.winograd else MIN_PIXELS
    plan, rows = _in_blocks(plan, side, wanted)

    weights_pitch = round_up(plan.depth, LANES) * round_up(plan.features, LANES) + LANES
    weights_size = _positions(plan) * weights_pitch
    # Odd pitches keep the strips and matrices from competing for the same sets of the cache.
    vector_pitch = (round_up(rows, BLOCK_ROWS) + 1) * LANES
    matrix_pitch = (ceil_div(widest, LANES) * vector_pitch // LANES | 1) * LANES
    matrices_size = _positions(plan) * matrix_pitch
    staged_pixels = (plan.band_rows + 2) * (round_up(plan.width, TILE) + 2)
    staged_size = plan.winograd * staged_pixels * round_up(widest, LANES)

    least = ceil_div(TASK_MULTIPLICATIONS, rows * weights_size)
    if backward:
        least = max(least, min(ROWS_PER_GRADIENT // rows, ceil_div(plan.blocks, 2)))
    whole_images = backward and not plan.winograd
    return dataclasses.replace(
        _in_tasks(plan, plan.blocks, least, plan.bands_per_image if whole_images else 1),
        kernel=Kernel.BACKWARD if backward else Kernel.FORWARD,
        backward=backward,
        vector_pitch=vector_pitch,
        matrix_pitch=matrix_pitch,
        weights_pitch=weights_pitch,
        matrices_size=matrices_size,
        staged_size=staged_size,
        scratch_size=2 * matrices_size + staged_size + backward * weights_size,
    )


def packing(convolution: Plan) -> tuple[Plan, int]:
    """Also gives the size of the packed weights."""
    size = _positions(convolution) * convolution.weights_pitch
    strips = ceil_div(convolution.depth if convolution.backward else convolution.features, LANES)
    plan = _in_tasks(convolution, strips, ceil_div(4 * TASK_FLOATS * strips, size))
    return dataclasses.replace(plan, kernel=Kernel.PACK, scratch_size=0), size


def pointwise(plan: Plan, kernel: Kernel) -> Plan:
    plan, pixels = _in_blocks(plan, 1, 1024)
    least = ceil_div(TASK_FLOATS, pixels * plan.features)
    return dataclasses.replace(_in_tasks(plan, plan.blocks, least), kernel=kernel)


def pooling(images: tuple[int, ...], padding: int) -> Plan:
    window = Window(POOL_STRIDE, ((padding, padding),) * 2)
    plan = describe(Layer(window), images, (POOL_SIZE, POOL_SIZE, images[3], images[3]))
    plan = dataclasses.replace(plan, kernel=Kernel.POOL, blocks=plan.batch)
    return _in_tasks(plan, plan.batch, ceil_div(TASK_FLOATS, math.prod(images[1:])))


def totalling(terms: int, size: int) -> Plan:
    plan = Plan(kernel=Kernel.TOTAL, terms=terms, term_size=size)
    return _in_tasks(plan, size, ceil_div(2 * TASK_FLOATS, terms), LANES)


def _positions(plan: Plan) -> int:
    return POSITIONS if plan.winograd else 1


def _in_blocks(plan: Plan, side: int, wanted: int) -> tuple[Plan, int]:
    """Blocks of about `wanted` squares of `side` pixels, and the most that one of them has."""
    down, across = ceil_div(plan.out_height, side), ceil_div(plan.out_width, side)
    bands = ceil_div(down, ceil_div(wanted, across))
    down = ceil_div(down, bands)
    bands = ceil_div(plan.out_height, down * side)
    per_block = min(ceil_div(wanted, down * across), plan.batch) if bands == 1 else 1
    plan = dataclasses.replace(
        plan,
        band_rows=down * side,
        bands_per_image=bands,
        bands_per_block=per_block,
        blocks=ceil_div(plan.batch * bands, per_block),
    )
    return plan, per_block * down * across


def _in_tasks(plan: Plan, count: int, least: int, multiple: int = 1) -> Plan:
    """Share `count` items among tasks of at least `least`, in a number that halves well."""
    tasks = min(2 ** math.floor(math.log2(max(count // max(least, 1), 1))), MAX_TASKS)
    per_task = round_up(ceil_div(count, tasks), multiple)
    return dataclasses.replace(plan, per_task=per_task, tasks=ceil_div(count, per_task))
