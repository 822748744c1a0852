"""Each CPU kernel as a JAX function, on one device's float32 arrays."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from fcm_jax.ops.cpu import planning
from fcm_jax.ops.cpu.job import CACHE_LINE, JOB_FLOATS, Buffers, Kernel, Plan
from fcm_jax.ops.cpu.machine_code import ffi_target
from fcm_jax.runtime.process import usable_cores

type Shape = tuple[int, ...]


class Finished(NamedTuple):
    """`sums` holds the output's sum and sum of squares, by feature."""

    output: Array
    pooled: Array | None
    sums: Array


def convolve(plan: Plan, images: Array, weights: Array, **tail: Array | None) -> Finished:
    """`tail` may hold a `gain`, a `shift` and a `shortcut`."""
    plan = planning.convolution(plan, backward=False)
    return _finishing(plan, images=images, packed=_pack(plan, weights, images), **tail)


def finish(plan: Plan, raw: Array, **tail: Array | None) -> Finished:
    return _finishing(planning.pointwise(plan, Kernel.FINISH), raw=raw, **tail)


def gradient_sums(plan: Plan, keep: bool, **operands: Array | None) -> tuple[Array, Array | None]:
    """The sums of `gradient_band`, and if asked to `keep` it, the gradient behind the ReLU."""
    plan = planning.pointwise(plan, Kernel.GRADIENT_SUMS)
    shapes = {"sums": _sums_shape(plan), "d_shortcut": _output_shape(plan) if keep else None}
    sums, d_shortcut = _call(plan, operands, shapes)
    return _total(sums), d_shortcut


def backward(
    plan: Plan, weights: Array, of_images: bool, of_weights: bool, **operands: Array | None
) -> tuple[Array | None, Array | None, Array]:
    """The gradients of the images and of the weights, and the sums of `gradient_band`."""
    plan = planning.convolution(plan, backward=True)
    if of_images:
        operands["packed"] = _pack(plan, weights, operands["d_output"])
    shapes = {
        "d_images": (plan.batch, plan.height, plan.width, plan.channels) if of_images else None,
        "d_weights": (plan.tasks, *weights.shape) if of_weights else None,
        "sums": _sums_shape(plan),
    }
    d_images, d_weights, sums = _call(plan, operands, shapes, overwrite="d_entry")
    return d_images, _total(d_weights) if of_weights else None, _total(sums)


def max_pool(plan: Plan, images: Array, d_output: Array | None) -> Array:
    shape = {"output": _output_shape(plan)} if d_output is None else {"d_images": images.shape}
    return _call(plan, {"images": images, "d_output": d_output}, shape)[0]


def tapped_pixels(plan: Plan) -> int:
    sides = plan.out_height, plan.out_width
    return math.prod(planning.ceil_div(side, plan.tap_stride) for side in sides)


def _finishing(plan: Plan, **operands: Array | None) -> Finished:
    shapes = {
        "output": _output_shape(plan),
        "pooled": (plan.batch, plan.bands_per_image, plan.features) if plan.tap_stride else None,
        "sums": _sums_shape(plan),
    }
    # In training, which ends with FINISH, the backward pass still needs the shortcut.
    overwrite = "shortcut" if plan.kernel == Kernel.FORWARD else None
    output, pooled, sums = _call(plan, operands, shapes, overwrite)
    pooled = pooled.sum(1) / tapped_pixels(plan) if plan.tap_stride else None
    return Finished(output, pooled, _total(sums))


def _pack(plan: Plan, weights: Array, after: Array | None) -> Array:
    plan, size = planning.packing(plan)
    return _call(plan, {"weights": weights, "after": after}, {"packed": (size,)})[0]


def _total(terms: Array) -> Array:
    count, *shape = terms.shape
    if count == 1:
        return terms[0]
    plan = planning.totalling(count, math.prod(shape))
    return _call(plan, {"raw": terms}, {"output": tuple(shape)})[0]


def _output_shape(plan: Plan) -> Shape:
    return plan.batch, plan.out_height, plan.out_width, plan.features


def _sums_shape(plan: Plan) -> Shape:
    return plan.tasks, 2, plan.features


def _call(
    plan: Plan,
    operands: dict[str, Array | None],
    shapes: Mapping[str, Shape | None],
    overwrite: str | None = None,
) -> list[Any]:
    """Arrays go by their names in `Buffers`. The first result may `overwrite` an operand."""
    plan = dataclasses.replace(plan, workers=min(plan.tasks, usable_cores()))
    scratch = (CACHE_LINE + JOB_FLOATS + plan.workers * plan.scratch_size,)
    given = {name: array for name, array in operands.items() if array is not None}
    wanted = {name: shape for name, shape in shapes.items() if shape} | {"scratch": scratch}
    names = [*given, *wanted]
    places = [names.index(name) if name in names else -1 for name in Buffers.__annotations__]
    call = jax.ffi.ffi_call(
        ffi_target(),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in wanted.values()],
        input_output_aliases={names.index(overwrite): 0} if overwrite in given else None,
    )
    words = np.array([*dataclasses.astuple(plan), *places], np.int64)
    results = dict(zip(wanted, call(*given.values(), job=words), strict=True))
    return [results.get(name) for name in shapes]
