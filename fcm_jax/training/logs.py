"""The logs of a run. After a resume they still hold each step once."""

import json
import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]

METRICS = "metrics.jsonl"
GRADIENTS = "gradients.jsonl"
TENSORBOARD = "tensorboard"


def read_rows(path: Path) -> list[Row]:
    """The rows of a JSON Lines log, without a last line that is still being written."""
    return [json.loads(line) for line in _lines(path)]


def _lines(path: Path) -> list[bytes]:
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    return [line for line in lines if line.endswith(b"\n")]


class Logs:
    """Opening drops whatever was logged after `resumed_step`, as those steps will run again."""

    def __init__(self, folder: Path, resumed_step: int | None) -> None:
        self._folder = folder
        self._events: Any = None
        for path in filter(Path.exists, (folder / METRICS, folder / GRADIENTS)):
            size = 0
            for line in _lines(path):
                if (
                    resumed_step is None
                    or not line.startswith(b"{")
                    or json.loads(line)["step"] > resumed_step
                ):
                    break
                size += len(line)
            os.truncate(path, size)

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
        with (self._folder / name).open("a", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)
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
