"""How much gradient reaches each layer, and by which paths."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.extend.core import get_opaque_trace_state

from fcm_jax._io.tables import Table, by_depth
from fcm_jax.analysis.labels import checked_labels, poisoned
from fcm_jax.analysis.subject import Subject
from fcm_jax.models import FCMHead
from fcm_jax.models.probing import intercept, rms
from fcm_jax.models.types import Images, Labels, Logits, Pooled, Variables
from fcm_jax.models.watching import Layers, Watch


class Layer(NamedTuple):
    """A layer's output and kernel, and the gradients of the loss by them.

    `direct` is the part of `gradient` that arrives through no further layer: by the layer's tap
    and along the shortcuts. `direct_kernel_gradient` is what that part gives the kernel. A layer
    with several kernels has them flattened and joined, and one with none has an empty array.
    """

    activation: Array
    gradient: Array
    direct: Array
    kernel: Array
    kernel_gradient: Array
    direct_kernel_gradient: Array


class Probe(NamedTuple):
    """The logits, each `Layer` by name in depth order, and the gradient at the pooled features."""

    logits: Logits
    layers: OrderedDict[str, Layer]
    pooled_gradient: Pooled


def probe(
    model: nn.Module,
    variables: Variables,
    images: Images,
    labels: Labels,
    *,
    train: bool = True,
    layers: Layers = None,
) -> Probe:
    """Give the arrays behind `layer_gradients`, which describes the arguments and the errors.

    Returns:
        The logits, and for each layer its activation, its kernel and their gradients.

    Examples:
        >>> model = nn.Sequential([nn.Conv(4, (3, 3)), lambda x: x.mean((1, 2)), nn.Dense(3)])
        >>> images, labels = jnp.ones((2, 8, 8, 1)), jnp.array([0, 2])
        >>> variables = model.init(jax.random.key(0), images)
        >>> probe(model, variables, images, labels).layers["layers_0"].gradient.shape
        (2, 8, 8, 4)
    """
    subject = Subject(model, train, layers)
    labels = checked_labels(labels, len(images), subject.classes(variables, images))
    return _probe(subject, variables, images, labels)


def layer_gradients(
    model: nn.Module,
    variables: Variables,
    images: Images,
    labels: Labels,
    *,
    train: bool = True,
    layers: Layers = None,
) -> Table:
    """Measure the gradient of the mean cross-entropy at each layer, and how much of it is direct.

    Args:
        model: Any linen module that maps `images` to logits.
        variables: Its variables. They are not changed.
        images: The model's float input.
        labels: A class number for each image.
        train: Run the model as in training: BatchNorm uses the batch's statistics, and dropout
            has a fixed key.
        layers: The layers to measure in place of the convs: a module class, a name pattern such
            as `"block*"`, a list of those, or a function from a module to a bool.

    Returns:
        A dict for each layer, in depth order. The manual's page on gradient flow has the columns.

    Raises:
        ValueError: If the labels do not fit, no layer is picked, or one is inside `nn.scan`.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> model = create_model("fcm_resnet20", units=(1,), widths=(4,))
        >>> images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
        >>> variables = model.init(jax.random.key(1), images, train=False)
        >>> rows = layer_gradients(model, variables, images, jnp.arange(4))
        >>> [row["layer"] for row in rows if row["direct_grad_rms"] > 0]
        ['stem', 'stage1_unit1.layer1', 'stage1_unit1.layer2']
    """
    subject = Subject(model, train, layers)
    labels = checked_labels(labels, len(images), subject.classes(variables, images))
    return by_depth("layer", jax.device_get(_measure(subject, variables, images, labels)))


def probe_loss(
    subject: Subject,
    variables: Variables,
    images: Images,
    loss: Callable[[Logits], Array],
    rngs: Mapping[str, Array] | None = None,
) -> Probe:
    """`probe` for any loss. Zeros are added to the activations: the gradient by those is theirs."""
    paths: dict[str, tuple[str, ...]] = {}
    pools: list[Array] = []

    def run(params: Any, nudges: dict[str, Array], at_pool: dict[int, Array], isolate: bool) -> Any:
        # The pooled features are the input of an FCM head, or else of the last dense layer.
        def before_classifier(_: nn.Module, call: Callable[[Array], Array], x: Array) -> Array:
            if get_opaque_trace_state() != trace:
                return call(x)
            pools.append(x)
            return call(x + at_pool.get(len(pools), 0))

        def before_head(head: FCMHead, call: Callable[[Array], Array], x: Array) -> Array:
            count, logits = len(pools) + 1, before_classifier(head, call, x)
            del pools[count:]  # Its own dense layer comes after its BatchNorm.
            return logits

        pools.clear()
        trace = get_opaque_trace_state()
        watch = Watch(
            subject.picked, change=lambda name, x: x + nudges.get(name, 0), isolate=isolate
        )
        with (
            watch.running(),
            intercept(nn.Dense, before_classifier),
            intercept(FCMHead, before_head, "classify"),
        ):
            logits, sown = subject.apply({**variables, "params": params}, images, rngs)
            logits = before_classifier(subject.model, jnp.asarray, logits) if not pools else logits
        paths.update(watch.paths)
        return loss(logits), (logits, watch.outputs(sown), {len(pools): pools[-1]})

    params = variables["params"]
    _, (_, *shapes) = jax.eval_shape(lambda: run(params, {}, {}, False))
    zeros = jax.tree.map(jnp.zeros_like, shapes)
    gradient = jax.grad(run, (0, 1, 2), has_aux=True)
    (of_params, total, at_pool), (logits, activations, _) = gradient(params, *zeros, False)
    (directly_of_params, direct, _), _ = gradient(params, *zeros, True)
    trees = params, of_params, directly_of_params
    layers = OrderedDict(
        (name, Layer(x, total[name], direct[name], *(_kernel(tree, paths[name]) for tree in trees)))
        for name, x in activations.items()
    )
    return Probe(logits, layers, *at_pool.values())


def _kernel(params: Any, path: tuple[str, ...]) -> Array:
    for part in path:
        params = params.get(part, {})
    kernels = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim > 1]
    if len(kernels) == 1:
        return kernels[0]
    return jnp.concatenate([jnp.zeros(0), *map(jnp.ravel, kernels)])


@functools.partial(jax.jit, static_argnums=0)
def _probe(subject: Subject, variables: Variables, images: Images, labels: Array) -> Probe:
    def loss(logits: Logits) -> Array:
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        return poisoned(losses.mean(), labels, logits.shape[-1])

    return probe_loss(subject, variables, images, loss)


@functools.partial(jax.jit, static_argnums=0)
def _measure(
    subject: Subject, variables: Variables, images: Images, labels: Array
) -> OrderedDict[str, OrderedDict[str, Array]]:
    probed = _probe(subject, variables, images, labels)
    pooled = rms(probed.pooled_gradient)
    return OrderedDict((name, columns(layer, pooled)) for name, layer in probed.layers.items())


def columns(layer: Layer, pooled: Array) -> OrderedDict[str, Array]:
    indirect = layer.gradient - layer.direct
    gradient_rms, direct_rms, indirect_rms = map(rms, (layer.gradient, layer.direct, indirect))
    weight_rms, weight_grad_rms = rms(layer.kernel), rms(layer.kernel_gradient)
    by_channel = layer.activation.reshape(-1, layer.activation.shape[-1])
    return OrderedDict(
        activation_rms=rms(layer.activation),
        dead_channels=(jnp.abs(by_channel).max(0) == 0).mean(),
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
        direct_weight_grad_rms=rms(layer.direct_kernel_gradient),
        indirect_weight_grad_rms=rms(layer.kernel_gradient - layer.direct_kernel_gradient),
    )
