"""Readers for the binary formats of MNIST and CIFAR."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from fcm_jax.data.dataset import Split
from fcm_jax.errors import InputError

MAX_FILE_BYTES = 2**30
CIFAR_PIXELS = 3 * 32 * 32
SECTOR_BYTES = 512
MAX_ZERO_LABELS = 128


def read_idx(path: Path, dimensions: int) -> np.ndarray:
    """A uint8 IDX array, gzipped if its name ends in .gz."""
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, *shape = struct.unpack(f">{1 + dimensions}I", file.read(4 + 4 * dimensions))
            if magic != 0x800 + dimensions:
                raise ValueError(f"it starts with {magic:#010x}, which is not the IDX magic number")
            size = math.prod(shape)
            if not 0 < size <= MAX_FILE_BYTES:
                raise ValueError(f"its header claims an absurd shape, {tuple(shape)}")
            content = file.read(size + 1)
            if len(content) != size:
                raise ValueError(f"it does not hold the {size:,} bytes that its header promises")
    except (ValueError, EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
        raise damaged(path, error) from error
    array = np.frombuffer(content, np.uint8).reshape(shape)
    if dimensions > 1:
        refuse_zeros(path, content, max(2 * array[0].size, SECTOR_BYTES))
    elif not (array.any() and (array[:-1] <= array[1:]).all()):  # Sorted labels start with zeros.
        refuse_zeros(path, content, MAX_ZERO_LABELS)
    return array


def read_cifar(path: Path, label_bytes: int, classes: int) -> Split:
    """Records of `label_bytes` labels, of which the last counts, and a 3x32x32 image."""
    size, record = path.stat().st_size, label_bytes + CIFAR_PIXELS
    if size % record or not 0 < size <= MAX_FILE_BYTES:
        raise damaged(path, f"{size:,} bytes is not a plausible number of {record:,}-byte records")
    refuse_zeros(path, content := path.read_bytes(), record)
    records = np.frombuffer(content, np.uint8).reshape(-1, record)
    return cifar_split(path, records[:, label_bytes:], records[:, label_bytes - 1], classes)


def cifar_split(path: Path, pixels: np.ndarray, labels: np.ndarray, classes: int) -> Split:
    """`pixels` has each image's red, green and blue plane in turn."""
    if labels.max() >= classes:
        raise damaged(path, f"it has label {labels.max()}, but only {classes} classes")
    planes, labels = pixels.reshape(-1, 3, 32, 32), labels.astype(np.int64)
    return Split(np.stack([planes[:, channel] for channel in range(3)], axis=-1), labels)


def refuse_zeros(path: Path, content: bytes, length: int) -> None:
    """An interrupted copy leaves zeros, which these formats would take for black images of class 0.
    No real file has `length` of them in a row."""
    if bytes(length) in content:
        raise damaged(path, "part of it is all zeros, as after an interrupted download or copy")


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is damaged: {cause}. Delete it to get a new copy, or replace it.")
