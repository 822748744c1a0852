"""Keep the images that a model has learned from out of its scores."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from fcm_jax.config import ModelConfig
from fcm_jax.data import Dataset, Split
from fcm_jax.data.fingerprints import Learned
from fcm_jax.data.folder import load_folder
from fcm_jax.data.sources import is_on_disk, obtain_dataset, resplit
from fcm_jax.errors import FcmError, InputError
from fcm_jax.inference.loading import find_trained, hub_name
from fcm_jax.runs.folder import CONFIG, RunFolder

UNTRUSTED = (
    "this score cannot be trusted: the model, or one that it started from, was stored by fcm-jax "
    "0.1.0, which kept no record of its training images, and they could not be worked out. For a "
    "score that can be, start from that run's folder with its data as it was, test on images that "
    "are new since then, or train from scratch."
)


def unseen(split: Split, learned: Learned, name: str) -> Split:
    """`split` without what was learned, which must leave something to score."""
    if not len(kept := split.without(learned)):
        raise InputError(
            f"all {len(split):,} {name} images were trained on, or are copies of images that were, "
            "so a score on them would say nothing. Add images that are new to the model."
        )
    return kept


def describe_left_out(count: int, split: str = "") -> str:
    images = "image that was" if count == 1 else "images that were"
    return f"Left out {count:,} {f'{split} {images}'.lstrip()} trained on."


def recover(
    learned: Learned,
    data_dir: str | None = None,
    dataset: Dataset | None = None,
    _below: frozenset[Path] = frozenset(),
) -> Learned:
    """Work out what a format-1 run learned from, by finding the data that has its checksum.

    `data_dir` and `dataset` are where else that data might be.
    """
    if learned.old_run is None or learned.old_run in _below:
        return learned
    run, found = RunFolder(learned.old_run), Learned(complete=False)
    checksum = run.record()["checksums"]["train"]
    for load in _candidates(run, data_dir, dataset):
        with contextlib.suppress(FcmError, OSError):
            if (train := load().train).checksum() == checksum:
                found = train.as_learned()
                break
    return found | inherited(run.config().model, data_dir, dataset, _below | {learned.old_run})


def inherited(
    model: ModelConfig,
    data_dir: str | None,
    dataset: Dataset | None,
    _below: frozenset[Path] = frozenset(),
) -> Learned:
    """What a format-1 run knew from its starting weights, which may be gone by now."""
    if model.weights is None or hub_name(model.weights):
        return Learned()
    try:
        learned = find_trained(model.weights, model.name).card.learned
    except FcmError:
        return Learned(complete=False)
    return recover(learned, data_dir, dataset, _below)


def _candidates(
    run: RunFolder, data_dir: str | None, dataset: Dataset | None
) -> Iterator[Callable[[], Dataset]]:
    data, decoding = run.data_config(), run.card().preprocessing.decoding
    if dataset is not None:
        yield functools.partial(obtain_dataset, data, dataset, decoding)
    for folder in dict.fromkeys([data.dir, data_dir or data.dir]):
        # A search for old data must not start a download.
        if is_on_disk(moved := dataclasses.replace(data, dir=folder)):
            yield functools.partial(obtain_dataset, moved, None, decoding)
    if data.name == "folder":
        started = (run.path / CONFIG).stat().st_mtime

        def as_it_was(clock: str) -> Dataset:
            older = load_folder(data, decoding, lambda p: getattr(Path(p).stat(), clock) <= started)
            return resplit(older, data, format1=True)

        # Files are usually only added. Which clock shows that depends on how they were copied.
        yield from (functools.partial(as_it_was, clock) for clock in ("st_ctime", "st_mtime"))
