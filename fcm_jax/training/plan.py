"""Settle everything that a config leaves open, and refuse what cannot work, before compiling."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import flax.linen as nn
import jax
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
from fcm_jax.models import Network, ResNet, create_model
from fcm_jax.models.any_backbone import WithFCMHead
from fcm_jax.models.network import count_parameters
from fcm_jax.models.types import Variables
from fcm_jax.runs.card import Card
from fcm_jax.runs.weights import Trained
from fcm_jax.runtime import devices
from fcm_jax.training.optimizer import DEFAULT_RATES
from fcm_jax.training.resuming import Earlier
from fcm_jax.training.steps import Recipe
from fcm_jax.training.transfer import transfer

DEFAULT_MODEL = "fcm_resnet20"
FINE_TUNING_RATE_SHARE = 0.1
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
        if config.patience and self.dataset.validation is None:
            raise InputError(
                "patience needs a validation split. Add --data.validation-fraction 0.1."
            )
        steps = config.steps
        if config.epochs:
            steps = max(1, round(config.epochs * (examples // config.batch_size)))
        if steps < config.optimizer.accumulate:
            raise InputError(f"{steps} steps are too few for one update of optimizer.accumulate")
        given, data = self.experiment, config.data
        mixing = Mixing(data.mixup, data.cutmix) if data.mixup or data.cutmix else None
        return Recipe(
            self._training_model(),
            self._augmentation(),
            dataclasses.replace(config.optimizer, learning_rate=None),
            steps,
            config.batch_size,
            examples,
            len(self.card.class_names),
            config.label_smoothing,
            config.model.freeze_backbone,
            given.optimizer,
            given.loss or optax.softmax_cross_entropy,
            tuple(transform for transform in (mixing, given.transform) if transform),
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
        if crop == "auto":
            crop = "resized" if self.dataset.crop_fraction < 1 else "shift"
        if flip == "auto":
            flip = "random" if data.name.removeprefix("tfds:").startswith("cifar") else "none"
        return Augmentation(self.card.preprocessing, crop, flip, data.cutout)


def make_plan(
    definition: Config | Experiment, dataset: Dataset | None = None, earlier: Earlier | None = None
) -> Plan:
    """`dataset` takes the place of the source that `config.data` names.

    An `earlier` run keeps the network, the preprocessing and the split that it began with.
    """
    experiment = Experiment.of(definition)
    config, own = experiment.config, experiment.model
    if own and (config.model.freeze_backbone or config.model.remat or config.precision != "auto"):
        raise InputError(
            "model.freeze_backbone, model.remat and precision apply only to our own networks. For "
            "yours, use optax.freeze, nn.remat and its dtype."
        )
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
        transfer(source, Trained(card, card.shapes()))
    return Plan(experiment, dataset, card, source)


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
