"""From a `DataConfig` to a `Dataset`."""

import dataclasses
from pathlib import Path

from fcm_jax.config import DataConfig
from fcm_jax.data import built_in
from fcm_jax.data.dataset import Dataset
from fcm_jax.errors import InputError
from fcm_jax.files import cache_dir


def load_dataset(config: DataConfig | str) -> Dataset:
    """The splits that `config` describes. A name stands for that source with its defaults."""
    if isinstance(config, str):
        config = DataConfig(config)
    return resplit(_read_source(config), config)


def resplit(dataset: Dataset, config: DataConfig) -> Dataset:
    """Take the validation split and the training sample that `config` asks for."""
    train, validation = dataset.train, dataset.validation
    if config.validation_fraction:
        if validation is not None:
            raise InputError("the data has a validation split; leave data.validation_fraction at 0")
        count = round(config.validation_fraction * len(train))
        train, validation = train.hold_out(count, config.split_seed)
    if config.train_examples is not None:
        if config.train_examples > len(train):
            raise InputError(f"data.train_examples is more than the {len(train):,} there are")
        train, _ = train.hold_out(len(train) - config.train_examples, config.split_seed)
    return dataclasses.replace(dataset, train=train, validation=validation)


def _read_source(config: DataConfig) -> Dataset:
    root = Path(config.dir).expanduser() if config.dir else cache_dir("data")
    match config.name:
        case "digits":
            if config.dir:
                raise InputError(
                    "data.dir is set, but data.name is digits, which reads no files. "
                    "For a folder of images, add --data.name folder."
                )
            return built_in.load_digits()
        case "mnist":
            return built_in.load_mnist(root)
        case "cifar10":
            return built_in.load_cifar(built_in.CIFAR10, root)
        case "cifar100":
            return built_in.load_cifar(built_in.CIFAR100, root)
        case "folder":
            from fcm_jax.data.folder import load_folder

            return load_folder(config)
        case _:
            from fcm_jax.data.tfds import load_tfds

            return load_tfds(config)
