"""The FCM head: every conv layer's output joins the average pool."""

from collections.abc import Mapping, Sequence

import flax.linen as nn
import jax.numpy as jnp
from flax import struct
from jax import Array

from fcm_jax.models.initializers import lecun_normal
from fcm_jax.models.layers import BatchNorm
from fcm_jax.models.types import Logits, Pooled, Projection
from fcm_jax.ops.reference import pool


@struct.dataclass
class Tap:
    """An activation on its way to the head: (batch, height, width, channels), or (batch, tokens,
    channels), or with any other axes between the first and the last, all of which get averaged.

    `stride` is the product of the strides that come after it in the backbone: keeping every
    `stride`-th pixel gives the grid of the backbone's output, on odd image sizes too.
    """

    name: str = struct.field(pytree_node=False)
    value: Array
    stride: int = struct.field(pytree_node=False, default=1)


def contribution(tap: Tap, projections: Mapping[str, Projection]) -> Pooled:
    """One tap's term of `aggregate`, of shape (batch, width)."""
    pooled = pool(tap.value, tap.stride)
    return pooled @ projections[tap.name] if tap.name in projections else pooled


def aggregate(taps: Sequence[Tap], projections: Mapping[str, Projection]) -> Pooled:
    """Compute the FCM paper's average pool over all taps.

    The paper adds the taps, each unchanged or through a strided 1x1 conv, and pools the sum.
    Both steps are linear, so pooling first gives the same result for a fraction of the work:

        mean(Σ conv1x1(xᵢ, Wᵢ, stride sᵢ)) = Σ mean(xᵢ[:, ::sᵢ, ::sᵢ]) @ Wᵢ

    Args:
        taps: The activations to add.
        projections: A matrix for each tap that needs one, by name. Other taps pass unchanged.

    Returns:
        The pooled sum.

    Examples:
        >>> early, late = jnp.ones((1, 4, 4, 1)), jnp.ones((1, 2, 2, 2))
        >>> taps = [Tap("early", early, stride=2), Tap("late", late)]
        >>> aggregate(taps, {"early": jnp.array([[10.0, 20.0]])}).tolist()
        [[11.0, 21.0]]
    """
    terms = [pool(tap.value, tap.stride) for tap in taps if tap.name not in projections]
    if projected := [tap for tap in taps if tap.name in projections]:
        # Side by side, the taps take one product instead of one each.
        pooled = jnp.concatenate([pool(tap.value, tap.stride) for tap in projected], axis=1)
        terms.append(pooled @ jnp.concatenate([projections[tap.name] for tap in projected]))
    return sum(terms[1:], terms[0])


def check_taps(taps: Sequence[Tap], strided: bool) -> None:
    names = [tap.name for tap in taps]
    if not names or len(set(names)) < len(names):
        raise ValueError(f"FCMHead needs at least one tap, each with its own name: got {names}")
    last = taps[-1].value.shape
    for tap in taps:
        shape = tap.value.shape
        if len(shape) < 2 or shape[0] != last[0]:
            raise ValueError(
                f"tap {tap.name!r} has shape {shape}, but every tap needs the batch as its first "
                f"axis and channels as its last. The last tap has shape {last}."
            )
        comparable = zip(shape[1:-1], last[1:-1], strict=True) if len(shape) == len(last) else ()
        if tap.stride < 1 or (strided and not all(_fits(tap.stride, *pair) for pair in comparable)):
            raise ValueError(
                f"tap {tap.name!r} of shape {shape} cannot reach the last tap's {last} at stride "
                f"{tap.stride}. Give it the product of the strides that come after it."
            )


def _fits(stride: int, side: int, last_side: int) -> bool:
    """Unpadded convs and pools trim the edges, so the strided grid may be somewhat the larger."""
    return last_side <= -(-side // stride) < max(2 * last_side, 3)


class FCMHead(nn.Module):
    """Turn taps in depth order into logits. The last tap sets the pooled width.

    Attributes:
        norm: Apply BatchNorm to the pooled sum, without which the sum of many taps diverges at
            ordinary learning rates. At inference it is affine, so it folds into the classifier.
        lean: Average every pixel of each tap, and share one projection among the taps of a width.
        gated: Multiply each tap but the last by a learned scalar that starts at zero, so that
            training starts from the features of a pretrained backbone.

    Raises:
        ValueError: When called, if two taps share a name or a stride does not fit the shapes.

    Examples:
        >>> import jax
        >>> taps = [Tap("early", jnp.ones((2, 8, 8, 4)), 2), Tap("late", jnp.ones((2, 4, 4, 6)))]
        >>> FCMHead(10).init_with_output(jax.random.key(0), taps, train=False)[0].shape
        (2, 10)
    """

    num_classes: int
    norm: bool = True
    lean: bool = False
    gated: bool = False

    def __call__(self, taps: Sequence[Tap], *, train: bool) -> Logits:
        check_taps(taps, strided=not self.lean)
        return self.classify(aggregate(*self.connect(taps)), train=train)

    @nn.compact
    def connect(self, taps: Sequence[Tap]) -> tuple[list[Tap], dict[str, Array]]:
        """The arguments for `aggregate`."""
        width = taps[-1].value.shape[-1]
        if self.lean:
            taps = [Tap(tap.name, tap.value) for tap in taps]
        matrices: dict[str, Array] = {}
        projections = {}
        for tap in taps:
            channels = tap.value.shape[-1]
            if (channels, tap.stride) != (width, 1):
                name = f"project_{channels if self.lean else tap.name}"
                if name not in matrices:
                    matrices[name] = self.param(name, lecun_normal, (channels, width))
                projections[tap.name] = matrices[name]
        if self.gated and len(taps) > 1:
            gates = self.param("gates", nn.initializers.zeros, (len(taps) - 1,), jnp.float32)
            for tap, gate in zip(taps[:-1], gates, strict=True):
                projections[tap.name] = gate * projections.get(tap.name, jnp.eye(width))
        return list(taps), projections

    def setup(self) -> None:
        self.pool_norm = BatchNorm()
        self.classifier = nn.Dense(self.num_classes)

    def classify(self, pooled: Pooled, *, train: bool) -> Logits:
        """Logits from the result of `aggregate`."""
        return self.classifier(self.pool_norm(pooled, train=train) if self.norm else pooled)
