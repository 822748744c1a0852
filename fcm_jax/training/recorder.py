"""The one writer of a run folder. In a cluster, only process 0 touches the disk."""

import dataclasses
import functools
import json
import platform
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from fcm_jax import __version__
from fcm_jax._io.files import FORMAT_VERSION, replacing, write_json
from fcm_jax._io.tables import Row, Table
from fcm_jax.config import Config
from fcm_jax.errors import FcmError, InputError
from fcm_jax.runs import checkpoints, folder
from fcm_jax.runs.card import Card
from fcm_jax.runs.folder import RunFolder, Summary
from fcm_jax.runs.logs import Logs
from fcm_jax.runs.weights import Trained, write_weights
from fcm_jax.runtime.cluster import leader_only
from fcm_jax.runtime.devices import describe_devices


class Recorder(ExitStack):
    """Holds the folder's lock from `claim` until it is closed."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._folder = RunFolder(path)

    @leader_only
    def claim(
        self,
        config: Config,
        card: Card,
        checksums: dict[str, str],
        source: dict[str, str] | None,
        own_code: dict[str, str],
    ) -> Summary | None:
        """Make the folder this run's. Returns the summary, if the run has finished already."""
        self._refuse_foreign_files()
        with self._writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                self.enter_context(filelock.FileLock(self.path / folder.LOCK, timeout=0))
            except filelock.Timeout:
                raise InputError(f"another process is already training in {self.path}") from None
            if self._folder.has_progress():
                self._folder.refuse_if_other(config, checksums, card.class_names, own_code)
                if summary := self._folder.summary():
                    return summary
            else:
                self._write_record(config, card, checksums, source, own_code)
            with replacing(self.path / folder.LEARNED) as temporary, temporary.open("wb") as f:
                np.savez(f, fingerprints=card.learned.fingerprints, complete=card.learned.complete)
        return None

    @leader_only
    def resume(self) -> checkpoints.Checkpoint | None:
        """Open the logs at the latest checkpoint, and return it."""
        checkpoint = checkpoints.restore_latest(
            self.path / folder.CHECKPOINTS, set_damaged_aside=True
        )
        self._logs = Logs(self.path, checkpoint.step if checkpoint else None)
        self.callback(self._close_logs)
        return checkpoint

    @leader_only
    def logged_metrics(self) -> Table:
        return self._folder.metrics()

    @leader_only
    def log_metrics(self, rows: Sequence[Row]) -> None:
        with self._writing():
            self._logs.add_metrics(rows)

    @leader_only
    def log_gradients(self, row: Row) -> None:
        with self._writing():
            self._logs.add_gradients(row)

    @leader_only
    def save(self, checkpoint: checkpoints.Checkpoint, keep: bool) -> None:
        with self._writing():
            checkpoints.save(self.path / folder.CHECKPOINTS, checkpoint, keep)

    @leader_only
    def finish(self, trained: Trained, summary: Summary) -> None:
        """The summary goes last, as it is what marks the run finished."""
        with self._writing():
            write_weights(self.path / folder.WEIGHTS, trained)
            write_json(self.path / folder.SUMMARY, summary)

    def _close_logs(self) -> None:
        with self._writing():
            self._logs.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FcmError(
                f"could not write to {self.path}: {error}\n"
                "Earlier checkpoints are whole. Fix the cause, then run the same command again."
            ) from error

    def _refuse_foreign_files(self) -> None:
        if (self.path / folder.CONFIG).exists():
            self._folder.record()
        elif taken := [name for name in folder.OUR_NAMES if (self.path / name).exists()]:
            raise InputError(
                f"{self.path} is not a run folder, yet it holds {', '.join(taken)}, "
                "which a run would overwrite. Choose another --workdir."
            )

    def _write_record(
        self,
        config: Config,
        card: Card,
        checksums: dict[str, str],
        source: dict[str, str] | None,
        own_code: dict[str, str],
    ) -> None:
        # So that `evaluate` finds the data from any directory.
        paths = {"dir": config.data.dir, "labels": config.data.labels}
        absolute = {key: Path(path).expanduser().absolute() for key, path in paths.items() if path}
        config = config.override({"data": absolute})
        record = {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(config),
            "checksums": checksums,
            "source": source,
            "own_code": own_code,
            "environment": _environment(),
            "card": card.to_json(),
        }
        write_json(self.path / folder.CONFIG, record)


def _environment() -> dict[str, Any]:
    packages = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy", "pillow")
    return {
        "versions": {"fcm-jax": __version__, **{name: metadata.version(name) for name in packages}},
        "commit": _commit(),
        "python": platform.python_version(),
        "platform": platform.platform(),
        "devices": describe_devices(),
    }


@functools.cache
def _commit() -> str | None:
    """Of fcm-jax itself: from its checkout, or from pip's record of an install from git."""
    root = Path(__file__).parents[2]
    try:
        if (root / ".git").exists():
            command = "git describe --always --dirty --abbrev=40 --exclude=*"
            result = subprocess.run(command.split(), cwd=root, capture_output=True, text=True)
            return result.stdout.strip() or None
        origin = json.loads(metadata.distribution("fcm-jax").read_text("direct_url.json") or "{}")
    except OSError, metadata.PackageNotFoundError:
        return None
    return origin.get("vcs_info", {}).get("commit_id")
