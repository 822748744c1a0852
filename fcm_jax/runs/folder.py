"""What a run folder holds, how it is named, and how to read one."""

import dataclasses
import hashlib
import itertools
import json
import re
import shlex
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from fcm_jax._io.files import canonical_path, check_format, read_json
from fcm_jax._io.tables import Table
from fcm_jax.config import Config, DataConfig
from fcm_jax.config.settings import OPERATIONAL
from fcm_jax.data.fingerprints import Learned
from fcm_jax.errors import InputError
from fcm_jax.models.types import Variables
from fcm_jax.runs import checkpoints, logs
from fcm_jax.runs.card import Card
from fcm_jax.runs.state import Snapshot
from fcm_jax.runs.weights import Trained, read_weights

CONFIG = "config.json"
SUMMARY = "summary.json"
WEIGHTS = "weights.safetensors"
CHECKPOINTS = "checkpoints"
LEARNED = "learned.npz"
LOCK = ".fcm-jax.lock"
RUNS = Path("runs")
TRACED_WITH = "traced_with"
_PROGRESS = (SUMMARY, WEIGHTS, CHECKPOINTS, logs.METRICS, logs.GRADIENTS, logs.TENSORBOARD)
OUR_NAMES = (CONFIG, LEARNED, *_PROGRESS)

type Summary = dict[str, Any]
"""The content of summary.json."""


def default_workdir(
    config: Config,
    model_name: str,
    data_checksum: str | None = None,
    own_code: dict[str, str] | None = None,
) -> Path:
    """A folder of its own for every result: by settings, array data set and the user's own code."""
    digest = settings_digests(config, f"{data_checksum}{own_code}" if own_code else data_checksum)[
        0
    ]
    return RUNS / f"{data_prefix(config, data_checksum is not None)}-{model_name}-{digest}"


def data_prefix(config: Config, from_arrays: bool) -> str:
    return "arrays" if from_arrays else re.sub(r"\W+", "_", config.data.name)


def settings_digests(config: Config, data_checksum: str | None = None) -> tuple[str, str]:
    """The end of a default folder's name: as it is now, and as it was in format 1."""
    defaults, now = Config().flatten(), _identity(config)
    # Other data is named by `data.name`, wherever it is kept.
    if config.data.dir and config.data.name in ("folder", "digits"):
        now["data.dir"] = canonical_path(config.data.dir)

    def digest(settings: dict[str, Any]) -> str:
        # Leaving defaults out keeps the name when a later version adds a setting.
        changed = {name: value for name, value in settings.items() if value != defaults[name]}
        text = json.dumps([changed, data_checksum], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:10]

    before = {k: v for k, v in config.flatten().items() if not k.startswith("cluster.")}
    return digest(now), digest(before)


def _identity(config: Config) -> dict[str, Any]:
    """The settings that decide a run's result."""
    settings = {k: v for k, v in config.flatten().items() if not k.startswith(OPERATIONAL)}
    if config.model.weights:
        settings["model.weights"] = canonical_path(config.model.weights)
    if config.data.labels:  # By name, so that it can move with the data, which has a checksum.
        settings["data.labels"] = Path(config.data.labels).name
    return settings


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Reads a run, finished or not, without disturbing it."""

    path: Path

    def __post_init__(self) -> None:
        object.__setattr__(self, "path", Path(self.path).expanduser())

    def record(self) -> dict[str, Any]:
        """The settings, beside `format_version`, `card`, `checksums` and `environment`."""
        if not (self.path / CONFIG).is_file():
            raise InputError(f"{self.path} is not a run folder: it has no {CONFIG}")
        record = read_json(self.path / CONFIG)
        check_format(record, self.path / CONFIG)
        return record

    def config(self) -> Config:
        record = self.record()
        names = {field.name for field in dataclasses.fields(Config)}
        return Config().override({name: record[name] for name in names & record.keys()})

    def data_config(self) -> DataConfig:
        """`config().data`, with the size that starting weights may have chosen."""
        config = self.config()
        if config.model.weights:
            return config.data.override({"image_size": min(self.card().preprocessing.input_size)})
        return config.data

    def card(self) -> Card:
        """Without what it has learned from, which `trained` adds."""
        return Card.from_json(self.record()["card"])

    def has_progress(self) -> bool:
        return (self.path / CONFIG).exists() and any((self.path / n).exists() for n in _PROGRESS)

    def has_checkpoint(self) -> bool:
        return bool(checkpoints.saved_steps(self.path / CHECKPOINTS))

    def differences(
        self,
        config: Config,
        checksums: dict[str, str] | None = None,
        class_names: tuple[str, ...] | None = None,
        own_code: dict[str, str] | None = None,
    ) -> dict[str, tuple[Any, Any]]:
        """The stored and the given value of whatever would give another result."""
        record = self.record()
        stored, wanted = _identity(self.config()), _identity(config)
        if checksums:
            stored |= {f"{split} data": value for split, value in record["checksums"].items()}
            wanted |= {f"{split} data": value for split, value in checksums.items()}
        if class_names:
            pairs = itertools.zip_longest(record["card"]["class_names"], class_names)
            renamed = ((n, pair) for n, pair in enumerate(pairs) if pair[0] != pair[1])
            for number, pair in itertools.islice(renamed, 3):
                stored[f"class {number}"], wanted[f"class {number}"] = map(repr, pair)
        if own_code is not None:
            earlier = record.get("own_code", {})
            # Other versions may trace the same code differently.
            comparable = earlier.get(TRACED_WITH) == own_code.get(TRACED_WITH)
            for part in (earlier.keys() | own_code.keys()) - {TRACED_WITH}:
                if (
                    comparable
                    or part.endswith("variables")
                    or (part in earlier) != (part in own_code)
                ):
                    stored[f"your {part}"], wanted[f"your {part}"] = (
                        earlier.get(part),
                        own_code.get(part),
                    )
        both = {name: (stored.get(name), wanted.get(name)) for name in stored | wanted}
        return {name: (there, now) for name, (there, now) in both.items() if there != now}

    def refuse_if_other(
        self,
        config: Config,
        checksums: dict[str, str] | None = None,
        class_names: tuple[str, ...] | None = None,
        own_code: dict[str, str] | None = None,
    ) -> None:
        differences = [
            f"  {name}: {there} there, {now} now\n"
            for name, (there, now) in self.differences(
                config, checksums, class_names, own_code
            ).items()
        ]
        if differences:
            raise InputError(
                f"{self.path} holds a different run:\n{''.join(differences)}"
                "Choose another --workdir. To continue from this run's weights there, "
                f"add --model.weights {shlex.quote(str(self.path))}"
            )

    def summary(self) -> Summary | None:
        return read_json(self.path / SUMMARY) if (self.path / SUMMARY).exists() else None

    def metrics(self) -> Table:
        return logs.read_rows(self.path / logs.METRICS)

    def gradients(self) -> Table:
        return logs.read_rows(self.path / logs.GRADIENTS)

    def learned(self) -> Learned:
        path = self.path / LEARNED
        if self.record()["format_version"] == 1 and not path.exists():
            return Learned(complete=False, old_run=self.path.resolve())
        try:
            with np.load(path) as file:
                return Learned(file["fingerprints"], bool(file["complete"]))
        except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(
                f"{path}, the run's record of its training images, is missing or damaged: {error}"
            ) from error

    def trained(self, step: int | None = None) -> Trained:
        """The model of a checkpoint, or else the one that the run reports, or would so far."""
        card = self.card()
        if step is not None:
            arrays = checkpoints.restore(self.path / CHECKPOINTS, step).arrays
            variables = Snapshot.from_arrays(arrays).state.candidate
        elif (self.path / WEIGHTS).exists():
            card, variables = read_weights(self.path / WEIGHTS)
            if card.learned.fingerprints.size:  # Weights of format 1 have none.
                return Trained(card, variables)
        else:
            variables = self._latest_variables()
        return Trained(dataclasses.replace(card, learned=self.learned()), variables)

    def _latest_variables(self) -> Variables:
        checkpoint = checkpoints.restore_latest(self.path / CHECKPOINTS, set_damaged_aside=False)
        if checkpoint is None:
            raise InputError(f"{self.path} has no checkpoint yet")
        return Snapshot.from_arrays(checkpoint.arrays).reported()[1]
