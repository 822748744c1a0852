"""Labelled uint8 images, in memory or on disk."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from fcm_jax.errors import InputError

BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class LazyImages:
    """Stands in for an array that may not fit in memory: indexing reads only the chosen rows."""

    read: Callable[[np.ndarray], np.ndarray]
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: int | slice | np.ndarray) -> np.ndarray:
        chosen = (
            np.arange(*rows.indices(len(self))) if isinstance(rows, slice) else np.asarray(rows)
        )
        return self.read(chosen.ravel()).reshape(*chosen.shape, *self.shape[1:])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


Images = np.ndarray | LazyImages


@dataclass(frozen=True)
class Split:
    """NHWC uint8 images and their class numbers."""

    images: Images
    labels: np.ndarray

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> "Split":
        images = self.images
        if type(images) is np.ndarray:
            return Split(images[rows], self.labels[rows])
        view = LazyImages(lambda inner: images[rows[inner]], (len(rows), *images.shape[1:]))
        return Split(view, self.labels[rows])

    def hold_out(self, count: int, seed: int) -> tuple["Split", "Split"]:
        """The rest, and a stratified sample of `count`. Each class leaves an image in the rest."""
        # NumPy promises that RandomState's numbers never change, so neither do stored runs' splits.
        random = np.random.RandomState(seed)
        order = np.lexsort((random.permutation(len(self)), self.labels))
        sizes = np.bincount(self.labels)
        labels = self.labels[order]
        rank = np.arange(len(self)) - (np.cumsum(sizes) - sizes)[labels]
        priority = np.where(rank == sizes[labels] - 1, 1, (rank + 0.5) / sizes[labels])
        chosen = order[np.argsort(priority, kind="stable")]
        return self.take(np.sort(chosen[count:])), self.take(np.sort(chosen[:count]))

    def blocks(self) -> Iterator[np.ndarray]:
        """All the images, a few megabytes at a time."""
        size = max(1, BLOCK_BYTES // int(np.prod(self.images.shape[1:])))
        return (self.images[start : start + size] for start in range(0, len(self), size))

    def checksum(self) -> str:
        crc = zlib.crc32(self.labels.astype("<i4").tobytes())
        for block in self.blocks():
            crc = zlib.crc32(block.tobytes(), crc)
        return f"{'x'.join(map(str, self.images.shape))}, CRC {crc:08x}"


@dataclass(frozen=True)
class Dataset:
    """The splits of one classification task.

    `crop_fraction` is below 1 when the images are stored with a margin for cropping.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    validation: Split | None = None
    crop_fraction: float = 1.0

    def __post_init__(self) -> None:
        classes = len(self.class_names)
        if classes < 2:
            raise InputError(f"classification needs two classes or more; found {self.class_names}")
        for name, split in self.splits().items():
            if not len(split):
                raise InputError(f"the {name} split is empty. Add images to it.")
            if len(split.images) != len(split):
                raise InputError(
                    f"the {name} split has {len(split.images)} images but {len(split)} labels"
                )
            if split.images.shape[1:] != self.train.images.shape[1:]:
                raise InputError(
                    f"the {name} images have shape {split.images.shape[1:]}, "
                    f"but the training images have {self.train.images.shape[1:]}"
                )
            if (bad := np.flatnonzero((split.labels < 0) | (split.labels >= classes))).size:
                raise InputError(
                    f"example {bad[0]} of the {name} split has label {split.labels[bad[0]]}, "
                    f"but labels must run from 0 to {classes - 1}"
                )

    @classmethod
    def from_arrays(
        cls,
        train: tuple[Any, Any],
        test: tuple[Any, Any] | None = None,
        *,
        class_names: Sequence[str] | None = None,
        test_fraction: float = 0.2,
        seed: int = 0,
    ) -> Self:
        """From (images, labels) pairs: uint8 NHWC or NHW images, and class numbers from 0.

        Without `test`, a stratified `test_fraction` of `train` is held out.
        """
        training = _as_split("train", *train)
        if class_names is None:
            if (classes := int(training.labels.max()) + 1) > max(len(training), 1000):
                raise InputError(f"labels must be class numbers from 0, but one is {classes - 1}")
            class_names = [str(label) for label in range(classes)]
        if test is None:
            training, testing = training.hold_out(round(test_fraction * len(training)), seed)
        else:
            testing = _as_split("test", *test)
        return cls(training, testing, tuple(map(str, class_names)))

    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}


def as_images(images: Any) -> np.ndarray:
    """A uint8 NHWC array. Floats are refused, because their scale would be a guess."""
    array = np.asanyarray(images)
    if array.dtype != np.uint8:
        raise InputError(f"images must be uint8 from 0 to 255, not {array.dtype}")
    if array.ndim == 3:
        array = array[..., None]
    if array.ndim != 4 or 0 in array.shape[1:]:
        raise InputError(f"images must have shape (N, H, W, C) or (N, H, W), not {array.shape}")
    if array.shape[1] in (1, 3) and array.shape[3] > 4:
        raise InputError(
            f"images of shape {array.shape} look channels-first. Pass images.transpose(0, 2, 3, 1)."
        )
    return array


def _as_split(name: str, images: Any, labels: Any) -> Split:
    labels = np.asarray(labels)
    if not labels.size:
        raise InputError(f"the {name} split is empty. Add images to it.")
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if labels.ndim != 1 or labels.dtype.kind not in "iub" or labels.min() < 0:
        raise InputError(
            f"{name} labels must be one integer from 0 for each image, "
            f"not {labels.dtype} of shape {labels.shape} such as {min(labels.flat)}"
        )
    images = as_images(images)
    if len(images) != len(labels):
        raise InputError(f"the {name} split has {len(images)} images but {len(labels)} labels")
    return Split(images, labels.astype(np.int64))
