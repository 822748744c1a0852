"""Stored runs as the subjects of an analysis."""

import itertools
from collections.abc import Sequence
from pathlib import Path

from fcm_jax.config import DataConfig
from fcm_jax.data import Dataset, load_dataset
from fcm_jax.errors import InputError
from fcm_jax.training import RunFolder
from fcm_jax.training.pretrained import SHIPPED
from fcm_jax.weights import Card


def short_names(paths: Sequence[str | Path]) -> dict[str, Path]:
    """Each path by as little of it as tells it from the others."""
    parts = {Path(path).expanduser().resolve().parts: Path(path).expanduser() for path in paths}
    length = next(n for n in itertools.count(1) if len({p[-n:] for p in parts}) == len(parts))
    return {str(Path(*part[-length:])): path for part, path in parts.items()}


def data_of(source: Path, card: Card, data_dir: str | None = None) -> Dataset:
    """The data that a run or a shipped model was trained on, checked to be the same still."""
    if not source.exists() and (SHIPPED / f"{source}.safetensors").is_file():
        return load_dataset(DataConfig(source.name.partition("_")[0], data_dir))
    if not source.is_dir():
        raise InputError(
            f"{source} does not record its data. Give its run folder, or evaluate with --images."
        )
    run = RunFolder(source)
    config = run.config()
    changes: dict[str, object] = {"dir": data_dir or config.data.dir}
    if config.model.weights:  # Then the size may have come from those weights.
        changes["image_size"] = min(card.preprocessing.input_size)
    dataset = load_dataset(config.data.override(changes))
    # A hold-out from changed files would mix in images that the run was trained on.
    if dataset.test.checksum() != run.record()["checksums"]["test"]:
        raise InputError(
            f"the test images of {config.data.name} are not those that {source} was run with. "
            "Point --data.dir at the originals, or evaluate on any folder of classes with --images."
        )
    return dataset
