"""The FCM head on a backbone that knows nothing of it."""

from collections.abc import Mapping
from typing import Any, get_args

import flax.linen as nn
from flax.core.scope import Scope, union_filters
from jax import Array

from fcm_jax.config.choices import Head
from fcm_jax.models.head import FCMHead, Tap
from fcm_jax.models.layers import batch_axis
from fcm_jax.models.network import Network
from fcm_jax.models.types import Images, Logits
from fcm_jax.models.watching import COLLECTION, Layers, Watch, mode_arguments
from fcm_jax.ops.reference import pool


def with_fcm_head(
    backbone: nn.Module,
    num_classes: int,
    *,
    layers: Layers = None,
    head: Head = "fcm",
    norm: bool = True,
    axis_name: str | None = None,
) -> WithFCMHead:
    """Make a classifier in which every conv layer of `backbone` also feeds the average pool.

    This is the idea of FCM-ResNet (Li and Zhang 2020) for any network. Each picked layer's output
    is averaged over all its pixels or tokens, projected if its width is not that of the features,
    and added to the averaged features.

    Args:
        backbone: A linen module that maps images to features of shape (batch, ..., channels). If it
            takes `train`, `training` or `deterministic`, that is passed on.
        num_classes: The number of logits.
        layers: The layers to tap in place of the convs: a module class, a name pattern such as
            `"block*"`, a list of those, or a function from a module to a bool.
        head: "lean" shares a projection among the taps of one width. "last" taps nothing, and so
            gives the baseline to compare with.
        norm: Apply BatchNorm to the pooled sum.
        axis_name: The batch's axis under `pmap` or `shard_map`, for that BatchNorm.

    Returns:
        A module that is called as `model(images, train=...)`. The backbone's variables are under
        `"backbone"` in each collection, and the head's under `"readout"`.

    Raises:
        ValueError: When the model is first called, if no layer is picked or one is in `nn.scan`.

    Examples:
        >>> import jax, jax.numpy as jnp
        >>> backbone = nn.Sequential([nn.Conv(8, (3, 3)), nn.relu, nn.Conv(16, (3, 3), 2)])
        >>> model = with_fcm_head(backbone, num_classes=10)
        >>> variables = model.init(jax.random.key(0), jnp.ones((2, 8, 8, 3)), train=False)
        >>> sorted(variables["params"]["readout"])
        ['classifier', 'pool_norm', 'project_layers_0']
    """
    if not isinstance(backbone, nn.Module):
        raise ValueError(f"backbone must be a linen module, not a {type(backbone).__name__}")
    if head not in get_args(Head):
        raise ValueError(
            f"head must be one of {', '.join(map(repr, get_args(Head)))}, not {head!r}"
        )
    if num_classes < 1:
        raise ValueError(f"num_classes must be at least 1, not {num_classes}")
    picked = tuple(layers) if isinstance(layers, list) else layers
    return WithFCMHead(backbone.clone(name=None), num_classes, picked, head, norm, axis_name)


class WithFCMHead(nn.Module):
    """What `with_fcm_head` returns."""

    backbone: nn.Module
    num_classes: int
    layers: Layers
    head: Head
    head_norm: bool
    axis_name: str | None

    @nn.compact
    def __call__(self, images: Images, *, train: bool) -> Logits:
        readout = FCMHead(self.num_classes, self.head_norm, self.head == "lean", name="readout")
        with batch_axis(self.axis_name):
            taps = self.taps(images, train=train)
            return readout([Tap(tap.name, pool(tap.value, 1)) for tap in taps], train=train)

    def taps(self, images: Images, *, train: bool) -> list[Tap]:
        """The picked layers' outputs in the order of their calls, and then the features."""
        if self.head == "last":
            return [Tap("output", _features(self.backbone, images, train))]
        # A scope of its own lets the outputs leave an `nn.remat`, whatever the caller made mutable.
        outer: Any = self.backbone.scope
        mutable = union_filters(outer.mutable, COLLECTION)
        scope = Scope(
            _copied(outer.variables()),
            outer.rngs,
            outer.name,
            mutable,
            None,
            outer.path,
            flags=outer.flags,
        )
        scope.rng_counters = outer.rng_counters
        watch = Watch(self.layers, root=outer.path)
        with watch.running():
            features = _features(self.backbone.clone(parent=scope, _deep_clone=True), images, train)
        for collection, tree in scope.mutable_variables().items():
            for name, value in tree.items() if outer.is_mutable_collection(collection) else ():
                if collection != COLLECTION or not self.is_initializing():
                    outer.put_variable(collection, name, value)
        outputs = watch.outputs(scope.variables())
        taps = [Tap(name, value) for name, value in outputs.items() if value is not features]
        return [*taps, Tap("features" if "output" in outputs else "output", features)]


def _features(backbone: nn.Module, images: Images, train: bool) -> Array:
    if isinstance(backbone, Network):
        return backbone.activations(images, train=train).output
    features = backbone(images, **mode_arguments(backbone, train))
    if not isinstance(features, Array) or features.ndim < 2:
        raise ValueError(
            "the backbone must return one array of features, of shape (batch, ..., channels), "
            f"not {getattr(features, 'shape', type(features).__name__)}"
        )
    return features


def _copied(tree: Any) -> Any:
    return {k: _copied(v) for k, v in tree.items()} if isinstance(tree, Mapping) else tree
