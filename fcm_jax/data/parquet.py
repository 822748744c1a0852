"""An image set in Hugging Face's Parquet layout."""

import contextlib
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any

from fcm_jax._io.console import warn
from fcm_jax.config import DataConfig
from fcm_jax.data import columns
from fcm_jax.data.dataset import Dataset
from fcm_jax.data.decoded import SIZE_SAMPLE, Collection, load_collection, stamp_of
from fcm_jax.data.images import Decoding
from fcm_jax.data.split_names import SPLIT_NAMES, split_name
from fcm_jax.errors import FcmError, InputError

ROWS_PER_READ = 64


def find_parquet(root: Path) -> list[Path]:
    patterns = ("*.parquet", "*/*.parquet", "*/*/*.parquet")
    found = (path for pattern in patterns for path in root.glob(pattern))
    return sorted(p for p in found if not any(x[0] == "." for x in p.relative_to(root).parts))


def load_parquet(root: Path, files: list[Path], config: DataConfig, decoding: Decoding) -> Dataset:
    by_split = shards_by_split([path.relative_to(root).as_posix() for path in files], root)
    paths = {split: [root / name for name in names] for split, names in by_split.items()}
    if "train" not in paths:
        raise InputError(f"{root} has a {' and a '.join(paths)} split, but no train split")
    image, label, names = _layout(paths["train"], config.label_column)
    values = {split: _column(shards, label) for split, shards in paths.items()}
    # Competitions publish their test images with labels of -1, or with none.
    for split in [split for split in paths if not set(values[split]) - {None, -1}]:
        if split == "train":
            raise InputError(f"the training images in {root} have no labels in {label!r}")
        warn(f"the {split} images in {root} have no labels and are left out")
        del paths[split], values[split]
    if names is None:
        numbers = {x: n for n, x in enumerate(sorted(set(values["train"]) - {None, -1}))}
    else:
        numbers = {number: number for number in range(len(names))}
    for split, labels in values.items():
        if unknown := set(labels) - numbers.keys():
            raise InputError(
                f"the {split} split in {root} has the label {unknown.pop()!r}, which is no class "
                "of the training split"
            )

    def examples() -> Iterator[tuple[bytes, int]]:
        for split, shards in paths.items():
            yield from zip(
                _images(shards, image), map(numbers.__getitem__, values[split]), strict=True
            )

    collection = Collection(
        name=f"{root} {label}",
        stamp=stamp_of((str(path), 0) for path in files),
        class_names=tuple(map(str, names or numbers)),
        counts={split: len(labels) for split, labels in values.items()},
        examples=examples,
        sample=lambda: itertools.islice(_images(paths["train"], image), SIZE_SAMPLE),
        paths=lambda: [name for shards in paths.values() for name in _row_names(shards)],
    )
    return load_collection(collection, config, decoding)


def shards_by_split(names: list[str], source: object) -> dict[str, list[str]]:
    """Shards are named like SUBSET/train-00000-of-00002.parquet or SUBSET/train/0000.parquet."""
    groups: dict[tuple[str, str], list[str]] = {}
    for name in names:
        path = PurePosixPath(name)
        stem = re.sub(r"[-_]?\d+(-of-\d+.*)?$", "", path.stem)
        in_folder = split_name(path.parent.name) and not split_name(stem)
        place = path.parent if in_folder or not stem else path.with_name(stem)
        groups.setdefault((str(place.parent), place.name), []).append(name)
    if len(subsets := sorted({subset for subset, _ in groups})) > 1:
        raise InputError(
            f"{source} has the subsets {', '.join(subsets)}. Choose one: as hf:OWNER/NAME:SUBSET, "
            "or by giving its folder as --data.dir."
        )
    splits: dict[str, list[str]] = {}
    for (_, name), shards in groups.items():
        _require_every_shard(shards, source)
        split = found.split if (found := split_name(name)) else "train" * (len(groups) == 1)
        if split in splits:
            raise InputError(
                f"{splits[split][0]} and {shards[0]} in {source} are both the {split} split"
            )
        if split:
            splits[split] = shards
        else:
            warn(f"{shards[0]} is neither a training, validation nor test split, and is left out")
    return {split: splits[split] for split in SPLIT_NAMES if split in splits}


def _require_every_shard(shards: list[str], source: object) -> None:
    if (count := re.search(r"-of-(\d+)", shards[0])) and int(count[1]) != len(shards):
        raise InputError(
            f"{source} has {len(shards)} of the {int(count[1])} shards like {shards[0]}"
        )


def _layout(shards: list[Path], wanted: str | None) -> tuple[str, str, list[str] | None]:
    """The columns of the images and of the labels, and the class names if the file has them."""
    types = import_pyarrow().types
    with _opened(shards[0]) as file:
        schema = file.schema_arrow
    images = [f.name for f in schema if types.is_struct(f.type) and "bytes" in f.type.names]
    if len(images) != 1:
        raise InputError(
            f"{shards[0]} must have one column of images, but has {len(images)} among "
            f"{', '.join(schema.names)}"
        )
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = described.get("info", {}).get("features", {})
    named = {k: v["names"] for k, v in features.items() if isinstance(v, dict) and "names" in v}
    flat = [field.name for field in schema if not types.is_nested(field.type)]
    candidates = flat if wanted or not named else list(named)
    label = columns.label_column(
        {name: _column(shards, name) for name in candidates}, wanted, shards[0]
    )
    return images[0], label, named.get(label)


def _column(shards: list[Path], name: str) -> list[Any]:
    values: list[Any] = []
    for path in shards:
        with _opened(path) as file:
            has_it = name in file.schema_arrow.names
            values += (
                file.read([name])[name].to_pylist() if has_it else [None] * file.metadata.num_rows
            )
    return values


def _images(shards: list[Path], column: str) -> Iterator[bytes]:
    for path in shards:
        with _opened(path) as file:
            for batch in file.iter_batches(ROWS_PER_READ, columns=[column]):
                for cell in (cell or {} for cell in batch[column].to_pylist()):
                    # A file from elsewhere must not make us open whatever it names on this machine.
                    if cell.get("path") and not cell.get("bytes"):
                        raise InputError(
                            f"{path} has no images in it, only paths such as {cell['path']!r}. "
                            "Give the folder of those images instead."
                        )
                    yield cell.get("bytes") or b""


def _row_names(shards: list[Path]) -> Iterator[str]:
    for path in shards:
        with _opened(path) as file:
            yield from (f"{path}#{row}" for row in range(file.metadata.num_rows))


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    pyarrow = import_pyarrow()
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, KeyError) as error:
        raise InputError(
            f"{path} cannot be read as Parquet: {error}\nIf it came from git, run `git lfs pull`."
        ) from error


def import_pyarrow() -> Any:
    try:
        import pyarrow.parquet
    except ImportError as error:
        raise FcmError(
            'Parquet files need the hf extra: pip install ".[hf]" in the fcm-jax checkout'
        ) from error
    return pyarrow
