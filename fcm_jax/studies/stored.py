"""Read a study's folder: its manifest, its run folders, and the runs that its tables stand for."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fcm_jax._io.files import check_format, read_json
from fcm_jax._io.tables import Row, Table
from fcm_jax.errors import InputError
from fcm_jax.runs.folder import CONFIG, RunFolder, Summary

MANIFEST = "study.json"
DIVERGED = "diverged.json"
RUNS, CURVES = "runs.csv", "curves.csv"
NOT_SUMMARY = ("arm", "seed", "commit", "diverged_at", "record")
_TEXT = ("arm", "commit", "devices")


@dataclass(frozen=True, eq=False)
class ArchivedRun(RunFolder):
    """An ended run of which only a row of `RUNS` and some of `CURVES` are kept."""

    row: Row
    curve: Table

    def record(self) -> dict[str, Any]:
        check_format(self.row["record"], self.path.parents[1] / RUNS)
        return self.row["record"]

    def has_progress(self) -> bool:
        return True

    def summary(self) -> Summary | None:
        summary = {name: value for name, value in self.row.items() if name not in NOT_SUMMARY}
        return {"validation_top1": None, **summary} if summary else None

    def metrics(self) -> Table:
        return self.curve


def run_path(workdir: Path, arm: str, seed: int) -> Path:
    return workdir / arm / f"seed{seed}"


def read_manifest(workdir: Path) -> dict[str, Any]:
    manifest = read_json(workdir / MANIFEST)
    check_format(manifest, workdir / MANIFEST)
    if not {"arms", "baselines", "seeds"} <= manifest.keys():
        raise InputError(f"{workdir / MANIFEST} was not written by fcm-jax: it lists no study")
    return manifest


def stored_runs(workdir: Path, arm: str) -> dict[int, RunFolder]:
    """Every seed that is there, whichever command ran it."""
    runs: dict[int, RunFolder] = {}
    if (workdir / MANIFEST).exists() and read_manifest(workdir).get("archived"):
        curves = _read_rows(workdir / CURVES, arm)
        for row in _read_rows(workdir / RUNS, arm):
            curve = [point for point in curves if point["seed"] == row["seed"]]
            runs[row["seed"]] = ArchivedRun(run_path(workdir, arm, row["seed"]), row, curve)
    for path in (workdir / arm).glob("seed*"):
        if path.name[4:].isdecimal() and (path / CONFIG).exists():
            runs[int(path.name[4:])] = RunFolder(path)
    return dict(sorted(runs.items()))


def diverged_at(run: RunFolder) -> int | None:
    if isinstance(run, ArchivedRun):
        return run.row.get("diverged_at")
    return read_json(run.path / DIVERGED)["step"] if (run.path / DIVERGED).exists() else None


def diverged(run: RunFolder) -> bool:
    return diverged_at(run) is not None


def _read_rows(path: Path, arm: str) -> Table:
    """Without their empty cells."""

    def parse(name: str, cell: str) -> object:
        return cell if name in _TEXT else json.loads(cell if name == "record" else cell.lower())

    csv.field_size_limit(max(csv.field_size_limit(), path.stat().st_size))
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            rows = [row for row in csv.DictReader(file) if row["arm"] == arm]
        return [{name: parse(name, cell) for name, cell in row.items() if cell} for row in rows]
    except (KeyError, ValueError, csv.Error) as error:
        raise InputError(f"{path} is not as `fcm-jax archive` wrote it: {error!r}") from error
