"""What a run folder holds, how it is named, and how to read one."""

import dataclasses
import hashlib
import json
import re
import shlex
from pathlib import Path
from typing import Any

from flax.traverse_util import unflatten_dict

from fcm_jax.config import OPERATIONAL, Config
from fcm_jax.errors import InputError
from fcm_jax.files import check_format, read_json
from fcm_jax.training import checkpoints, logs
from fcm_jax.weights import Card, Trained, read_weights

CONFIG = "config.json"
SUMMARY = "summary.json"
WEIGHTS = "weights.safetensors"
CHECKPOINTS = "checkpoints"
LOCK = ".fcm-jax.lock"
OUR_NAMES = (CONFIG, SUMMARY, WEIGHTS, CHECKPOINTS, logs.METRICS, logs.GRADIENTS, logs.TENSORBOARD)


def default_workdir(config: Config, model_name: str, data_checksum: str | None = None) -> Path:
    """A folder of its own for every set of settings, and for every array data set."""
    defaults = Config().flatten()
    # Leaving defaults out keeps the name when a later version adds a setting.
    changed = {
        name: value
        for name, value in config.flatten().items()
        if value != defaults[name] and not name.startswith("cluster.")
    }
    digest = hashlib.sha256(
        json.dumps([changed, data_checksum], sort_keys=True).encode()
    ).hexdigest()
    data = "arrays" if data_checksum else re.sub(r"\W+", "_", config.data.name)
    return Path("runs") / f"{data}-{model_name}-{digest[:10]}"


@dataclasses.dataclass(frozen=True)
class RunFolder:
    """Reads a run, finished or not, without disturbing it."""

    path: Path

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

    def refuse_if_other(self, config: Config, checksums: dict[str, str] | None = None) -> None:
        """Raise with the differences, if `config` or the data would give another result."""

        def identity(config: Config, checksums: dict[str, str]) -> dict[str, Any]:
            settings = {k: v for k, v in config.flatten().items() if not k.startswith(OPERATIONAL)}
            return settings | {f"{split} data": checksum for split, checksum in checksums.items()}

        stored_checksums = self.record()["checksums"]
        stored = identity(self.config(), stored_checksums)
        wanted = identity(config, checksums or stored_checksums)
        differences = [
            f"  {name}: {stored.get(name)} there, {wanted.get(name)} now\n"
            for name in stored | wanted
            if stored.get(name) != wanted.get(name)
        ]
        if differences:
            raise InputError(
                f"{self.path} holds a different run:\n{''.join(differences)}"
                "Choose another --workdir. To continue from this run's weights there, "
                f"add --model.weights {shlex.quote(str(self.path))}"
            )

    def summary(self) -> dict[str, Any] | None:
        return read_json(self.path / SUMMARY) if (self.path / SUMMARY).exists() else None

    def metrics(self) -> list[logs.Row]:
        return logs.read_rows(self.path / logs.METRICS)

    def gradients(self) -> list[logs.Row]:
        return logs.read_rows(self.path / logs.GRADIENTS)

    def trained(self) -> Trained:
        """The reported model, or for an unfinished run the one that it would report so far."""
        record = self.record()
        if (self.path / WEIGHTS).exists():
            return read_weights(self.path / WEIGHTS)
        checkpoint = checkpoints.restore_latest(self.path / CHECKPOINTS, set_damaged_aside=False)
        if checkpoint is None:
            raise InputError(f"{self.path} has no checkpoint yet")
        tree = unflatten_dict(checkpoint.arrays, sep="/")
        if "best" in tree and tree["best"]["step"] > 0:
            variables = tree["best"]["variables"]
        else:
            variables = tree["state"].get("average") or tree["state"]["variables"]
        return Trained(Card.from_json(record["card"]), variables)
