"""From a `DataConfig` to a `Dataset`."""

import dataclasses
from pathlib import Path

import numpy as np

from fcm_jax._io.files import cache_dir
from fcm_jax.config import DataConfig
from fcm_jax.data import built_in, foreign
from fcm_jax.data.dataset import Dataset
from fcm_jax.data.images import DEFAULT_DECODING, Decoding
from fcm_jax.errors import InputError

BENCHMARKS = ("mnist", "cifar10", "cifar100")


def load_dataset(config: DataConfig | str, decoding: Decoding = DEFAULT_DECODING) -> Dataset:
    """Load the splits of a data set, and download it first if need be.

    Args:
        config: A `DataConfig`, or a source's name for that source with its defaults.
        decoding: That of a trained model, to read the files as the model did.

    Returns:
        uint8 images with their labels and class names.

    Raises:
        InputError: If the files are missing, damaged or laid out ambiguously.
        FcmError: If a download fails.

    Examples:
        >>> load_dataset("digits").test.images.shape
        (359, 8, 8, 1)
    """
    if isinstance(config, str):
        config = DataConfig(config)
    dataset = _read_source(config, decoding)
    if config.set_name in BENCHMARKS:
        dataset = _with_whole_test_split(dataset)
    return dataclasses.replace(
        resplit(dataset, config, format1=decoding.format1),
        in_format1=lambda: load_dataset(config, Decoding(format1=True)),
    )


def obtain_dataset(config: DataConfig, given: Dataset | None, decoding: Decoding) -> Dataset:
    """A run's data: what it was `given`, or else the source in `config`."""
    if given is None:
        return load_dataset(config, decoding)
    if decoding.format1 and given.in_format1:
        given = given.in_format1()
    return resplit(given, config, format1=decoding.format1)


def is_on_disk(config: DataConfig) -> bool:
    """Whether loading would start no download."""
    match config.name:
        case "digits" | "folder":
            return True
        case "mnist":
            return built_in.has_mnist(*_places(config))
        case "cifar10":
            return built_in.has_cifar(built_in.CIFAR10, *_places(config))
        case "cifar100":
            return built_in.has_cifar(built_in.CIFAR100, *_places(config))
        case name:
            root = Path(config.dir or "~/tensorflow_datasets").expanduser()
            return (root / name.removeprefix("tfds:").partition(":")[0]).is_dir()


def resplit(dataset: Dataset, config: DataConfig, *, format1: bool = False) -> Dataset:
    """Take the validation split and the training sample that `config` asks for."""
    train, validation = dataset.train, dataset.validation
    if fraction := config.validation_fraction:
        if validation is not None:
            raise InputError("the data has a validation split; leave data.validation_fraction at 0")
        if format1:
            train, validation = train.hold_out(round(fraction * len(train)), config.split_seed)
        else:
            train, validation = train.divide(fraction, config.split_seed, "validation")
    if config.train_examples is not None:
        if config.train_examples > len(train):
            raise InputError(f"data.train_examples is more than the {len(train):,} there are")
        train, _ = train.hold_out(len(train) - config.train_examples, config.split_seed)
    return dataclasses.replace(dataset, train=train, validation=validation)


def _with_whole_test_split(dataset: Dataset) -> Dataset:
    """A benchmark's score is comparable only if it is over every test image. So those that
    repeat one of its own training images, as a few of CIFAR-100's do, count as other images."""
    test = dataset.test
    repeats = np.isin(test.fingerprints, dataset.train.fingerprints)
    if not repeats.any():
        return dataset
    distinct = np.where(repeats, ~test.fingerprints, test.fingerprints)
    return dataclasses.replace(dataset, test=dataclasses.replace(test, originals=distinct))


def _places(config: DataConfig) -> tuple[Path, list[Path]]:
    """Where a benchmark's files belong, and where else they may be."""
    if config.dir:
        return Path(config.dir).expanduser(), []
    return cache_dir("data"), [foreign.keras_folder(), Path("data")]


def _read_source(config: DataConfig, decoding: Decoding) -> Dataset:
    root, elsewhere = _places(config)
    if config.labels and config.name != "folder":
        raise InputError(f"data.labels is for --data.name folder, not for {config.name}")
    match config.name:
        case "digits":
            if config.dir:
                raise InputError(
                    "data.dir is set, but data.name is digits, which reads no files. "
                    "For a folder of images, add --data.name folder."
                )
            return built_in.load_digits()
        case "mnist":
            return built_in.load_mnist(root, elsewhere)
        case "cifar10":
            return built_in.load_cifar(built_in.CIFAR10, root, elsewhere)
        case "cifar100":
            return built_in.load_cifar(built_in.CIFAR100, root, elsewhere)
        case "folder":
            from fcm_jax.data.folder import load_folder

            return load_folder(config, decoding)
        case name if name.startswith("hf:"):
            from fcm_jax.data.hub import load_from_hub

            return load_from_hub(config, decoding)
        case _:
            from fcm_jax.data.tfds import load_tfds

            return load_tfds(config, decoding)
