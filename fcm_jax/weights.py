"""Trained weights, and the card that says how to use them. Stored as plain safetensors and JSON."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from fcm_jax.data.fingerprints import Learned
from fcm_jax.data.images import Decoding
from fcm_jax.data.preprocessing import Preprocessing
from fcm_jax.errors import InputError
from fcm_jax.files import FORMAT_VERSION, check_format, replacing
from fcm_jax.models import Network, create_model
from fcm_jax.models.network import variable_shapes

Variables = dict[str, Any]

METADATA_KEY = "fcm_jax"
LEARNED_KEY = "learned_images"
ZEROS_THAT_MEAN_DAMAGE = 64
_NOT_ARCHITECTURE = ("name", "parent", "num_classes", "dtype", "remat")


@dataclass(frozen=True)
class Card:
    """Everything about a trained network except its numbers."""

    name: str
    model: Network
    preprocessing: Preprocessing
    class_names: tuple[str, ...]
    # A card is a static argument of `jit`, and this has no bearing on what is compiled.
    learned: Learned = field(default_factory=Learned, compare=False, repr=False)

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
        named, ours = (getattr(m, "units", ()) for m in (create_model(self.name), self.model))
        added = (3 if getattr(self.model, "bottleneck", False) else 2) * (sum(ours) - sum(named))
        return re.sub(r"\d+", lambda depth: str(int(depth[0]) + added), self.name, count=1)

    def alterations(self) -> dict[str, Any]:
        """The fields in which the network is not the one that its name stands for."""
        named = create_model(self.name)
        return {k: v for k, v in self.architecture().items() if v != getattr(named, k)}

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
        model = create_model(record["model"], num_classes=len(names), **record["architecture"])
        steps = _with_tuples(record["preprocessing"])
        steps["decoding"] = Decoding(**_with_tuples(steps.get("decoding", {"format1": True})))
        return cls(record["model"], model, Preprocessing(**steps), names, Learned(complete=False))


class Trained(NamedTuple):
    card: Card
    variables: Variables


def count_parameters(variables: Variables) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))


def checksum(trained: Trained) -> str:
    """Of the numbers alone, wherever they are stored."""
    return _digest(_flat(trained.variables), {})


def write_weights(path: Path, trained: Trained) -> None:
    card = trained.card
    arrays = _flat(trained.variables) | {LEARNED_KEY: np.array(card.learned.fingerprints, np.int64)}
    notes = {"learned_complete": card.learned.complete}
    digest = _digest(arrays, json.loads(card.as_metadata(**notes)))
    metadata = {METADATA_KEY: card.as_metadata(**notes, checksum=digest)}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata))


def read_weights(path: Path) -> Trained:
    with open_safetensors(path) as file:
        text, arrays = (file.metadata() or {}).get(METADATA_KEY, "{}"), file.get_tensors()
    try:
        record = json.loads(text)
        check_format(record, path)
        if record["format_version"] == 1 and "checksum" not in record:
            card = Card.from_json(record)
            damage = _visible_damage(arrays, card)
        elif record.pop("checksum") != _digest(arrays, record):
            damage = "its content does not match its checksum"
        else:
            learned = Learned(arrays.pop(LEARNED_KEY), record["learned_complete"])
            card, damage = dataclasses.replace(Card.from_json(record), learned=learned), None
    except InputError:
        raise
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} has a damaged model card: {error!r}") from error
    if damage:
        raise InputError(f"{path} is damaged: {damage}. Copy or export it again.")
    return Trained(card, unflatten_dict(arrays, sep="/"))


def _visible_damage(arrays: dict[str, np.ndarray], card: Card) -> str | None:
    """Format 1 has no checksum, but training leaves none of these marks."""
    expected = flatten_dict(card.shapes(), sep="/")
    for name in sorted(expected.keys() | arrays.keys()):
        if name not in arrays or name not in expected or arrays[name].shape != expected[name].shape:
            return f"{name} does not fit its network"
        values, kind = arrays[name].ravel(), name.rpartition("/")[2]
        if not np.isfinite(values).all() or (kind == "var" and values.min() < 0):
            return f"{name} holds impossible numbers"
        if kind not in ("bias", "mean", "var", "gates"):  # These can be, or decay to, zero.
            zeros = np.diff(np.flatnonzero(np.r_[True, values != 0, True])).max() - 1
            if zeros >= min(ZEROS_THAT_MEAN_DAMAGE, values.size):
                return f"{name} has {zeros:,} zeros in a row"
    statistics = [name.removesuffix("var") for name in arrays if name.endswith("/var")]
    blank = [n for n in statistics if not (arrays[f"{n}mean"].any() or arrays[f"{n}var"].any())]
    return f"{blank[0]} is all zeros" if blank else None


def _digest(arrays: dict[str, np.ndarray], record: dict[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps(record, sort_keys=True).encode())
    for name, array in sorted(arrays.items()):
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _flat(variables: Variables) -> dict[str, np.ndarray]:
    return flatten_dict(jax.tree.map(np.ascontiguousarray, variables), sep="/")


def _with_tuples(record: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(x) if isinstance(x, list) else x for name, x in record.items()}


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from error
