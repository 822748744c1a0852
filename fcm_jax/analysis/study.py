"""Run every arm of a study with every seed."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fcm_jax.config import Study
from fcm_jax.console import say, warn
from fcm_jax.errors import DivergedError, InputError
from fcm_jax.files import FORMAT_VERSION, check_format, read_json, write_json
from fcm_jax.training import RunFolder, train

MANIFEST = "study.json"
DIVERGED = "diverged.json"


def run_path(workdir: Path, arm: str, seed: int) -> Path:
    return workdir / arm / f"seed{seed}"


def read_manifest(workdir: Path) -> dict[str, Any]:
    manifest = read_json(workdir / MANIFEST)
    check_format(manifest, workdir / MANIFEST)
    return manifest


def run_study(
    study: Study,
    workdir: str | Path,
    overrides: Mapping[str, Any] | None = None,
    shard: int = 0,
    shards: int = 1,
) -> None:
    """Train what is left of share `shard` out of `shards`. `overrides` apply to every arm."""
    if not 0 <= shard < shards:
        raise InputError(f"shard must be from 0 to {shards - 1}, not {shard}")
    workdir = Path(workdir).expanduser()
    configs = {name: config.override(overrides or {}) for name, config in study.arms.items()}
    workdir.mkdir(parents=True, exist_ok=True)
    if (workdir / MANIFEST).exists():
        read_manifest(workdir)
    manifest = {"arms": list(study.arms), "baselines": study.baselines, "seeds": study.seeds}
    write_json(workdir / MANIFEST, {"format_version": FORMAT_VERSION, **manifest})

    # An arm's seeds run one after another, in one share, so that they reuse its compilation.
    jobs = [(name, seed) for name in study.arms for seed in study.seeds]
    share = jobs[shard * len(jobs) // shards : (shard + 1) * len(jobs) // shards]
    for number, (name, seed) in enumerate(share, 1):
        path = run_path(workdir, name, seed)
        config = configs[name].override({"seed": seed, "workdir": path})
        if (path / DIVERGED).exists():
            RunFolder(path).refuse_if_other(config)
            continue
        say(f"\nRun {number} of {len(share)}: {name}, seed {seed}")
        try:
            if summary := train(config).summary:
                say(f"Test accuracy {summary['test_top1']:.2%}")
        except DivergedError as error:
            warn(str(error))
            write_json(path / DIVERGED, {"step": error.step})
