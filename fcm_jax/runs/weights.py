"""Trained weights with their card, stored as plain safetensors."""

import dataclasses
import hashlib
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict

from fcm_jax._io.files import check_format, replacing
from fcm_jax.data.fingerprints import Learned
from fcm_jax.errors import InputError
from fcm_jax.models.types import Variables
from fcm_jax.runs.card import Card

METADATA_KEY = "fcm_jax"
LEARNED_KEY = "learned_images"
ZEROS_THAT_MEAN_DAMAGE = 64


class Trained(NamedTuple):
    card: Card
    variables: Variables


def checksum(trained: Trained) -> str:
    """Of the numbers alone, wherever they are stored."""
    return _digest(_flat(trained.variables), {})


def write_weights(path: Path, trained: Trained, half: bool = False) -> None:
    card = trained.card
    arrays = _flat(trained.variables) | {LEARNED_KEY: np.array(card.learned.fingerprints, np.int64)}
    halved = _halved(arrays) if half else {}
    arrays |= halved
    notes = {"learned_complete": card.learned.complete, "halved": sorted(halved)}
    digest = _digest(arrays, json.loads(card.as_metadata(**notes)))
    metadata = {METADATA_KEY: card.as_metadata(**notes, checksum=digest)}
    with replacing(path) as temporary:
        temporary.write_bytes(safetensors.numpy.save(arrays, metadata))


def _halved(arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Vectors are left out: they take little room, and a variance can be past float16's range."""
    return {
        name: array.astype(np.float16)
        for name, array in arrays.items()
        if array.ndim > 1
        and array.dtype == np.float32
        and np.abs(array).max(initial=0) <= np.finfo(np.float16).max
    }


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
            arrays |= {name: arrays[name].astype(np.float32) for name in record.get("halved", ())}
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
    """`np.ascontiguousarray` would turn a scalar into a vector."""
    return flatten_dict(jax.tree.map(lambda leaf: np.asarray(leaf, order="C"), variables), sep="/")


@contextmanager
def open_safetensors(path: Path) -> Iterator[Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}") from error
