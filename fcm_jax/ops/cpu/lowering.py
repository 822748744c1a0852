"""The layer of `reference`, and its gradients, in terms of the CPU kernels."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh, AxisType, PartitionSpec, get_abstract_mesh

from fcm_jax.ops import reference
from fcm_jax.ops.cpu import calls, planning
from fcm_jax.ops.cpu.job import Plan
from fcm_jax.ops.reference import Inputs, Layer, Results, Saved

SPLIT, WHOLE = "split by image", "whole on each device"
INPUTS = Inputs._make([SPLIT, WHOLE, WHOLE, WHOLE, SPLIT])
RESULTS = Results._make([SPLIT, SPLIT, SPLIT, SPLIT, SPLIT, WHOLE, WHOLE])
SAVED = Saved._make([SPLIT, WHOLE, WHOLE, SPLIT, SPLIT, WHOLE, WHOLE])

type Total = Callable[[Any], Any]
"""Adds a value up over the devices that share the batch."""


def forward(layer: Layer, inputs: Inputs, *, devices: int) -> Results:
    return _by_device(functools.partial(_forward, layer), devices, (INPUTS,), RESULTS, inputs)


def gradients(layer: Layer, saved: Saved, d: Results, wanted: list[str], *, devices: int) -> Inputs:
    """`wanted` names the inputs whose gradients are."""
    function = functools.partial(_gradients, layer, wanted)
    return _by_device(function, devices, (SAVED, RESULTS), INPUTS, saved, d)


def max_pool(padding: int, images: Array, d_output: Array | None = None, *, devices: int) -> Array:
    """The output, or given its gradient, that of the images."""

    def on_each(_: Total, images: Array, d_output: Array | None) -> Array:
        return calls.max_pool(planning.pooling(images.shape, padding), images, d_output)

    return _by_device(on_each, devices, (SPLIT, SPLIT), SPLIT, images, d_output)


def _by_device(
    function: Callable[..., Any], devices: int, takes: Any, gives: Any, *arguments: Any
) -> Any:
    """XLA cannot split a kernel's call among devices, and would run all of it on each."""
    arguments = jax.tree.map(reference.widened, arguments)
    if devices == 1 or len(jax.tree.leaves(arguments)[0]) % devices:
        return function(lambda x: x, *arguments)
    mesh = get_abstract_mesh()  # One that the user has set must be used.
    if mesh.size != devices:
        mesh = AbstractMesh((devices,), ("batch",), (AxisType.Auto,))
    specs = {SPLIT: PartitionSpec(mesh.axis_names), WHOLE: PartitionSpec()}
    takes, gives = jax.tree.map(specs.get, (takes, gives))
    on_each = functools.partial(function, lambda x: lax.psum(x, mesh.axis_names))
    split = jax.shard_map(on_each, mesh=mesh, in_specs=takes, out_specs=gives, check_vma=False)
    return split(*arguments)


def _forward(layer: Layer, total: Total, inputs: Inputs) -> Results:
    images, kernel, gain, shift, shortcut = inputs
    kernel = _ungrouped(kernel, layer.window.groups)
    plan = planning.describe(layer, images.shape, kernel.shape)
    bare = dataclasses.replace(plan, relu_activation=0, relu_output=0, tap_stride=0)
    raw: Any = None
    mean = variance = None
    # XLA drops whichever of these calls has no use.
    if layer.epsilon is not None or gain is not None:
        raw, _, sums = calls.convolve(bare, images, kernel)
    if layer.epsilon is not None:
        mean, square = total(sums) / total(_pixels(plan))
        variance = jnp.maximum(square - jnp.square(mean), 0)
        gain, shift = reference.standardizing(mean, variance, layer.epsilon, gain, shift)
    if layer.epsilon is not None or (gain is not None and layer.differentiated):
        finish = functools.partial(calls.finish, raw=raw)
    else:
        finish = functools.partial(calls.convolve, images=images, weights=kernel)
    output, pooled, _ = finish(plan, gain=gain, shift=shift, shortcut=shortcut)
    activation = None
    if shortcut is not None or plan.relu_output:
        unjoined = dataclasses.replace(bare, relu_activation=plan.relu_activation)
        activation = finish(unjoined, gain=gain, shift=shift).output
    return Results(output, images, activation, raw, pooled, mean, variance)


def _gradients(layer: Layer, wanted: list[str], total: Total, saved: Saved, d: Results) -> Inputs:
    kernel, regroup = jax.vjp(lambda k: _ungrouped(k, layer.window.groups), saved.kernel)
    plan = planning.describe(layer, saved.images.shape, kernel.shape)
    shape = plan.batch, plan.out_height, plan.out_width, plan.features
    d_output = jnp.zeros(shape, jnp.float32) if d.output is None else d.output
    d_shortcut: Any = d_output
    gate: Any = saved.gate
    if d.activation is not None:  # Rare, so XLA may join the two gradients.
        if plan.relu_output:
            d_shortcut, gate = jnp.where(gate > 0, d_output, 0), None
        d_output = d_shortcut + d.activation
    d_pooled = None if d.pooled is None else d.pooled / calls.tapped_pixels(plan)
    incoming = {"d_output": d_output, "d_pooled": d_pooled, "gate": gate}

    gain, slope, shift = saved.scale, None, None
    d_bias: Any = None
    d_scale: Any = None
    keep = bool(plan.relu_output) and gate is not None
    if saved.raw is not None or keep:
        sums, kept = calls.gradient_sums(plan, keep, **incoming, raw=saved.raw, centre=saved.mean)
        d_bias, d_scale = total(sums)
        if keep:
            incoming |= {"d_output": (d_shortcut := kept), "gate": None}
    if layer.epsilon is not None and saved.variance is not None:
        # The batch's mean and variance pass on the parts of the gradient along 1 and along `raw`.
        inverse_deviation = lax.rsqrt(saved.variance + layer.epsilon)
        gain = inverse_deviation if gain is None else gain * inverse_deviation
        d_scale *= inverse_deviation
        shift = -gain * d_bias / total(_pixels(plan))
        slope = -gain * inverse_deviation * d_scale / total(_pixels(plan))
        incoming |= {"raw": saved.raw, "centre": saved.mean}

    d_images, d_kernel, own_sums = calls.backward(
        plan,
        kernel,
        "images" in wanted,
        "kernel" in wanted,
        **incoming,
        images=saved.images if "kernel" in wanted else None,
        d_entry=d.entry if "images" in wanted else None,
        gain=gain,
        slope=slope,
        shift=shift,
    )
    if "kernel" in wanted:
        [d_kernel] = regroup(total(d_kernel))
    if d_bias is None:
        d_bias = total(own_sums[0])
    found = zip(Inputs._fields, (d_images, d_kernel, d_scale, d_bias, d_shortcut), strict=True)
    return Inputs._make(x if name in wanted else None for name, x in found)


def _pixels(plan: Plan) -> float:
    return float(plan.batch * plan.out_height * plan.out_width)


def _ungrouped(kernel: Array, groups: int) -> Array:
    """The block-diagonal kernel of the same function. Its zeros cost less than short vectors do."""
    if groups == 1:
        return kernel
    rows, columns, channels, features = kernel.shape
    own_group = jnp.arange(groups)[:, None] == jnp.arange(features)[None] // (features // groups)
    blocks = jnp.where(own_group[None, None, :, None], kernel[:, :, None], 0)
    return blocks.reshape(rows, columns, groups * channels, features)
