"""Settle everything that a config leaves open, and refuse what cannot work, before compiling."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import jax

from fcm_jax.config import Config, ModelConfig
from fcm_jax.data import Dataset, Preprocessing, load_dataset
from fcm_jax.data.augment import Augmentation
from fcm_jax.data.preprocessing import channel_statistics
from fcm_jax.data.sources import resplit
from fcm_jax.errors import InputError
from fcm_jax.models import Network, create_model
from fcm_jax.training.devices import compute_dtype
from fcm_jax.training.optimizer import DEFAULT_RATES
from fcm_jax.training.pretrained import load_trained, transfer
from fcm_jax.training.steps import Recipe
from fcm_jax.weights import Card, Trained, Variables

DEFAULT_MODEL = "fcm_resnet20"
FINE_TUNING_RATE_SHARE = 0.1
_ARCHITECTURE = ("head", "head_norm", "units", "widths", "unit", "downsample", "shortcut", "tap")


@dataclass(frozen=True)
class Plan:
    """A config, resolved against its data and its starting weights."""

    config: Config
    dataset: Dataset
    card: Card
    source: Trained | None

    def initial_variables(self) -> Variables:
        fresh = self.card.initialize(self.config.seed)
        return fresh if self.source is None else transfer(self.source, Trained(self.card, fresh))

    def recipe(self) -> Recipe:
        config, examples = self.config, len(self.dataset.train)
        if config.batch_size > examples:
            raise InputError(
                f"batch_size {config.batch_size} is larger than the {examples} training images. "
                f"Use --batch-size {examples} or less."
            )
        if remainder := config.batch_size % jax.device_count():
            raise InputError(
                f"batch_size {config.batch_size} cannot be divided among {jax.device_count()} "
                f"devices. Use --batch-size {config.batch_size - remainder + jax.device_count()}."
            )
        optimizer = config.optimizer
        if optimizer.learning_rate is None and self.source and not config.model.freeze_backbone:
            rate = FINE_TUNING_RATE_SHARE * DEFAULT_RATES[optimizer.name]
            optimizer = dataclasses.replace(optimizer, learning_rate=rate)
        execution: dict[str, Any] = {"remat": True} if config.model.remat else {}
        dtype = compute_dtype(config.precision, jax.local_devices()[0])
        return Recipe(
            self.card.model.clone(dtype=dtype, **execution),
            self._augmentation(),
            optimizer,
            config.steps,
            config.batch_size,
            examples,
            config.label_smoothing,
            config.model.freeze_backbone,
        )

    def _augmentation(self) -> Augmentation:
        data = self.config.data
        crop, flip = data.crop, data.flip
        if crop == "auto":
            crop = "resized" if self.dataset.crop_fraction < 1 else "shift"
        if flip == "auto":
            flip = "random" if data.name.removeprefix("tfds:").startswith("cifar") else "none"
        return Augmentation(self.card.preprocessing, crop, flip, data.cutout)


def make_plan(config: Config, dataset: Dataset | None = None) -> Plan:
    """`dataset` takes the place of the source that `config.data` names."""
    source = load_trained(config.model.weights, config.model.name) if config.model.weights else None
    name = config.model.name or (source.card.name if source else DEFAULT_MODEL)
    model = _build_model(name, config.model, source)  # Before the data, which may take a while.

    data = config.data
    if source and data.image_size is None:
        data = dataclasses.replace(data, image_size=min(source.card.preprocessing.input_size))
    dataset = load_dataset(data) if dataset is None else resplit(dataset, data)

    preprocessing = _preprocessing(dataset, data.image_size, source)
    if min(preprocessing.input_size) < model.min_size:
        raise InputError(
            f"{name} needs images of at least {model.min_size}x{model.min_size} pixels, not "
            f"{'x'.join(map(str, preprocessing.input_size))}. "
            f"Add --data.image-size {model.min_size}."
        )
    card = Card(
        name, model.clone(num_classes=len(dataset.class_names)), preprocessing, dataset.class_names
    )
    if source:
        transfer(source, Trained(card, card.shapes()))
    return Plan(config, dataset, card, source)


def _build_model(name: str, config: ModelConfig, source: Trained | None) -> Network:
    fields: dict[str, Any] = (
        source.card.architecture() if source and source.card.name == name else {}
    )
    fields |= {key: value for key in _ARCHITECTURE if (value := getattr(config, key)) is not None}
    if config.head in ("fcm", "lean"):
        if source is None:
            # A bare sum of taps diverges at the default rates.
            fields.setdefault("head_norm", True)
        elif source.card.model.head == "last":
            fields["head_gates"] = True
    try:
        if config.remat:
            create_model(name, remat=True)
        return create_model(name, **fields)
    except ValueError as error:
        raise InputError(str(error)) from error


def _preprocessing(dataset: Dataset, size: int | None, source: Trained | None) -> Preprocessing:
    _, height, width, channels = dataset.train.images.shape
    if source is None:
        mean, std = channel_statistics(dataset.train)
    else:
        mean, std = source.card.preprocessing.mean, source.card.preprocessing.std
        if channels not in (1, len(mean)):
            raise InputError(
                f"the weights take {len(mean)} channels, but the images have {channels}"
            )
    scale = size / min(height, width) if size else dataset.crop_fraction
    input_size = (round(height * scale), round(width * scale))
    return Preprocessing((height, width, channels), input_size, mean, std, dataset.crop_fraction)
