"""MNIST and CIFAR as torchvision and Keras leave them on disk."""

import os
import zipfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcm_jax.data.dataset import Split, as_images
from fcm_jax.data.formats import CIFAR_PIXELS, cifar_split, damaged, refuse_zeros
from fcm_jax.data.pickled import read_entries


class PythonCifar(NamedTuple):
    """The names in CIFAR's Python version, which both libraries download."""

    folder: str
    batches: tuple[str, ...]
    names_file: str
    labels_key: str
    names_key: str


CIFAR10 = PythonCifar(
    "cifar-10-batches-py",
    (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"),
    "batches.meta",
    "labels",
    "label_names",
)
CIFAR100 = PythonCifar(
    "cifar-100-python", ("train", "test"), "meta", "fine_labels", "fine_label_names"
)


def keras_folder() -> Path:
    return Path(os.environ.get("KERAS_HOME") or "~/.keras").expanduser() / "datasets"


def find_cifar(cifar: PythonCifar, homes: list[Path]) -> Path | None:
    """Keras 3 unpacks into a folder that ends in -target."""
    places = (cifar.folder, f"{cifar.folder}-target/{cifar.folder}", ".")
    names = (*cifar.batches, cifar.names_file)
    folders = (home / place for home in homes for place in places)
    return next((f for f in folders if all((f / name).is_file() for name in names)), None)


def read_cifar(cifar: PythonCifar, folder: Path) -> tuple[list[Split], tuple[str, ...]]:
    """The batches, of which the last is the test set, and the class names."""
    [names] = read_entries(folder / cifar.names_file, cifar.names_key)

    def read(path: Path) -> Split:
        pixels, labels = read_entries(path, "data", cifar.labels_key)
        if pixels.shape != (len(labels) * CIFAR_PIXELS,) or labels.dtype.kind != "i":
            raise damaged(path, "it does not hold a 32x32 image for each label")
        refuse_zeros(path, pixels.tobytes(), CIFAR_PIXELS)
        return cifar_split(path, pixels, labels, len(names))

    return [read(folder / name) for name in cifar.batches], tuple(map(str, names))


def read_keras_mnist(path: Path) -> list[Split]:
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
            return [
                Split(as_images(arrays[f"x_{split}"]), arrays[f"y_{split}"].astype(np.int64))
                for split in ("train", "test")
            ]
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise damaged(path, error) from error
