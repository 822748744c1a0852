"""Trained weights, and the card that says how to use them. Stored as plain safetensors and JSON."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from fcm_jax.data.preprocessing import Preprocessing
from fcm_jax.errors import InputError
from fcm_jax.files import FORMAT_VERSION, check_format, replacing
from fcm_jax.models import Network, create_model
from fcm_jax.models.network import variable_shapes

Variables = dict[str, Any]

METADATA_KEY = "fcm_jax"
_NOT_ARCHITECTURE = ("name", "parent", "num_classes", "dtype", "remat")


@dataclass(frozen=True)
class Card:
    """Everything about a trained network except its numbers."""

    name: str
    model: Network
    preprocessing: Preprocessing
    class_names: tuple[str, ...]

    def architecture(self) -> dict[str, Any]:
        """Every field that shapes the function, so that new defaults cannot change a stored one."""
        names = (field.name for field in dataclasses.fields(self.model))
        return {name: getattr(self.model, name) for name in names if name not in _NOT_ARCHITECTURE}

    def initialize(self, seed: int) -> Variables:
        """Fresh weights. Networks that share layers and a seed share those layers' weights."""
        images = jax.ShapeDtypeStruct((1, *self.preprocessing.input_shape), jnp.float32)
        # Without the forward pass, only each distinct shape's initialiser gets compiled.
        return dict(self.model.lazy_init(jax.random.key(seed), images, train=False))

    def shapes(self) -> Variables:
        return variable_shapes(self.model, self.preprocessing.input_shape)

    def as_metadata(self) -> str:
        """What an exported file stores under `METADATA_KEY`."""
        return json.dumps({"format_version": FORMAT_VERSION, **self.to_json()})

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
        model = create_model(record["model"], num_classes=len(names), **record["architecture"])
        steps: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in record["preprocessing"].items()
        }
        return cls(record["model"], model, Preprocessing(**steps), names)


class Trained(NamedTuple):
    card: Card
    variables: Variables


def count_parameters(variables: Variables) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


def write_weights(path: Path, trained: Trained) -> None:
    arrays = flatten_dict(jax.tree.map(np.ascontiguousarray, trained.variables), sep="/")
    metadata = {METADATA_KEY: trained.card.as_metadata()}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_weights(path: Path) -> Trained:
    with open_safetensors(path) as file:
        try:
            record = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
            check_format(record, path)
            return Trained(Card.from_json(record), unflatten_dict(file.get_tensors(), sep="/"))
        except (KeyError, TypeError, json.JSONDecodeError) as error:
            raise InputError(f"{path} has a damaged model card: {error!r}") from error


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from error
