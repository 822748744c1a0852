"""A trained network with its preprocessing and class names."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from PIL import Image
from scipy.special import softmax

from fcm_jax.data import Preprocessing
from fcm_jax.data.dataset import LazyImages, as_images
from fcm_jax.data.images import Source, read_image, try_read_image
from fcm_jax.errors import InputError
from fcm_jax.inference import scoring
from fcm_jax.inference.loading import load_trained
from fcm_jax.models.types import Variables
from fcm_jax.runs.card import Card
from fcm_jax.runtime import backend, devices
from fcm_jax.runtime.parallel import thread_map

type OneImage = str | os.PathLike[str] | bytes | Image.Image | np.ndarray | jax.Array
type AnyImages = OneImage | Iterable[OneImage] | LazyImages

PIXELS_PER_BATCH = 128 * 32 * 32
MIN_FULL_BATCH = 32


@dataclass(frozen=True, eq=False)
class Classifier:
    """`model.apply(variables, preprocessing(images), train=False)` gives its logits.

    The first prediction copies `variables` to the devices. To edit them, make a new `Classifier`.
    """

    card: Card
    variables: Variables

    def __repr__(self) -> str:
        return f"Classifier({self.card.label}, {len(self.class_names)} classes)"

    @property
    def model(self) -> nn.Module:
        return self.card.model

    @property
    def preprocessing(self) -> Preprocessing:
        return self.card.preprocessing

    @property
    def class_names(self) -> list[str]:
        return list(self.card.class_names)

    def predict(self, images: AnyImages) -> np.ndarray:
        """Give each class's probability. Each image is fitted just as the training images were.

        Args:
            images: One image is a path, a PIL image, or a uint8 array of shape (H, W) or (H, W, C),
                where C is 1, 3 or 4. Many are a list of those, of any sizes, or an array of shape
                (N, H, W, C) or (N, H, W).

        Returns:
            An array of shape (classes,) for one image, and (N, classes) for many.

        Raises:
            InputError: If a file cannot be read, or an array has another type or shape.

        Examples:
            >>> stroke = np.zeros((28, 28), np.uint8)
            >>> stroke[4:24, 13:16] = 255
            >>> int(load("mnist_fcm56").predict(stroke).argmax())
            1
        """
        return softmax(self.logits(images), axis=-1)

    def logits(self, images: Any) -> np.ndarray:
        """`predict`, before the softmax."""
        if self._is_one_image(images):
            return self.logits([images])[0]
        none = np.empty((0, len(self.class_names)), np.float32)
        return np.concatenate([none, *self.logits_by_batch(images)])

    def logits_by_batch(self, images: Any) -> Iterator[np.ndarray]:
        shape, decoding = self.preprocessing.image_shape, self.preprocessing.decoding
        if not hasattr(images, "__array__"):
            images = [self._as_source(image) for image in images]
        elif not isinstance(images, LazyImages):
            images = np.asanyarray(images)
            if images.dtype.kind in "OU":  # Such as a table's column of paths.
                return self.logits_by_batch(images.tolist())
            if shape[2] == 3 and images.shape == (3, *shape[:2]):
                raise InputError(
                    f"an array of shape {images.shape} looks like one channels-first image. Pass "
                    "image.transpose(1, 2, 0), or images[..., None] if they are three grey ones."
                )
            images = as_images(images, deep=decoding.levels is not None)
        size = self.batch_size(len(images))
        if not isinstance(images, list) and images.shape[1:] == shape and images[:0].itemsize == 1:
            return self._infer(scoring.in_batches(images, size), size)
        # A PIL image may be listed twice, and cannot be loaded by two threads at once.
        apply = map if isinstance(images, list) and _has_pil_images(images) else thread_map
        sources = (images[row] for row in range(len(images)))
        fitted = apply(functools.partial(read_image, shape=shape, decoding=decoding), sources)
        return self._infer(map(np.stack, itertools.batched(fitted, size, strict=False)), size)

    def prepare(self, image: OneImage) -> np.ndarray:
        """One image as the uint8 array that an exported program takes, without the batch's axis."""
        steps = self.preprocessing
        return read_image(self._as_source(image), steps.image_shape, steps.decoding)

    def predict_files(self, paths: Sequence[str | Path]) -> Iterator[np.ndarray | InputError]:
        """For each file in turn, its probabilities or the reason why it cannot be read."""
        shape, size = self.preprocessing.image_shape, self.batch_size(len(paths))
        blank, decoding = np.zeros(shape, np.uint8), self.preprocessing.decoding
        images = thread_map(
            functools.partial(try_read_image, shape=shape, decoding=decoding), paths
        )
        to_run, to_report = itertools.tee(itertools.batched(images, size, strict=False))
        batches = (np.stack([blank if isinstance(x, InputError) else x for x in g]) for g in to_run)
        for logits, group in zip(self._infer(batches, size), to_report, strict=True):
            for image, probabilities in zip(group, softmax(logits, axis=1), strict=True):
                yield image if isinstance(image, InputError) else probabilities

    def batch_size(self, count: int) -> int:
        """A power of two, so that calls of any size share a few compilations."""
        full = max(PIXELS_PER_BATCH // math.prod(self.preprocessing.input_size), MIN_FULL_BATCH)
        return 2 ** math.ceil(math.log2(max(1, min(count, full))))

    def _is_one_image(self, images: Any) -> bool:
        if isinstance(images, str | os.PathLike | bytes | Image.Image):
            return True
        shape: tuple[int, ...] = getattr(images, "shape", ())
        channels = (1, 3, 4, self.preprocessing.image_shape[2])
        return len(shape) == 2 or (len(shape) == 3 and shape[2] in channels)

    def _as_source(self, image: Any) -> Source:
        if isinstance(image, bytes | Image.Image):
            return image
        if isinstance(image, str | os.PathLike):
            return os.fspath(image)
        if np.ndim(image) not in (2, 3):
            raise InputError(
                "an image is a path, a PIL image or an array of shape (H, W) or (H, W, C), "
                f"not a {type(image).__name__} of shape {np.shape(image)}"
            )
        deep = self.preprocessing.decoding.levels is not None
        return as_images(np.asarray(image)[None], deep=deep)[0]

    def _infer(self, batches: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
        backend.start()
        runner = scoring.Runner(self.card, size, devices.batch_sharding(size, jax.local_devices()))
        if (count := runner.sharding.num_devices) not in self._placed:
            self._placed[count] = runner.place(self.variables)
        return runner.run(self._placed[count], batches)

    @functools.cached_property
    def _placed(self) -> dict[int, Variables]:
        return {}


def _has_pil_images(images: list[Source]) -> bool:
    return any(isinstance(image, Image.Image) for image in images)


def load(
    source: str | Path,
    model_name: str | None = None,
    *,
    model: nn.Module | None = None,
    step: int | None = None,
) -> Classifier:
    """Load trained weights, with their preprocessing and class names. No stored code is run.

    Args:
        source: A run folder, finished or not, a safetensors file, a shipped model's name or a timm
            hub name.
        model_name: Which of `list_models()` a bare file of PyTorch weights is for.
        model: The module, if the run was trained with one of your own.
        step: Load this checkpoint of a run folder, in place of the model that the run reports.

    Returns:
        A `Classifier`.

    Raises:
        InputError: If the source is missing, damaged or of a newer format, or `model` is needed
            or does not fit.
        FcmError: If a download fails.

    Examples:
        >>> load("mnist_fcm56")
        Classifier(fcm_resnet56, 10 classes)
    """
    return Classifier(*load_trained(source, model_name, model, step))
