"""Find the stored run that a config continues."""

import contextlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fcm_jax._io.files import canonical_path
from fcm_jax.config import Config, Experiment
from fcm_jax.data import Dataset
from fcm_jax.data.fingerprints import Learned
from fcm_jax.data.images import Decoding
from fcm_jax.data.sources import obtain_dataset
from fcm_jax.errors import FcmError, InputError
from fcm_jax.inference.loading import find_trained
from fcm_jax.runs.card import Card
from fcm_jax.runs.folder import RUNS, RunFolder, data_prefix, settings_digests
from fcm_jax.runs.weights import Trained, checksum
from fcm_jax.runtime import cluster


class Earlier(NamedTuple):
    """A run with the same settings. `has_weights` once it no longer needs its starting weights."""

    path: Path
    card: Card
    weights: str | None
    has_weights: bool
    finished: bool


def find_earlier(experiment: Experiment, dataset: Dataset | None) -> Earlier | None:
    """Raises if `config.workdir` holds another run. Every process gets process 0's answer."""
    if experiment.own_code() and not experiment.config.workdir:
        return None  # Its folder's name will follow from that code.
    found = cluster.leader_only(_describe)(experiment.config, experiment.model is not None, dataset)
    text = _from_leader(np.frombuffer(json.dumps(found).encode(), np.uint8)).tobytes()
    if (found := json.loads(text)) is None:
        return None
    return Earlier(Path(found.pop("path")), Card.from_json(found.pop("card")), **found)


def agree_on(find: Callable[[], Learned]) -> Learned:
    """What process 0 finds, so that all processes leave the same images out."""
    learned = cluster.leader_only(find)() or Learned()
    numbers = np.append(learned.fingerprints, np.int64(learned.complete))
    numbers = _from_leader(numbers.view(np.uint8)).view(np.int64)
    return Learned(numbers[:-1], bool(numbers[-1]))


def describe_source(weights: str, source: Trained) -> dict[str, str]:
    """What lets a run recognise its starting weights from another directory, or after a move."""
    return {"path": str(Path(weights).expanduser().resolve()), "checksum": checksum(source)}


def _describe(config: Config, own_model: bool, dataset: Dataset | None) -> dict[str, Any] | None:
    if config.workdir:
        run = RunFolder(Path(config.workdir).expanduser())
        if not run.has_progress():
            return None
        run.refuse_if_other(_with_stored_weights(config, run))
        if run.card().own != own_model:
            whose = "one of our networks" if own_model else "a module of your own: pass it again"
            raise InputError(f"{run.path} holds a run of {whose}. Or choose another --workdir.")
    elif (default := _default_folder(config, dataset)) is None:
        return None
    else:
        run = default
    finished = run.summary() is not None
    return {
        "path": str(run.path),
        "card": run.record()["card"],
        "weights": run.config().model.weights,
        "has_weights": finished or run.has_checkpoint(),
        "finished": finished,
    }


def _default_folder(config: Config, dataset: Dataset | None) -> RunFolder | None:
    """By what it holds, as its name depends on a model that may be known only from the weights."""
    digests = settings_digests(config) if dataset is None else ()
    pattern = re.compile(rf"{data_prefix(config, dataset is not None)}-.+-[0-9a-f]{{10}}")
    paths = [path for path in sorted(RUNS.glob("*")) if pattern.fullmatch(path.name)]
    checksums: dict[bool, dict[str, str]] = {}

    def has_our_data(run: RunFolder) -> bool:
        if dataset is None:
            folders = {canonical_path(c.data.dir or "") for c in (config, run.config())}
            return (
                config.data.name != "folder" or len(folders) == 1 or run.path.name.endswith(digests)
            )
        if (format1 := run.record()["format_version"] == 1) not in checksums:
            data = obtain_dataset(config.data, dataset, Decoding(format1=format1))
            checksums[format1] = data.checksums()
        return checksums[format1] == run.record()["checksums"]

    for run in map(RunFolder, sorted(paths, key=lambda path: not path.name.endswith(digests))):
        with contextlib.suppress(FcmError):  # A folder that cannot be read is some other run's.
            same_settings = not run.differences(_with_stored_weights(config, run))
            if (
                same_settings
                and not run.record().get("own_code")
                and run.has_progress()
                and has_our_data(run)
            ):
                return run
    return None


def _with_stored_weights(config: Config, run: RunFolder) -> Config:
    """`config` with the run's own name for the starting weights, if they are the same ones."""
    weights, stored = config.model.weights, run.record().get("source")
    if not (weights and stored and run.differences(config).keys() == {"model.weights"}):
        return config
    same = canonical_path(weights) == canonical_path(stored["path"]) or (
        checksum(find_trained(weights, config.model.name)) == stored["checksum"]
    )
    return config.override({"model.weights": run.config().model.weights}) if same else config


def _from_leader(content: np.ndarray) -> np.ndarray:
    """Bytes whose number only process 0 knows."""
    size = int(cluster.from_leader(np.int32(len(content))))
    mine = content if cluster.is_leader() else np.zeros(size, np.uint8)
    return np.asarray(cluster.from_leader(mine), np.uint8)
