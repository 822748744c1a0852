"""Find the data of a stored model again, and score it on that."""

import dataclasses
import os
from pathlib import Path

from fcm_jax.config import DataConfig
from fcm_jax.data import Dataset, load_dataset
from fcm_jax.data.folder import load_labelled
from fcm_jax.errors import InputError
from fcm_jax.inference import history
from fcm_jax.inference.classifier import Classifier, load
from fcm_jax.inference.evaluation import Evaluation, evaluate
from fcm_jax.inference.loading import SHIPPED
from fcm_jax.runs.card import Card
from fcm_jax.runs.folder import RunFolder


def evaluate_run(
    source: Path,
    images: DataConfig | None = None,
    data_dir: str | None = None,
    classifier: Classifier | None = None,
) -> Evaluation:
    """Score the model from `source` on a labelled folder, or else on its own test split."""
    classifier = classifier or load(source)
    card, variables = classifier.card, classifier.variables
    if images:
        split = load_labelled(images, card.class_names, card.preprocessing)
    else:
        split = data_of(source, card, data_dir).test
    learned = history.recover(card.learned, data_dir or (images.dir if images else None))
    return evaluate(Classifier(dataclasses.replace(card, learned=learned), variables), split)


def data_of(source: Path, card: Card, data_dir: str | None = None) -> Dataset:
    """The data that a run or a shipped model was trained on, checked to be the same still."""
    if not source.exists() and (SHIPPED / f"{source}.safetensors").is_file():
        return load_dataset(DataConfig(source.name.partition("_")[0], data_dir))
    if not source.is_dir():
        raise InputError(
            f"{source} does not record its data. Give its run folder, or evaluate with --images."
        )
    run = RunFolder(source)
    config = run.data_config()
    if data_dir and config.dir and config.labels and not Path(config.labels).exists():
        moved = Path(data_dir).expanduser() / os.path.relpath(config.labels, config.dir)
        config = config.override({"labels": moved})
    config = config.override({"dir": data_dir or config.dir})
    dataset = load_dataset(config, card.preprocessing.decoding)
    if renamed := sorted(set(card.class_names) ^ set(dataset.class_names)):
        change = (
            f"the classes of {config.name} differ, in {', '.join(map(repr, renamed[:6]))}, from"
        )
    elif dataset.test.checksum() != run.record()["checksums"]["test"]:
        change = f"the test images of {config.name} are not"
    else:
        return dataset
    raise InputError(
        f"{change} those that {source} was run with. "
        "Point --data.dir at the originals, or evaluate on any folder of classes with --images."
    )
