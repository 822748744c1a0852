"""Networks that differ in one thing, for a fair comparison."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

from fcm_jax.analysis.subject import Subject
from fcm_jax.errors import InputError
from fcm_jax.models import Network, ResNet
from fcm_jax.models.types import Images, Variables


def matched_networks(model: Network) -> dict[str, ResNet]:
    """Make the plain, residual and FCM networks of a model's depth, widths and strides.

    Initialised from one key, they start with the same conv kernels. The plain one has He's units,
    because the FCM paper's have only one ReLU in two layers and were never meant to stand alone.

    Args:
        model: One of our ResNets.

    Returns:
        The three networks, under "plain", "residual" and "fcm".

    Raises:
        InputError: If `model` is another kind of network.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> [model.head for model in matched_networks(create_model("fcm_resnet56")).values()]
        ['last', 'last', 'fcm']
    """
    if not isinstance(model, ResNet):
        raise InputError(f"{type(model).__name__} is not built on the ResNet backbone")
    residual = model.clone(
        head="last", shortcut="pad" if model.shortcut == "none" else model.shortcut
    )
    return {
        "plain": residual.clone(unit="he", shortcut="none"),
        "residual": residual,
        "fcm": residual.clone(head="fcm" if model.head == "last" else model.head),
    }


def calibrate(model: nn.Module, variables: Variables, images: Images) -> Variables:
    """Give an untrained network the BatchNorm statistics of a batch.

    Args:
        model: A linen module, with our BatchNorms or Flax's, of any momentum.
        variables: Its variables. They are not changed.
        images: The model's float input.

    Returns:
        Variables with which inference mode computes, on `images`, what training mode does.

    Examples:
        >>> from fcm_jax.models import create_model
        >>> model = create_model("resnet20", units=(1,), widths=(4,))
        >>> images = jax.random.normal(jax.random.key(0), (4, 8, 8, 3))
        >>> variables = model.init(jax.random.key(1), images, train=False)
        >>> variables = calibrate(model, variables, images)
        >>> trained, _ = model.apply(variables, images, train=True, mutable="batch_stats")
        >>> bool(jnp.allclose(model.apply(variables, images, train=False), trained, atol=1e-3))
        True
    """
    if "batch_stats" not in variables:
        return variables
    return {**variables, "batch_stats": _statistics(Subject(model, True), variables, images)}


@functools.partial(jax.jit, static_argnums=0)
def _statistics(subject: Subject, variables: Variables, images: Images) -> Any:
    """An update is `momentum * old + (1 - momentum) * batch`, so its slope is the momentum."""

    def update(old: Any) -> Any:
        return subject.apply({**variables, "batch_stats": old}, images)[1]["batch_stats"]

    zeros, ones = (
        jax.tree.map(fill, variables["batch_stats"]) for fill in (jnp.zeros_like, jnp.ones_like)
    )
    shares, momenta = jax.jvp(update, (zeros,), (ones,))
    return jax.tree.map(
        lambda old, share, momentum: jnp.where(momentum < 1, share / (1 - momentum), old),
        variables["batch_stats"],
        shares,
        momenta,
    )


def without_remat(model: nn.Module) -> nn.Module:
    """A recomputed unit is traced apart, so its activations could not be collected."""
    return model.clone(remat=False) if isinstance(model, ResNet) else model
