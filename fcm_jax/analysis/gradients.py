"""How much gradient reaches each conv layer, and by which paths."""

import functools
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from fcm_jax._io.tables import Table, by_depth
from fcm_jax.analysis.comparison import without_remat
from fcm_jax.analysis.labels import checked_labels
from fcm_jax.models import FCMHead, Network
from fcm_jax.models.layers import ConvLayer
from fcm_jax.models.probing import intercept, intercept_layers, kernel_of, layer_name, rms
from fcm_jax.models.types import Variables

POOLED = "pooled"


class Layer(NamedTuple):
    """A conv layer's activation, and the gradients of the mean cross-entropy.

    `direct` is the part of `gradient` that arrives through no further conv layer: by the layer's
    tap and along the shortcuts.
    """

    activation: Array
    gradient: Array
    direct: Array
    kernel: Array
    kernel_gradient: Array


class Probe(NamedTuple):
    logits: Array
    layers: OrderedDict[str, Layer]
    pooled_gradient: Array


def probe(
    model: Network, variables: Variables, images: Array, labels: Array, *, train: bool = True
) -> Probe:
    """The arrays behind `layer_gradients`, by layer in depth order."""
    labels = checked_labels(labels, len(images), model.num_classes)
    return _probe(model, variables, images, labels, train)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _probe(
    model: Network, variables: Variables, images: Array, labels: Array, train: bool
) -> Probe:
    run = functools.partial(_nudged_loss, without_remat(model), variables, images, labels, train)
    params = variables["params"]
    _, (_, shapes) = jax.eval_shape(run, params, {})
    zeros = jax.tree.map(jnp.zeros_like, dict(shapes))
    (of_params, total), (logits, activations) = jax.grad(run, (0, 1), has_aux=True)(params, zeros)
    direct, _ = jax.grad(run, 1, has_aux=True)(params, zeros, block_convs=True)
    layers = OrderedDict(
        (
            name,
            Layer(
                x, total[name], direct[name], kernel_of(params, name), kernel_of(of_params, name)
            ),
        )
        for name, x in activations.items()
        if name != POOLED
    )
    return Probe(logits, layers, total[POOLED])


def layer_gradients(
    model: Network, variables: Variables, images: Array, labels: Array, *, train: bool = True
) -> Table:
    """One row for each conv layer in depth order; docs/gradient-flow.md defines the columns.

    `images` are the network's float input. With `train`, BatchNorm uses the batch's statistics.
    """
    labels = checked_labels(labels, len(images), model.num_classes)
    measured = jax.device_get(_measure(model, variables, images, labels, train))
    return by_depth("layer", measured)


def _nudged_loss(
    model: Network,
    variables: Variables,
    images: Array,
    labels: Array,
    train: bool,
    params: Any,
    nudges: dict[str, Array],
    block_convs: bool = False,
) -> tuple[Array, tuple[Array, OrderedDict[str, Array]]]:
    """The loss with `nudges` added to the activations: its gradient by them is theirs."""
    activations: OrderedDict[str, Array] = OrderedDict()

    def nudge(name: str, x: Array) -> Array:
        activations[name] = x
        return x + nudges.get(name, 0)

    def at_layer(layer: ConvLayer, call: Callable[[Array], Array], x: Array) -> Array:
        return nudge(layer_name(layer), call(lax.stop_gradient(x) if block_convs else x))

    def at_pool(_: FCMHead, call: Callable[[Array], Array], pooled: Array) -> Array:
        return call(nudge(POOLED, pooled))

    with intercept_layers(at_layer), intercept(FCMHead, at_pool, "classify"):
        logits, _ = model.apply(
            {**variables, "params": params}, images, train=train, mutable="batch_stats"
        )
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    # Under a caller's `jit`, bad labels cannot be refused, so they make every gradient NaN.
    loss *= jnp.where(((labels >= 0) & (labels < model.num_classes)).all(), 1, jnp.nan)
    return loss, (logits, activations)


@functools.partial(jax.jit, static_argnums=(0, 4))
def _measure(
    model: Network, variables: Variables, images: Array, labels: Array, train: bool
) -> Any:
    probed = _probe(model, variables, images, labels, train)
    pooled = rms(probed.pooled_gradient)
    return OrderedDict((name, _columns(layer, pooled)) for name, layer in probed.layers.items())


def _columns(layer: Layer, pooled: Array) -> OrderedDict[str, Array]:
    indirect = layer.gradient - layer.direct
    gradient_rms, direct_rms, indirect_rms = map(rms, (layer.gradient, layer.direct, indirect))
    weight_rms, weight_grad_rms = rms(layer.kernel), rms(layer.kernel_gradient)
    return OrderedDict(
        activation_rms=rms(layer.activation),
        dead_channels=(jnp.abs(layer.activation).max((0, 1, 2)) == 0).mean(),
        activation_grad_rms=gradient_rms,
        direct_grad_rms=direct_rms,
        indirect_grad_rms=indirect_rms,
        direct_cosine=(layer.direct * indirect).mean(dtype=jnp.float32) / direct_rms / indirect_rms,
        weight_rms=weight_rms,
        weight_grad_rms=weight_grad_rms,
        grad_to_weight=weight_grad_rms / weight_rms,
        pooled_grad_rms=pooled,
        relative_activation_grad=gradient_rms / pooled,
        relative_weight_grad=weight_grad_rms / pooled,
    )
