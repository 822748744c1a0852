"""The card of a network: what it is, and how to feed it."""

import dataclasses
import functools
import hashlib
import json
import re
from dataclasses import dataclass, field
from typing import Any, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict

from fcm_jax._io.files import FORMAT_VERSION
from fcm_jax.data.fingerprints import Learned
from fcm_jax.data.framing import Framing
from fcm_jax.data.images import Decoding
from fcm_jax.data.preprocessing import Preprocessing
from fcm_jax.models import Network, create_model
from fcm_jax.models.network import variable_shapes
from fcm_jax.models.types import Variables
from fcm_jax.models.watching import mode_arguments


@dataclass(frozen=True)
class Card:
    """Everything about a trained network except its numbers.

    A network of the user's `own` is not stored. `from_json` gives an `Absent` in its place.
    """

    name: str
    model: nn.Module = field(hash=False)
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    # A card is a static argument of `jit`, and this has no bearing on what is compiled.
    learned: Learned = field(default_factory=Learned, compare=False, repr=False)
    own: bool = False

    @property
    def label(self) -> str:
        """The name to show, such as "fcm_resnet8 (altered: units 1 1 1)" for a cut fcm_resnet56."""
        changes = ", ".join(
            f"{name} {' '.join(map(str, value)) if isinstance(value, tuple) else value}"
            for name, value in self.alterations().items()
        )
        return f"{self.name_by_depth()} (altered: {changes})" if changes else self.name

    def name_by_depth(self) -> str:
        """`name`, with the depth that the network really has."""
        if self.own:
            return self.name
        named, ours = (getattr(m, "units", ()) for m in (create_model(self.name), self.model))
        added = (3 if getattr(self.model, "bottleneck", False) else 2) * (sum(ours) - sum(named))
        return re.sub(r"\d+", lambda depth: str(int(depth[0]) + added), self.name, count=1)

    def alterations(self) -> dict[str, Any]:
        """The fields in which the network is not the one that its name stands for."""
        if not (fields := self.architecture()):
            return {}
        named = create_model(self.name)
        return {name: value for name, value in fields.items() if value != getattr(named, name)}

    def architecture(self) -> dict[str, Any] | None:
        """Stored whole, so that new defaults cannot change a stored network."""
        return (
            self.model.architecture() if isinstance(self.model, Network) and not self.own else None
        )

    def initialize(self, seed: int) -> Variables:
        """Fresh weights. Networks that share layers and a seed share those layers' weights."""
        images = jax.ShapeDtypeStruct((1, *self.preprocessing.input_shape), jnp.float32)
        if self.own:  # Its initial values may depend on the forward pass.
            init = functools.partial(self.model.init, **mode_arguments(self.model, False))
            return dict(jax.jit(init)(jax.random.key(seed), jnp.zeros_like(images)))
        # Without the forward pass, only each distinct shape's initialiser gets compiled.
        return dict(self.model.lazy_init(jax.random.key(seed), images, train=False))

    def shapes(self) -> Variables:
        return jax.tree.map(lambda leaf: leaf, self._shapes)

    @functools.cached_property
    def _shapes(self) -> Variables:
        return variable_shapes(self.model, self.preprocessing.input_shape)

    def layout(self) -> str:
        """A digest of the variables' names and shapes."""
        return hashlib.sha256(
            repr(sorted(shapes_by_name(self.shapes()).items())).encode()
        ).hexdigest()[:12]

    def as_metadata(self, **more: Any) -> str:
        """What an exported file stores under `METADATA_KEY`."""
        return json.dumps({"format_version": FORMAT_VERSION, **self.to_json(), **more})

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.name,
            "architecture": self.architecture(),
            "preprocessing": dataclasses.asdict(self.preprocessing),
            "class_names": self.class_names,
        }

    @classmethod
    def from_json(cls, record: dict[str, Any]) -> Self:
        names = tuple(record["class_names"])
        name, fields = record["model"], record["architecture"]
        model = Absent() if fields is None else create_model(name, num_classes=len(names), **fields)
        steps = _with_tuples(record["preprocessing"])
        decoding = _with_tuples(steps.get("decoding", {"format1": True}))
        if framing := decoding.get("framing"):
            decoding["framing"] = Framing(**framing)
        steps["decoding"] = Decoding(**decoding)
        return cls(
            name, model, Preprocessing(**steps), names, Learned(complete=False), fields is None
        )


class Absent(nn.Module):
    """Stands for a module that only its user can supply."""


def shapes_by_name(variables: Variables) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in flatten_dict(variables, sep="/").items()}


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in record.items()}
