"""A trained network with its preprocessing and class names."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from scipy.special import softmax

from fcm_jax.data import Preprocessing
from fcm_jax.data.dataset import LazyImages, as_images
from fcm_jax.data.images import fit_array, try_read_image
from fcm_jax.errors import InputError
from fcm_jax.models import Network
from fcm_jax.parallel import in_groups, thread_map
from fcm_jax.training import devices, evaluation
from fcm_jax.training.pretrained import load_trained
from fcm_jax.weights import Card, Variables

PIXELS_PER_BATCH = 128 * 32 * 32
MIN_FULL_BATCH = 16


@dataclass(frozen=True, eq=False)
class Classifier:
    """`model.apply(variables, preprocessing(images), train=False)` gives its logits.

    The first prediction copies `variables` to the devices. To edit them, make a new `Classifier`.
    """

    card: Card
    variables: Variables

    def __repr__(self) -> str:
        return f"Classifier({self.card.name}, {len(self.class_names)} classes)"

    @property
    def model(self) -> Network:
        return self.card.model

    @property
    def preprocessing(self) -> Preprocessing:
        return self.card.preprocessing

    @property
    def class_names(self) -> list[str]:
        return list(self.card.class_names)

    def predict(self, images: Any) -> np.ndarray:
        """Probabilities of shape (N, classes) for uint8 images of shape (N, H, W, C) or (N, H, W).

        Images of another size or channel count are fitted just as image files are.
        """
        return softmax(self.logits(images), axis=1)

    def logits(self, images: Any) -> np.ndarray:
        none = np.empty((0, len(self.class_names)), np.float32)
        return np.concatenate([none, *self.logits_by_batch(images)])

    def logits_by_batch(self, images: Any) -> Iterator[np.ndarray]:
        shape = self.preprocessing.image_shape
        if not isinstance(images, LazyImages):
            if np.shape(images) == shape:
                raise InputError(f"that is one image of shape {shape}. Pass a batch: image[None].")
            images = as_images(images)
        size = self.batch_size(len(images))
        batches = evaluation.in_batches(images, size)
        if images.shape[1:] != shape:
            batches = (np.stack([fit_array(image, shape) for image in batch]) for batch in batches)
        return self._infer(batches, size)

    def predict_files(self, paths: Sequence[str | Path]) -> Iterator[np.ndarray | InputError]:
        """For each file in turn, its probabilities or the reason why it cannot be read."""
        shape, size = self.preprocessing.image_shape, self.batch_size(len(paths))
        blank = np.zeros(shape, np.uint8)
        images = thread_map(functools.partial(try_read_image, shape=shape), paths)
        to_run, to_report = itertools.tee(in_groups(images, size))
        batches = (np.stack([blank if isinstance(x, InputError) else x for x in g]) for g in to_run)
        for logits, group in zip(self._infer(batches, size), to_report, strict=True):
            for image, probabilities in zip(group, softmax(logits, axis=1), strict=True):
                yield image if isinstance(image, InputError) else probabilities

    def batch_size(self, count: int) -> int:
        """A power of two, so that calls of any size share a few compilations."""
        full = max(PIXELS_PER_BATCH // math.prod(self.preprocessing.input_size), MIN_FULL_BATCH)
        return 2 ** math.ceil(math.log2(max(1, min(count, full))))

    def _infer(self, batches: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
        count = math.gcd(size, jax.local_device_count())
        sharding = devices.batch_sharding(jax.local_devices()[:count])
        if count not in self._placed:
            self._placed[count] = devices.place(self.variables, devices.replicated(sharding))
        return evaluation.infer(self.card, self._placed[count], batches, size, sharding)

    @functools.cached_property
    def _placed(self) -> dict[int, Variables]:
        return {}


def load(source: str | Path, model_name: str | None = None) -> Classifier:
    """Load a run folder, a safetensors file, a shipped model or a timm hub name.

    No stored code is run. `model_name` is needed only for a bare file of PyTorch weights.
    """
    return Classifier(*load_trained(source, model_name))
