"""Run every arm of a study with every seed."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fcm_jax._io.console import say, warn
from fcm_jax._io.files import FORMAT_VERSION, write_json
from fcm_jax.config import Config, Experiment, Study
from fcm_jax.errors import DivergedError, InputError
from fcm_jax.runs.outputs import refuse_run_files
from fcm_jax.studies.stored import (
    DIVERGED,
    MANIFEST,
    ArchivedRun,
    diverged,
    read_manifest,
    run_path,
    stored_runs,
)
from fcm_jax.training import train


def run_study(
    study: Study,
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    shard: int = 0,
    shards: int = 1,
    *,
    catch_signals: bool = False,
) -> None:
    """Train what is left of share `shard` out of `shards`. `overrides` apply to every arm."""
    if not 0 <= shard < shards:
        raise InputError(f"shard must be from 0 to {shards - 1}, not {shard}")
    workdir = Path(workdir).expanduser()
    configs = {
        name: Experiment.of(arm).override(overrides or {}) for name, arm in study.arms.items()
    }
    for name, config in configs.items():
        refuse_run_files(workdir / name)
        _refuse_other_settings(workdir, name, config.config)
    _extend_manifest(workdir, study)

    # An arm's seeds run one after another, in one share, so that they reuse its compilation.
    jobs = [(name, seed) for name in study.arms for seed in study.seeds]
    share = jobs[shard * len(jobs) // shards : (shard + 1) * len(jobs) // shards]
    for number, (name, seed) in enumerate(share, 1):
        path = run_path(workdir, name, seed)
        config = configs[name].override({"seed": seed, "workdir": path})
        earlier = stored_runs(workdir, name).get(seed)
        if earlier and (isinstance(earlier, ArchivedRun) or diverged(earlier)):
            continue
        say(f"\nRun {number} of {len(share)}: {name}, seed {seed}")
        try:
            if summary := train(config, catch_signals=catch_signals).summary:
                say(f"Test accuracy {summary['test_top1']:.2%}")
        except DivergedError as error:
            warn(str(error))
            write_json(path / DIVERGED, {"step": error.step})


def _refuse_other_settings(workdir: Path, arm: str, config: Config) -> None:
    for run in stored_runs(workdir, arm).values():
        differences = [
            f"  {name}: {there} there, {now} now\n"
            for name, (there, now) in run.differences(config).items()
            if name != "seed"
        ]
        if differences and (run.has_progress() or diverged(run)):
            raise InputError(
                f"{run.path} ran with other settings than arm {arm} has now:\n"
                f"{''.join(differences)}Rename the arm, or choose another --workdir."
            )


def _extend_manifest(workdir: Path, study: Study) -> None:
    """Earlier seeds, and earlier arms that have runs, stay in the study."""
    manifest: dict[str, Any] = {"arms": [], "baselines": {}, "seeds": []}
    if os.path.lexists(workdir / MANIFEST):
        manifest = read_manifest(workdir)
    kept = [arm for arm in manifest["arms"] if arm not in study.arms and stored_runs(workdir, arm)]
    baselines = {arm: other for arm, other in manifest["baselines"].items() if arm in kept}
    manifest |= {
        "format_version": FORMAT_VERSION,
        "arms": [*study.arms, *kept],
        "baselines": baselines | study.baselines,
        "seeds": sorted({*manifest["seeds"], *study.seeds}),
    }
    write_json(workdir / MANIFEST, manifest)
