"""Decode a collection of image files once, into a cache of raw pixels that is read row by row."""

import dataclasses
import hashlib
import math
import os
import shutil
import statistics
import threading
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
import PIL

from fcm_jax._io.console import track, warn
from fcm_jax._io.files import cache_dir, read_json, replacing, write_json
from fcm_jax.config import DataConfig
from fcm_jax.data.dataset import Dataset, LazyImages, Split
from fcm_jax.data.deep import SIXTEEN_BITS, Span, choose_levels
from fcm_jax.data.framing import Shape, fit
from fcm_jax.data.images import (
    NAMELESS,
    Decoding,
    Source,
    naming_damage,
    open_as_format1,
    open_picture,
)
from fcm_jax.errors import FcmError, InputError
from fcm_jax.runtime.parallel import thread_map

SMALL_SIDE = 64
PHOTO_CROP_FRACTION = 0.875
SIZE_SAMPLE = 64

type Size = Shape | int | None
"""The exact shape to store, or `DataConfig.image_size`."""


@dataclass(frozen=True)
class Collection:
    """Encoded images.

    Attributes:
        name: Identifies the collection. A new `stamp` under the same name replaces its cache.
        stamp: Changes whenever the images do.
        counts: The size of "train", and of "validation" and "test" where they exist.
        examples: Yields each image and its label, in the order of `counts`.
        sample: Yields up to `SIZE_SAMPLE` training images, from which the size is chosen.
        paths: Gives the place of each of the `examples`, if a user could look it up.
    """

    name: str
    stamp: str
    class_names: tuple[str, ...]
    counts: dict[str, int]
    examples: Callable[[], Iterable[tuple[Source, int]]]
    sample: Callable[[], Iterable[Source]] = list
    channels: int = 3
    paths: Callable[[], list[str]] = list


class Decoded(NamedTuple):
    """The splits of a `Collection`, and what they are stored for."""

    splits: dict[str, Split]
    crop_fraction: float
    decoding: Decoding


class _Row(NamedTuple):
    pixels: np.ndarray
    fingerprint: int = 0
    span: Span | None = None
    problem: str | None = None


def stamp_of(examples: Iterable[tuple[str, int]]) -> str:
    """A `Collection.stamp` for files and their labels."""
    digest = hashlib.sha256()
    for path, label in examples:
        try:
            status = os.stat(path)  # noqa: PTH116 (Path objects would double a warm start)
            # The change time also catches a copy that preserves the modification time.
            state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:  # A broken link, which decoding will report.
            state = (0, 0, 0)
        digest.update(ascii((path, label, state)).encode())
    return digest.hexdigest()


def load_collection(collection: Collection, config: DataConfig, decoding: Decoding) -> Dataset:
    """The levels of `decoding` give way to the images' own if they do not suit them."""
    splits, crop_fraction, decoding = decode_splits(
        collection, config.image_size, config.skip_unreadable, decoding
    )
    train = splits["train"]
    if not len(train):
        raise InputError(f"{collection.name} has no readable training images")
    # A lone validation split is the test set: it is reported, so it must not pick the model.
    test = splits.pop("test") if "test" in splits else splits.pop("validation", None)
    if test is None and decoding.format1:
        count = max(1, round(config.test_fraction * len(train)))
        train, test = train.hold_out(count, config.split_seed)
    elif test is None:
        train, test = train.divide(config.test_fraction, config.split_seed, "test")
    validation = splits.get("validation")
    return Dataset(train, test, collection.class_names, validation, crop_fraction, decoding)


def decode_splits(
    collection: Collection, size: Size, skip_unreadable: bool, decoding: Decoding
) -> Decoded:
    """An exact shape is a trained model's, so `decoding` is then followed exactly too."""
    pixels, index = _cached(collection, size, decoding)
    paths = np.array(names, object) if (names := collection.paths()) else None
    problems = [
        problem.replace(NAMELESS, names[int(row)], 1)
        if names and problem.startswith(NAMELESS)
        else problem
        for row, problem in index["unreadable"].items()
    ]
    if problems:
        listing = f"{len(problems)} of the images cannot be read:\n  " + "\n  ".join(problems)
        if not skip_unreadable:
            raise InputError(f"{listing}\nFix or remove them, or add --data.skip-unreadable.")
        warn(f"{listing}\nThey are left out.")
    labels, originals = (np.array(index[key], np.int64) for key in ("labels", "fingerprints"))
    everything = Split(pixels, labels, originals, paths)
    unreadable = [int(row) for row in index["unreadable"]]
    splits, start = {}, 0
    for name, count in collection.counts.items():
        splits[name] = everything.take(np.setdiff1d(np.arange(start, start + count), unreadable))
        start += count
    levels = index["levels"] and tuple(index["levels"])
    return Decoded(splits, index["crop_fraction"], dataclasses.replace(decoding, levels=levels))


def _cached(
    collection: Collection, size: Size, decoding: Decoding
) -> tuple[LazyImages, dict[str, Any]]:
    folder = cache_dir("decoded") / _digest(collection.name, size, decoding)
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / _digest(collection.stamp, PIL.__version__)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not (path.exists() and path.with_suffix(".json").exists()):
            for outdated in folder.iterdir():
                outdated.unlink()
            write_json(path.with_suffix(".json"), _decode(collection, size, decoding, path))
        index = read_json(path.with_suffix(".json"))
        return _open_rows(path, (len(index["labels"]), *index["shape"])), index


def _decode(collection: Collection, size: Size, decoding: Decoding, path: Path) -> dict[str, Any]:
    shape, crop_fraction = (
        (size, 1.0) if isinstance(size, tuple) else _stored_shape(collection, size, decoding)
    )
    total = sum(collection.counts.values())
    if (needed := total * math.prod(shape)) > shutil.disk_usage(path.parent).free:
        raise FcmError(
            f"the decoded images need {needed / 1e9:.1f} GB in {path.parent}, which has less free. "
            "Lower --data.image-size, or set FCM_JAX_CACHE to a folder on a larger disk."
        )
    for_training = not isinstance(size, tuple)
    index, spans = _write_rows(collection, shape, decoding, for_training, path)
    levels = decoding.levels
    if for_training and not decoding.format1:
        levels = choose_levels(spans, decoding.levels)
        # Known only now that every image has been seen.
        if spans and levels != (decoding.levels or SIXTEEN_BITS):
            index, _ = _write_rows(collection, shape, Decoding(levels), for_training, path)
    return {"shape": shape, "crop_fraction": crop_fraction, "levels": levels, **index}


def _write_rows(
    collection: Collection, shape: Shape, decoding: Decoding, for_training: bool, path: Path
) -> tuple[dict[str, Any], list[Span]]:
    index: dict[str, Any] = {"labels": [], "fingerprints": [], "unreadable": {}}
    spans, total = [], sum(collection.counts.values())
    rows = thread_map(
        lambda pair: (_read_row(pair[0], shape, decoding, for_training), pair[1]),
        collection.examples(),
    )
    with replacing(path) as temporary, temporary.open("wb") as file:
        for number, (row, label) in enumerate(track(rows, "Decoding images", total)):
            index["labels"].append(label)
            index["fingerprints"].append(row.fingerprint)
            if row.problem:
                index["unreadable"][str(number)] = row.problem
            if row.span:
                spans.append(row.span)
            file.write(row.pixels.tobytes())
    return index, spans


def _read_row(source: Source, shape: Shape, decoding: Decoding, for_training: bool) -> _Row:
    try:
        with naming_damage(source):
            picture = open_picture(source)
            if decoding.format1:
                image = open_as_format1(source, refuse_bad_exif=for_training)
            else:  # Any scale will do until the data set's is known.
                image = picture.rgb(decoding.levels or (SIXTEEN_BITS if for_training else None))
            return _Row(fit(image, shape, decoding.framing), picture.fingerprint(), picture.span())
    except InputError as error:
        return _Row(np.zeros(shape, np.uint8), problem=str(error))


def _stored_shape(
    collection: Collection, size: int | None, decoding: Decoding
) -> tuple[Shape, float]:
    """Small images are never enlarged here, as the device does that. Photos keep a margin to crop
    from. Images that share their proportions keep them; a mixture becomes square."""
    sizes = thread_map(lambda source: _size_or_none(source, decoding), collection.sample())
    found = [found for found in sizes if found]
    native = int(statistics.median_low(map(min, found))) if found else SMALL_SIDE
    side, crop_fraction = min(size or SMALL_SIDE, native), 1.0
    if size and side > SMALL_SIDE:
        side, crop_fraction = round(size / PHOTO_CROP_FRACTION), PHOTO_CROP_FRACTION
    width, height = found[0] if len(set(found)) == 1 else (1, 1)
    scale = side / min(width, height)
    return (round(height * scale), round(width * scale), collection.channels), crop_fraction


def _size_or_none(source: Source, decoding: Decoding) -> tuple[int, int] | None:
    try:
        with naming_damage(source):
            if decoding.format1:
                return open_as_format1(source, refuse_bad_exif=True).size
            return open_picture(source).rgb(SIXTEEN_BITS).size
    except InputError:
        return None


def _open_rows(path: Path, shape: tuple[int, ...]) -> LazyImages:
    """Not a memory map, whose pages would count against the process as it reads them."""
    file, lock = path.open("rb", buffering=0), threading.Lock()

    def read(rows: np.ndarray) -> np.ndarray:
        images = np.empty((len(rows), *shape[1:]), np.uint8)
        with lock:
            for image, row in zip(images, rows.tolist(), strict=True):
                file.seek(row * image.nbytes)
                if file.readinto(image.data) != image.nbytes:
                    raise FcmError(f"the cache {path} is cut short. Delete it to decode again.")
        return images

    weakref.finalize(read, file.close)
    return LazyImages(read, shape)


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:20]
