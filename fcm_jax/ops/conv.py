"""The conv layer as a primitive, with its tangent and its gradients."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.interpreters import ad

from fcm_jax.ops import reference
from fcm_jax.ops.operation import Operation, cpu_lowering, has_kernels
from fcm_jax.ops.reference import Inputs, Layer, Results, Saved


def conv_layer(layer: Layer, inputs: Inputs) -> Results:
    """A convolution and all that follows it up to the next; `reference.forward` defines it."""
    if not has_kernels(inputs.images):
        return reference.forward(layer, inputs)
    if layer.axis_name:  # The devices exchange their sums between the convolution and the rest.
        raw = conv_layer(Layer(layer.window), Inputs(inputs.images, inputs.kernel)).output
        return reference.after_convolution(layer, raw, inputs)
    # Under `shard_map`, the operands must vary over the same mesh axes.
    varying = frozenset().union(*map(_varying, jax.tree.leaves(inputs)))
    inputs = jax.tree.map(
        lambda x: lax.pcast(x, tuple(axes), to="varying") if (axes := varying - _varying(x)) else x,
        inputs,
    )
    return _forward(layer, inputs)


def _varying(x: Array) -> frozenset[str]:
    return jax.typeof(x).manual_axis_type.varying


def _unless_zero(tangent: Any) -> Array | None:
    return None if isinstance(tangent, ad.Zero) else tangent


def _type_of(operand: Any) -> Any:
    return operand.aval if ad.is_undefined_primal(operand) else jax.typeof(operand)


def _forward_jvp(operands: Any, tangents: Any, *, static: Layer, tree: Any) -> tuple[Any, Any]:
    [inputs], [d] = tree.unflatten(operands), tree.unflatten(tangents)
    results = _forward(static._replace(differentiated=True), inputs)
    # Leaving these two out where they are zero spares a convolution.
    sparse = map(_unless_zero, d[:2])
    d = Inputs._make([*sparse, *(x if x is None else ad.instantiate_zeros(x) for x in d[2:])])
    d_results = _tangent(static, reference.saved(static, inputs, results), d)
    return jax.tree.leaves(results), jax.tree.leaves(d_results)


def _tangent_transpose(cotangents: Any, *operands: Any, static: Layer, tree: Any) -> Sequence[Any]:
    saved, d = tree.unflatten(operands)
    types = tuple(map(_type_of, operands))
    given = _tangent.unflatten([*map(_unless_zero, cotangents)], types, static=static, tree=tree)
    wanted = Inputs._make(x.aval if ad.is_undefined_primal(x) else None for x in d)
    present = Inputs._make(x if x is None else _type_of(x) for x in d)
    gradients = _gradients((static, present, wanted), saved, given)
    unused = [None] * len(jax.tree.leaves(saved))
    return [*unused, *(g for g, x in zip(gradients, d, strict=True) if x is not None)]


def _gradients_meaning(static: tuple[Layer, Inputs, Inputs], saved: Saved, d: Results) -> Inputs:
    layer, present, wanted = static

    def linear(tangents: Inputs) -> Results:
        results = reference.tangent(layer, saved, tangents)
        return Results._make(None if x is None else y for x, y in zip(d, results, strict=True))

    [gradients] = jax.linear_transpose(linear, present)(d)
    return Inputs._make(None if x is None else y for x, y in zip(wanted, gradients, strict=True))


def _gradients_on_cpu(
    static: tuple[Layer, Inputs, Inputs], saved: Saved, d: Results, *, devices: int
) -> Inputs:
    layer, _, wanted = static
    # Only second derivatives send gradient to these.
    if any(x is not None for x in (d.raw, d.mean, d.variance)):
        return _gradients_meaning(static, saved, d)
    names = [name for name, x in wanted._asdict().items() if x is not None]
    return cpu_lowering("gradients")(layer, saved, d, names, devices=devices)


_forward = Operation("conv_layer", reference.forward, cpu_lowering("forward"))
_tangent = Operation("conv_layer_tangent", reference.tangent)
_gradients = Operation("conv_layer_gradients", _gradients_meaning, _gradients_on_cpu)
ad.primitive_jvps[_forward.primitive] = _forward_jvp
ad.primitive_transposes[_tangent.primitive] = _tangent_transpose
