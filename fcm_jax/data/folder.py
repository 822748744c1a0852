"""A data set from one folder of images for each class."""

import hashlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from fcm_jax.config import DataConfig
from fcm_jax.data.dataset import Dataset, Split
from fcm_jax.data.decoded import SIZE_SAMPLE, Collection, decode_splits, load_collection
from fcm_jax.data.images import Decoding
from fcm_jax.data.listing import Classes, find_splits
from fcm_jax.data.preprocessing import Preprocessing
from fcm_jax.errors import InputError


def load_folder(
    config: DataConfig, decoding: Decoding, keep: Callable[[str], bool] | None = None
) -> Dataset:
    """`keep` chooses among the files, by path."""
    if config.dir is None:
        raise InputError("data.name folder needs --data.dir, the folder that holds the images")
    root = Path(config.dir).expanduser().absolute()
    splits = find_splits(root)
    if keep:
        splits = {name: kept for name in splits if (kept := _only(splits[name], keep))}
    if "train" not in splits:
        raise InputError(f"{root} has a {' and a '.join(splits)} split, but no train folder")
    class_names = tuple(splits["train"])
    labelled = {name: label_files(classes, class_names) for name, classes in splits.items()}
    examples = [example for split in labelled.values() for example in split]
    stride = -(-len(labelled["train"]) // SIZE_SAMPLE)
    collection = Collection(
        name=str(root),
        stamp=_stamp(examples),
        class_names=class_names,
        counts={name: len(split) for name, split in labelled.items()},
        examples=lambda: examples,
        sample=lambda: [path for path, _ in labelled["train"][::stride]],
    )
    return load_collection(collection, config, decoding)


def _only(classes: Classes, keep: Callable[[str], bool]) -> Classes:
    return {name: kept for name in classes if (kept := list(filter(keep, classes[name])))}


def label_files(classes: Classes, class_names: Sequence[str]) -> list[tuple[str, int]]:
    """One class map serves every split, so that a class missing from one shifts no label."""
    numbers = {name: number for number, name in enumerate(class_names)}
    if unknown := [name for name in classes if name not in numbers]:
        raise InputError(
            f"these classes are not in the training split: {', '.join(unknown)} "
            f"(as in {classes[unknown[0]][0]}). Rename or remove their folders."
        )
    return [(path, numbers[name]) for name, paths in classes.items() for path in paths]


def _stamp(examples: list[tuple[str, int]]) -> str:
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


def load_labelled(
    root: Path,
    class_names: Sequence[str],
    preprocessing: Preprocessing,
    skip_unreadable: bool = False,
) -> Split:
    """A folder of classes to evaluate on: its test or validation split, or else all of it."""
    root = root.expanduser().absolute()
    splits = find_splits(root)
    classes = next(splits[name] for name in ("test", "validation", "train") if name in splits)
    examples = label_files(classes, class_names)
    counts = {"test": len(examples)}
    collection = Collection(
        str(root), _stamp(examples), tuple(class_names), counts, lambda: examples
    )
    shape, decoding = preprocessing.image_shape, preprocessing.decoding
    split = decode_splits(collection, shape, skip_unreadable, decoding).splits["test"]
    if not len(split):
        raise InputError(f"{root} has no readable images")
    return split
