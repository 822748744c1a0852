"""Gather stored runs into arms, whose scores may be averaged."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fcm_jax.config.settings import OPERATIONAL
from fcm_jax.runs.folder import TRACED_WITH, RunFolder
from fcm_jax.studies.names import short_names
from fcm_jax.studies.stored import MANIFEST, diverged, read_manifest, stored_runs


@dataclass(frozen=True)
class Arm:
    """Runs that differ only in their seed."""

    runs: dict[int, RunFolder] = field(default_factory=dict)
    baseline: str | None = None

    def scores(self, metric: str) -> dict[int, float]:
        """In percent, by seed. Unfinished runs have none."""
        scores = {}
        for seed, run in self.runs.items():
            if (summary := run.summary()) and summary[metric] is not None:
                scores[seed] = 100 * summary[metric]
            elif diverged(run):
                guesses = 5 if metric.endswith("top5") else 1
                scores[seed] = 100 * min(1, guesses / len(run.record()["card"]["class_names"]))
        return scores


def collect(paths: Sequence[str | Path]) -> dict[str, Arm]:
    """A study folder gives its arms, and a run folder an arm of one run."""
    arms: dict[str, Arm] = {}
    for name, path in short_names(paths).items():
        if (path / MANIFEST).exists():
            arms |= _study_arms(path, f"{name}/" if len(paths) > 1 else "")
        else:
            arms[name] = Arm({RunFolder(path).config().seed: RunFolder(path)})
    return arms


def _study_arms(workdir: Path, prefix: str) -> dict[str, Arm]:
    manifest = read_manifest(workdir)
    parts = {arm: _divide(prefix + arm, stored_runs(workdir, arm)) for arm in manifest["arms"]}
    return {
        name: replace(part, baseline=_partner(part, parts.get(manifest["baselines"].get(arm), {})))
        for arm in parts
        for name, part in parts[arm].items()
    }


def _divide(name: str, runs: dict[int, RunFolder]) -> dict[str, Arm]:
    """Seeds that ran with different settings or data go apart, named by what differs."""
    conditions = [_conditions(run) for run in runs.values()]
    keys = dict.fromkeys(key for condition in conditions for key in condition)
    varying = [key for key in keys if len({condition.get(key) for condition in conditions}) > 1]
    parts: dict[str, Arm] = {}
    for (seed, run), condition in zip(runs.items(), conditions, strict=True):
        differences = ", ".join(f"{key} {condition.get(key)}" for key in varying)
        part = parts.setdefault(f"{name} ({differences})" if varying else name, Arm())
        part.runs[seed] = run
    return parts or {name: Arm()}


def _conditions(run: RunFolder) -> dict[str, Any]:
    """All that decides a run's result, but for the seed."""
    record, settings = run.record(), run.config().flatten()
    if source := record.get("source"):  # The same path may have held other weights.
        settings["model.weights"] = source["checksum"][:8]
    shared = {k: v for k, v in settings.items() if k != "seed" and not k.startswith(OPERATIONAL)}
    shared |= {
        f"your {part}": digest[:8]
        for part, digest in record.get("own_code", {}).items()
        if part != TRACED_WITH
    }
    return shared | {f"{split} data": value[:8] for split, value in record["checksums"].items()}


def _partner(arm: Arm, baselines: dict[str, Arm]) -> str | None:
    """Of a divided baseline, the one part that has seeds in common with `arm`."""
    paired = [name for name, other in baselines.items() if arm.runs.keys() & other.runs.keys()]
    names = paired or list(baselines)
    return names[0] if len(names) == 1 else None
