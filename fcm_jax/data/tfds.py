"""A data set from tensorflow-datasets."""

import importlib.util
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fcm_jax.config import DataConfig
from fcm_jax.data.dataset import Dataset
from fcm_jax.data.decoded import SIZE_SAMPLE, Collection, load_collection
from fcm_jax.data.images import Decoding
from fcm_jax.data.split_names import SPLIT_NAMES
from fcm_jax.errors import FcmError, InputError

RECORDS_PER_READ = 256


def load_tfds(config: DataConfig, decoding: Decoding) -> Dataset:
    try:
        return load_collection(_collection(config), config, decoding)
    except ImportError as error:
        if "tensorflow_datasets" in str(error) or "importlib_resources" in str(error):
            remedy = 'the tfds extra: pip install ".[tfds]" in the fcm-jax checkout'
        elif "tensorflow" in str(error).lower():
            # The smaller tensorflow-cpu has no build for Apple Silicon or for Linux on ARM.
            remedy = "TensorFlow, to prepare or read this set: pip install tensorflow"
        else:
            remedy = f"another package: {error}"
        raise FcmError(f"{config.name} needs {remedy}") from error


def _collection(config: DataConfig) -> Collection:
    import tensorflow_datasets as tfds

    builder = _prepared(config.name.removeprefix("tfds:"), config.dir)
    features = builder.info.features
    image = _feature_name(builder, tfds.features.Image)
    label = _feature_name(builder, tfds.features.ClassLabel)

    def examples(split: str) -> Iterator[tuple[bytes, int]]:
        # Left encoded, so that the same decoder reads them as reads files for `predict`.
        decoders = {image: tfds.decode.SkipDecoding()}
        return ((bytes(r[image]), int(r[label])) for r in _records(builder, split, decoders))

    splits = {
        ours: theirs
        for ours, spellings in SPLIT_NAMES.items()
        for theirs in spellings
        # Competition sets come with a test split whose labels are all -1.
        if theirs in builder.info.splits and next(examples(theirs))[1] >= 0
    }
    if "train" not in splits:
        raise InputError(f"{config.name} has no train split, only {', '.join(builder.info.splits)}")
    info_file = Path(builder.data_dir) / "dataset_info.json"
    return Collection(
        name=str(builder.data_dir),
        stamp=f"{builder.info.as_json} {info_file.exists() and info_file.stat().st_mtime_ns}",
        class_names=tuple(features[label].names),
        counts={ours: builder.info.splits[theirs].num_examples for ours, theirs in splits.items()},
        examples=lambda: itertools.chain.from_iterable(map(examples, splits.values())),
        sample=lambda: (x for x, _ in itertools.islice(examples(splits["train"]), SIZE_SAMPLE)),
        channels=1 if features[image].shape[-1] == 1 else 3,
    )


def _prepared(name: str, folder: str | None) -> Any:
    """What is on disk already is used as it is, with no network."""
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core import read_only_builder, registered

    folder = folder and str(Path(folder).expanduser().absolute())
    try:
        return read_only_builder.builder_from_files(name, data_dir=folder)
    except registered.DatasetNotFoundError:
        pass
    try:
        tfds.core.registered.imported_builder_cls(name.partition("/")[0].partition(":")[0])
    except registered.DatasetNotFoundError as error:
        raise InputError(
            f"TFDS has no data set {name}, and none is prepared in {folder or 'its folder'}"
        ) from error
    # Parquet is read whole into memory, but array_record has no build for Windows.
    file_format = "array_record" if importlib.util.find_spec("array_record") else "parquet"
    builder = tfds.builder(name, data_dir=folder, file_format=file_format, try_gcs=False)
    builder.download_and_prepare()
    return builder


def _feature_name(builder: Any, kind: type) -> str:
    features = builder.info.features
    candidates = [
        key for key in (*(builder.info.supervised_keys or ()), *features) if isinstance(key, str)
    ]
    for name in candidates:
        if isinstance(features[name], kind):
            return name
    raise InputError(f"{builder.name} is not for image classification: it has no {kind.__name__}")


def _records(builder: Any, split: str, decoders: dict[str, Any]) -> Iterator[dict[str, Any]]:
    if builder.info.file_format.value == "tfrecord":
        import tensorflow as tf

        tf.config.set_visible_devices([], "GPU")  # It would take all their memory.
        yield from builder.as_dataset(split=split, decoders=decoders).as_numpy_iterator()
        return
    source = builder.as_data_source(split=split, decoders=decoders)
    for start in range(0, len(source), RECORDS_PER_READ):
        yield from source.__getitems__(range(start, min(start + RECORDS_PER_READ, len(source))))
