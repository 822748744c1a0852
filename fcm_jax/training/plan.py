"""Settle everything that a config leaves open, and refuse what cannot work, before compiling."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from fcm_jax.config import Config, DataConfig, Experiment, ModelConfig
from fcm_jax.data import Dataset, Preprocessing
from fcm_jax.data.augment import Augmentation
from fcm_jax.data.images import Decoding
from fcm_jax.data.mixing import Mixing
from fcm_jax.data.preprocessing import channel_statistics
from fcm_jax.data.sources import obtain_dataset
from fcm_jax.errors import FcmError, InputError
from fcm_jax.inference.loading import find_trained
from fcm_jax.inference.scoring import Runner
from fcm_jax.models import Network, ResNet, create_model
from fcm_jax.models.any_backbone import WithFCMHead
from fcm_jax.models.network import count_parameters
from fcm_jax.models.types import Variables
from fcm_jax.runs.card import Card
from fcm_jax.runs.weights import Trained
from fcm_jax.runtime import devices
from fcm_jax.runtime.compiler_options import CompilerOptions, options_for, step_options_for
from fcm_jax.training.frozen import with_fitted_classifier
from fcm_jax.training.optimizer import DEFAULT_RATES
from fcm_jax.training.resuming import Earlier
from fcm_jax.training.steps import Recipe
from fcm_jax.training.transfer import carried_over, transfer

DEFAULT_MODEL = "fcm_resnet20"
FINE_TUNING_RATE_SHARE = 0.1
AUTO_EPOCHS, MIN_AUTO_STEPS = 4, 20
MIN_AUTO_BATCH, MAX_AUTO_BATCH = 8, 128
BYTES_PER_PARAMETER = 20  # float32: itself, its gradient, its momentum, and two in a checkpoint.


@dataclass(frozen=True)
class Plan:
    """A config, resolved against its data and its starting weights.

    `source` is None if there are none, and for a run that is already past needing them.
    """

    experiment: Experiment
    dataset: Dataset
    card: Card
    source: Trained | None

    @property
    def config(self) -> Config:
        return self.experiment.config

    @property
    def rate(self) -> float:
        """The peak learning rate."""
        model, optimizer = self.config.model, self.config.optimizer
        share = FINE_TUNING_RATE_SHARE if model.weights and not model.freeze_backbone else 1
        return optimizer.learning_rate or share * DEFAULT_RATES[optimizer.name]

    @property
    def batch_size(self) -> int:
        """For "auto", the power of two that is nearest to the root of the number of images."""
        if self.config.batch_size != "auto":
            return self.config.batch_size
        examples = len(self.dataset.train)
        size = max(2 ** round(math.log2(examples) / 2), MIN_AUTO_BATCH)
        return max(2, min(size, MAX_AUTO_BATCH, examples))

    @property
    def steps(self) -> int:
        config, epoch = self.config, len(self.dataset.train) // self.batch_size
        if config.epochs:
            return max(1, round(config.epochs * epoch))
        return max(AUTO_EPOCHS * epoch, MIN_AUTO_STEPS) if config.steps == "auto" else config.steps

    @property
    def options(self) -> CompilerOptions:
        return options_for(self.config, jax.devices())

    @property
    def step_options(self) -> CompilerOptions:
        return step_options_for(self.config, jax.devices())

    def runner(self) -> Runner:
        """Scores images in the run's batches, on its devices."""
        return Runner(
            self.card, self.batch_size, devices.batch_sharding(self.batch_size), self.options
        )

    def initial_variables(self) -> Variables:
        if self.source is None:
            return self.card.initialize(self.config.seed)
        variables = transfer(self.source, self.card, self.config.seed)
        if not self.config.model.head_first:
            return variables
        balance = self.config.balance_classes
        return with_fitted_classifier(self.runner(), variables, self.dataset.train, balance)

    def recipe(self) -> Recipe:
        config, examples = self.config, len(self.dataset.train)
        if self.batch_size > examples:
            raise InputError(
                f"batch_size {self.batch_size} is larger than the {examples} training images. "
                f"Use --batch-size {examples} or less."
            )
        if self.batch_size % jax.process_count():
            whole = devices.batch_for_all_devices(self.batch_size)
            raise InputError(
                f"batch_size {self.batch_size} cannot be divided among {jax.process_count()} "
                f"processes. Use --batch-size {whole}."
            )
        if config.patience and self.dataset.validation is None:
            raise InputError(
                "patience needs a validation split. Add --data.validation-fraction 0.1."
            )
        if self.steps < config.optimizer.accumulate:
            raise InputError(
                f"{self.steps} steps are too few for one update of optimizer.accumulate"
            )
        classes = len(self.card.class_names)
        counts = np.bincount(self.dataset.train.labels, minlength=classes)
        given, data = self.experiment, config.data
        mixing = Mixing(data.mixup, data.cutmix) if data.mixup or data.cutmix else None
        return Recipe(
            model=self._training_model(),
            augmentation=self._augmentation(),
            optimizer=dataclasses.replace(config.optimizer, learning_rate=None),
            steps=self.steps,
            batch_size=self.batch_size,
            examples=examples,
            classes=classes,
            label_smoothing=config.label_smoothing,
            class_counts=tuple(counts.tolist()) if config.balance_classes else None,
            freeze_backbone=config.model.freeze_backbone,
            freeze_statistics=config.model.freeze_statistics,
            full_precision=config.precision == "float32",
            rule=given.optimizer,
            loss=given.loss or optax.softmax_cross_entropy,
            transforms=tuple(transform for transform in (mixing, given.transform) if transform),
        )

    def _training_model(self) -> nn.Module:
        if self.card.own:
            return self.card.model
        execution: dict[str, Any] = {"remat": True} if self.config.model.remat else {}
        dtype = devices.compute_dtype(self.config.precision, jax.local_devices()[0])
        return self.card.model.clone(dtype=dtype, **execution)

    def _augmentation(self) -> Augmentation:
        data = self.config.data
        crop, flip = data.crop, data.flip
        # Without crops, a frozen backbone's features can be stored. Format-1 runs had crops.
        stores = self.config.model.freeze_backbone and not self.card.preprocessing.decoding.format1
        if crop == "auto" and stores:
            crop = "none"
        elif crop == "auto":
            crop = "resized" if self.dataset.crop_fraction < 1 else "shift"
        if flip == "auto":
            flip = "random" if data.set_name.startswith("cifar") else "none"
        return Augmentation(self.card.preprocessing, crop, flip, data.cutout)


def make_plan(
    definition: Config | Experiment, dataset: Dataset | None = None, earlier: Earlier | None = None
) -> Plan:
    """`dataset` takes the place of the source that `config.data` names.

    An `earlier` run keeps the network, the preprocessing and the split that it began with.
    """
    experiment = Experiment.of(definition)
    config, own = experiment.config, experiment.model
    if own:
        _refuse_settings_of_our_networks(config)
    weights = None if earlier and earlier.has_weights else config.model.weights
    source = find_trained(weights, config.model.name) if weights else None
    if earlier:
        preprocessing = earlier.card.preprocessing
        data = _sized(config.data, earlier.card if config.model.weights else None)
        dataset = obtain_dataset(data, dataset, preprocessing.decoding)
        card = dataclasses.replace(earlier.card, class_names=dataset.class_names)
        card = dataclasses.replace(card, model=own or card.model)
        return Plan(experiment, dataset, card, source)

    name = config.model.name or (source.card.name if source else DEFAULT_MODEL)
    if source and source.card.own and not own:
        raise InputError(f"{weights} was trained with a module of your own. Pass it as `model`.")
    model = own or _build_model(name, config.model, source)  # Before the data, which may be slow.

    data = _sized(config.data, source.card if source else None)
    levels = source.card.preprocessing.decoding.levels if source else None
    dataset = obtain_dataset(data, dataset, Decoding(levels))

    preprocessing = _preprocessing(dataset, data.image_size, source)
    if own:
        card = Card(_name_of(own), own, preprocessing, dataset.class_names, own=True)
    elif min(preprocessing.input_size) < model.min_size:
        raise InputError(
            f"{name} needs images of at least {model.min_size}x{model.min_size} pixels, not "
            f"{'x'.join(map(str, preprocessing.input_size))}. "
            f"Add --data.image-size {model.min_size}."
        )
    else:
        model = model.clone(num_classes=len(dataset.class_names))
        card = Card(name, model, preprocessing, dataset.class_names)
    _refuse_if_too_large(card)
    if source:
        carried_over(source, card)
    return Plan(experiment, dataset, card, source)


def _refuse_settings_of_our_networks(config: Config) -> None:
    names = ("freeze_backbone", "freeze_statistics", "head_first", "remat")
    given = [f"model.{name}" for name in names if getattr(config.model, name)]
    if given := given + ["precision"] * (config.precision != "auto"):
        raise InputError(
            f"these settings apply only to our own networks: {', '.join(given)}. For yours, use "
            "optax.freeze, nn.remat and its dtype."
        )


def _name_of(model: nn.Module) -> str:
    if isinstance(model, WithFCMHead):
        return f"{_name_of(model.backbone)}_{model.head}"
    return type(model).__name__


def _sized(data: DataConfig, trained: Card | None) -> DataConfig:
    if trained is None or data.image_size is not None:
        return data
    return dataclasses.replace(data, image_size=min(trained.preprocessing.input_size))


def _refuse_if_too_large(card: Card) -> None:
    """From shapes alone: on CPU, filling the memory gets the process killed without a word."""
    model, free = card.model, devices.free_bytes_per_device()
    if isinstance(model, ResNet):  # Tracing takes a second, which an upper bound usually saves.
        width = max(*model.widths, model.stem_width or 0, *card.preprocessing.input_shape[2:])
        bound = width * (24 * width * (sum(model.units) + 3) + model.num_classes + 1)
        if bound * BYTES_PER_PARAMETER <= free:
            return
    parameters = count_parameters(card.shapes())
    if (needed := parameters * BYTES_PER_PARAMETER) > free:
        raise FcmError(
            f"out of memory: {card.label} has {parameters:,} parameters, which need "
            f"{needed / 1e9:,.1f} GB on each device to train, and {free / 1e9:.1f} GB is free. "
            "Lower --model.widths or --model.units; --model.remat does not shrink the weights."
        )


def _build_model(name: str, config: ModelConfig, source: Trained | None) -> Network:
    fields: dict[str, Any] = (
        source and source.card.name == name and source.card.architecture()
    ) or {}
    given = {key: getattr(config, key, None) for key in ResNet.architecture_fields()}
    fields |= {key: value for key, value in given.items() if value is not None}
    if config.head in ("fcm", "lean") and source and source.card.model.head == "last":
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
    levels = dataset.decoding.levels or (source and source.card.preprocessing.decoding.levels)
    shape, decoding = (height, width, channels), Decoding(levels or None)
    return Preprocessing(shape, input_size, mean, std, dataset.crop_fraction, decoding)
