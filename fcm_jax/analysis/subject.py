"""Any linen module, in a form that the measurements can call and `jit` can tell apart."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import flax.linen as nn
import jax
from jax import Array

from fcm_jax.errors import InputError
from fcm_jax.models.any_backbone import WithFCMHead
from fcm_jax.models.types import Images, Logits, Variables
from fcm_jax.models.watching import COLLECTION, Layers, mode_arguments
from fcm_jax.runtime.devices import full_precision


@dataclass(frozen=True)
class Subject:
    """A module with a list among its fields has no hash, but can still be compared."""

    model: nn.Module = field(hash=False)
    train: bool
    layers: Layers = field(default=None, hash=False)

    @property
    def picked(self) -> Layers:
        """By default, the layers that the head taps."""
        has_own = self.layers is None and isinstance(self.model, WithFCMHead)
        return self.model.layers if has_own else self.layers

    def apply(
        self, variables: Variables, images: Images, rngs: Mapping[str, Array] | None = None
    ) -> tuple[Logits, Variables]:
        """The logits, and the collections that the forward pass may change."""
        mutable = [COLLECTION, *(name for name in variables if name != "params")]
        keys = dict(rngs or dict.fromkeys(("params", "dropout"), jax.random.key(0)))
        mode = mode_arguments(self.model, self.train)
        with full_precision():
            logits, changed = self.model.apply(
                variables, images, **mode, rngs=keys, mutable=mutable
            )
        if getattr(logits, "ndim", None) != 2:
            raise InputError(
                "the model must return logits of shape (batch, classes), not "
                f"{getattr(logits, 'shape', type(logits).__name__)}. with_fcm_head makes a "
                "classifier of a module that returns features."
            )
        return logits, changed

    def classes(self, variables: Variables, images: Images) -> int:
        return _logits.eval_shape(self, variables, images).shape[1]


# Jitted, so that its trace is remembered.
_logits = jax.jit(lambda subject, *arrays: subject.apply(*arrays)[0], static_argnums=0)
