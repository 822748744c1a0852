"""The logs of a run. After a resume they still hold each step once."""

import json
import os
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fcm_jax._io.files import replacing
from fcm_jax._io.tables import Row

METRICS = "metrics.jsonl"
GRADIENTS = "gradients.jsonl"
TENSORBOARD = "tensorboard"


def read_rows(path: Path) -> list[Row]:
    """The rows of a JSON Lines log, without any that are torn or still being written."""
    lines = path.read_bytes().splitlines() if path.exists() else []
    return [row for line in lines if (row := _parse(line))]


def _parse(line: bytes) -> Row | None:
    try:
        # A torn row has no line end, so a whole one may follow it on the same line.
        row = json.loads(line[max(line.rfind(b'{"step"'), 0) :].decode())
    except ValueError:
        return None
    return row if isinstance(row, dict) and isinstance(row.get("step"), int) else None


def encode(rows: Iterable[Row]) -> bytes:
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def _rewind(path: Path, step: int) -> None:
    kept = encode(row for row in read_rows(path) if row["step"] <= step)
    if path.read_bytes().startswith(kept):
        os.truncate(path, len(kept))  # This needs no room on the disk.
    else:
        with replacing(path) as temporary:
            temporary.write_bytes(kept)


class Logs:
    """Opening drops torn rows, and those after `resumed_step`, as these steps will run again."""

    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        self._folder = folder
        self._events: Any = None
        for path in filter(Path.exists, (folder / METRICS, folder / GRADIENTS)):
            _rewind(path, -1 if resumed_step is None else resumed_step)

    def add_metrics(self, rows: Sequence[Row]) -> None:
        if self._events is None:
            self._restart_tensorboard()
        self._append(METRICS, rows)
        self._add_events(rows)

    def add_gradients(self, row: Row) -> None:
        self._append(GRADIENTS, [row])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def _append(self, name: str, rows: Sequence[Row]) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(encode(rows))
            file.flush()
            os.fsync(file.fileno())  # A checkpoint must never be ahead of the logs.

    def _restart_tensorboard(self) -> None:
        """An event file cannot be cut at a step, so it is rebuilt from the metrics. SummaryWriter
        is not used because its background thread would swallow a full disk."""
        from tensorboardX.record_writer import RecordWriter

        (self._folder / TENSORBOARD).mkdir(exist_ok=True)
        self._events = RecordWriter(
            str(self._folder.absolute() / TENSORBOARD / "events.out.tfevents.0")
        )
        self._add_events(read_rows(self._folder / METRICS))

    def _add_events(self, rows: Sequence[Row]) -> None:
        from tensorboardX.proto.event_pb2 import Event

        for row in rows:
            values = [{"tag": tag, "simple_value": row[tag]} for tag in row if tag != "step"]
            event = Event(step=row["step"], wall_time=time.time(), summary={"value": values})
            self._events.write(event.SerializeToString())
        self._events.flush()
