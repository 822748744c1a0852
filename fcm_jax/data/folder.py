"""A data set from a folder of image files, or of Parquet files that hold images."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

from fcm_jax.config import DataConfig
from fcm_jax.data.dataset import Dataset, Split
from fcm_jax.data.decoded import SIZE_SAMPLE, Collection, decode_splits, load_collection, stamp_of
from fcm_jax.data.images import Decoding
from fcm_jax.data.labels import find_labelled
from fcm_jax.data.listing import Classes, find_images, find_splits
from fcm_jax.data.parquet import find_parquet, load_parquet
from fcm_jax.data.preprocessing import Preprocessing
from fcm_jax.errors import InputError

PICTURES_BESIDE_SHARDS = 3


def load_folder(
    config: DataConfig, decoding: Decoding, keep: Callable[[str], bool] | None = None
) -> Dataset:
    """`keep` chooses among the files, by path."""
    if config.dir is None:
        raise InputError("data.name folder needs --data.dir, the folder that holds the images")
    root = Path(config.dir).expanduser().absolute()
    if shards := _shards(root):
        return load_parquet(root, shards, config, decoding)
    # Runs of format 1 passed over a metadata.csv.
    splits = find_splits(root) if decoding.format1 else find_labelled(root, config)
    if keep:
        splits = {name: kept for name in splits if (kept := _only(splits[name], keep))}
    if "train" not in splits:
        raise InputError(f"{root} has a {' and a '.join(splits)} split, but no train split")
    class_names = tuple(splits["train"])
    labelled = {name: label_files(classes, class_names) for name, classes in splits.items()}
    examples = [example for split in labelled.values() for example in split]
    stride = -(-len(labelled["train"]) // SIZE_SAMPLE)
    collection = Collection(
        name=str(root),
        stamp=stamp_of(examples),
        class_names=class_names,
        counts={name: len(split) for name, split in labelled.items()},
        examples=lambda: examples,
        sample=lambda: [path for path, _ in labelled["train"][::stride]],
        paths=lambda: [path for path, _ in examples],
    )
    return load_collection(collection, config, decoding)


def _shards(root: Path) -> list[Path]:
    """None if it has image files, apart from the few that a set's description may show."""
    if not root.is_dir():
        return []
    images = itertools.islice(find_images(root), PICTURES_BESIDE_SHARDS, None)
    return [] if any(images) else find_parquet(root)


def _only(classes: Classes, keep: Callable[[str], bool]) -> Classes:
    return {name: kept for name in classes if (kept := list(filter(keep, classes[name])))}


def label_files(classes: Classes, class_names: Sequence[str]) -> list[tuple[str, int]]:
    """One class map serves every split, so that a class missing from one shifts no label."""
    numbers = {name: number for number, name in enumerate(class_names)}
    if unknown := [name for name in classes if name not in numbers]:
        raise InputError(
            f"these classes are not in the training split: {', '.join(unknown)} "
            f"(as in {classes[unknown[0]][0]}). Rename or remove them."
        )
    return [(path, numbers[name]) for name, paths in classes.items() for path in paths]


def load_labelled(
    config: DataConfig, class_names: Sequence[str], preprocessing: Preprocessing
) -> Split:
    """A folder to evaluate on: its test or validation split, or else all of it."""
    root = Path(config.dir or "").expanduser().absolute()
    splits = find_labelled(root, config)
    classes = next(splits[name] for name in ("test", "validation", "train") if name in splits)
    examples = label_files(classes, class_names)
    collection = Collection(
        name=str(root),
        stamp=stamp_of(examples),
        class_names=tuple(class_names),
        counts={"test": len(examples)},
        examples=lambda: examples,
        paths=lambda: [path for path, _ in examples],
    )
    shape, decoding = preprocessing.image_shape, preprocessing.decoding
    split = decode_splits(collection, shape, config.skip_unreadable, decoding).splits["test"]
    if not len(split):
        raise InputError(f"{root} has no readable images")
    return split
