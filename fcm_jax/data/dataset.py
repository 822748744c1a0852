"""Labelled uint8 images, in memory or on disk."""

import dataclasses
import functools
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from fcm_jax.data.fingerprints import Learned, fingerprints, ranks
from fcm_jax.data.images import DEFAULT_DECODING, Decoding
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


type Images = np.ndarray | LazyImages


@dataclass(frozen=True)
class Split:
    """NHWC uint8 images and their class numbers.

    `originals` has the fingerprints of the files that the images were fitted from, if any,
    and `paths` their paths.
    """

    images: Images
    labels: np.ndarray
    originals: np.ndarray | None = field(default=None, repr=False)
    paths: np.ndarray | None = field(default=None, repr=False)

    def __len__(self) -> int:
        return len(self.labels)

    @functools.cached_property
    def fingerprints(self) -> np.ndarray:
        """A number for each image, which its copies share."""
        return self._pixel_fingerprints() if self.originals is None else self.originals

    def as_learned(self) -> Learned:
        """What training on this teaches: each image, both as it came and as it was fitted."""
        fitted = self.fingerprints if self.originals is None else self._pixel_fingerprints()
        return Learned(np.union1d(self.fingerprints, fitted))

    def without(self, learned: Learned) -> Split:
        """The images that are fit to score a model that has learned those."""
        seen = np.isin(self.fingerprints, learned.fingerprints)
        return self.take(np.flatnonzero(~seen)) if seen.any() else self

    def take(self, rows: np.ndarray) -> Split:
        images = self.images
        about = (None if each is None else each[rows] for each in (self.originals, self.paths))
        if type(images) is np.ndarray:
            return Split(images[rows], self.labels[rows], *about)
        view = LazyImages(lambda inner: images[rows[inner]], (len(rows), *images.shape[1:]))
        return Split(view, self.labels[rows], *about)

    def divide(self, fraction: float, seed: int, purpose: str) -> tuple[Split, Split]:
        """The rest, and about `fraction` of the images, each chosen by its own content.

        Only small classes make exceptions. One that would hold nothing out gives the image that
        ranks first, and one that would have nothing left keeps the image that ranks last.
        """
        if not 0 < fraction < 1:
            raise InputError(f"the {purpose} fraction must be between 0 and 1, not {fraction}")
        rank = ranks(self.fingerprints, f"{purpose} {seed}")
        first, last = np.ones(self.labels.max() + 1), np.zeros(self.labels.max() + 1)
        np.minimum.at(first, self.labels, rank)
        np.maximum.at(last, self.labels, rank)
        # Going by rank instead of by row takes an image's copies along, in whatever class.
        held = (rank < fraction) | np.isin(rank, first[first < last])
        emptied = np.bincount(self.labels[~held], minlength=len(last)) == 0
        held &= ~np.isin(rank, last[emptied])
        if not held.any():
            raise InputError(
                f"no image can be held out for the {purpose} split, as no class has two different "
                "images. Add images."
            )
        return self.take(np.flatnonzero(~held)), self.take(np.flatnonzero(held))

    def hold_out(self, count: int, seed: int) -> tuple[Split, Split]:
        """The rest, and a stratified sample of `count`. Each class leaves an image in the rest.

        It goes by position, so it suits only data that never changes; see `divide`.
        """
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

    def _pixel_fingerprints(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *map(fingerprints, self.blocks())])


@dataclass(frozen=True)
class Dataset:
    """The splits of one classification task.

    Attributes:
        crop_fraction: Below 1 when the images are stored with a margin for cropping.
        decoding: How the images were read from their files.
        in_format1: Gives the same source as runs of format 1 had it, where that differs.
    """

    train: Split
    test: Split
    class_names: tuple[str, ...]
    validation: Split | None = None
    crop_fraction: float = 1.0
    decoding: Decoding = DEFAULT_DECODING
    in_format1: Callable[[], Dataset] | None = field(default=None, repr=False, compare=False)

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
        """Make a data set of arrays.

        Args:
            train: uint8 images of shape (N, H, W, C) or (N, H, W), and class numbers from 0.
            test: Likewise. Without it, part of `train` is held out, chosen by content.
            class_names: By default, the numbers.
            test_fraction: About how much is held out.
            seed: Picks another such part.

        Returns:
            A data set for `fcm_jax.train`.

        Raises:
            InputError: If the images have another type or shape, or the labels do not fit.

        Examples:
            >>> images = np.arange(40, dtype=np.uint8).reshape(10, 2, 2)
            >>> Dataset.from_arrays((images, np.arange(10) % 2)).class_names
            ('0', '1')
        """
        training = _as_split("train", *train)
        names = _numbered(training.labels) if class_names is None else tuple(map(str, class_names))
        if test is not None:
            return cls(training, _as_split("test", *test), names)
        # Before dividing, so that an error about a label counts rows as the caller does.
        whole = cls(training, training, names)

        def by_position() -> Dataset:
            return cls(*training.hold_out(round(test_fraction * len(training)), seed), names)

        rest, held = training.divide(test_fraction, seed, "test")
        return dataclasses.replace(whole, train=rest, test=held, in_format1=by_position)

    def checksums(self) -> dict[str, str]:
        return {name: split.checksum() for name, split in self.splits().items()}

    def splits(self) -> dict[str, Split]:
        named = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in named.items() if split is not None}


def as_images(images: Any, *, deep: bool = False) -> np.ndarray:
    """A uint8 NHWC array. Other types are refused, because their scale would be a guess, except
    for 16- and 32-bit integers where a scale for `deep` images is known."""
    array = np.asanyarray(images)
    is_deep = array.dtype.kind in "iu" and array.itemsize in (2, 4)
    if array.dtype != np.uint8 and not (deep and is_deep):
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


def _numbered(labels: np.ndarray) -> tuple[str, ...]:
    if (classes := int(labels.max()) + 1) > max(len(labels), 1000):
        raise InputError(f"labels must be class numbers from 0, but one is {classes - 1}")
    if lowest := int(labels.min()):
        raise InputError(
            f"labels must start at 0, but the lowest is {lowest}. Pass labels - {lowest}, or give "
            "class_names if class 0 is meant to have no training image."
        )
    return tuple(map(str, range(classes)))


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
