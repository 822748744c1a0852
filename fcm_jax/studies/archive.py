"""Keep what a report needs of a run or a study, in a few small files."""

import json
import math
import statistics
from pathlib import Path
from typing import Any

from fcm_jax._io.files import write_json
from fcm_jax._io.tables import Row, Table, save_csv
from fcm_jax.errors import InputError
from fcm_jax.runs import logs
from fcm_jax.runs.folder import CONFIG, SUMMARY, RunFolder
from fcm_jax.runs.outputs import writing_outputs
from fcm_jax.studies.stored import CURVES, MANIFEST, RUNS, diverged_at, read_manifest, stored_runs

POINTS_PER_CURVE = 50
AVERAGED = ("loss", "accuracy", "learning_rate")


def archive(source: str | Path, out: str | Path) -> None:
    """Write the settings, scores and thinned curves of a finished run, or of a study's ended runs.

    Args:
        source: A run folder or a study folder. It is left as it is.
        out: The folder to write. `fcm-jax report` reads it, and a study can go on in it.

    Raises:
        InputError: If nothing in `source` has ended, or `out` holds files that would be lost.
    """
    source = Path(source).expanduser()
    if (source / MANIFEST).exists():
        return _archive_study(source, out)
    run = RunFolder(source)
    record = _without_paths(run.record())
    if run.summary() is None:
        raise InputError(f"{source} has not finished")
    with writing_outputs(out, (CONFIG, SUMMARY, logs.METRICS), "archive") as folder:
        write_json(folder / CONFIG, record)
        write_json(folder / SUMMARY, run.summary())
        (folder / logs.METRICS).write_bytes(logs.encode(thinned(run.metrics())))


def _archive_study(source: Path, out: str | Path) -> None:
    manifest, rows, curves = read_manifest(source), [], []
    for arm in manifest["arms"]:
        for seed, run in stored_runs(source, arm).items():
            if (summary := run.summary()) or diverged_at(run) is not None:
                key, record = {"arm": arm, "seed": seed}, _without_paths(run.record())
                origin = {"commit": record["environment"]["commit"], "record": json.dumps(record)}
                rows.append(key | {"diverged_at": diverged_at(run)} | (summary or {}) | origin)
                curves += [key | point for point in thinned(run.metrics())]
    if not rows:
        raise InputError(f"no run of {source} has ended")
    with writing_outputs(out, (MANIFEST, RUNS, CURVES), "archive") as folder:
        write_json(folder / MANIFEST, manifest | {"archived": True})
        save_csv(folder / RUNS, _with_all_columns(rows))
        save_csv(folder / CURVES, _with_all_columns(curves))


def thinned(rows: Table) -> Table:
    """Means over windows of steps, each under its last step. An evaluation also ends a window."""
    size = math.ceil(rows[-1]["step"] / POINTS_PER_CURVE) if rows else 1
    points: Table = []
    window: Table = []
    for row in rows:
        window.append(row)
        if row["step"] % size == 0 or row is rows[-1] or row.keys() - {"step", *AVERAGED}:
            means = {
                name: statistics.fmean(each[name] for each in window)
                for name in AVERAGED
                if name in row
            }
            points.append(row | {name: float(f"{mean:.4g}") for name, mean in means.items()})
            window = []
    return points


def _without_paths(record: dict[str, Any]) -> dict[str, Any]:
    """Where things lay says nothing about the result."""
    source = record.get("source") and record["source"] | {"path": ""}
    return record | {"workdir": None, "data": record["data"] | {"dir": None}, "source": source}


def _with_all_columns(rows: Table) -> Table:
    names = sorted(dict.fromkeys(name for row in rows for name in row), key="record".__eq__)
    blank: Row = dict.fromkeys(names)
    return [blank | row for row in rows]
