"""One training run, from its config to its summary."""

import time
from pathlib import Path
from typing import Any, NamedTuple

import jax

from fcm_jax.config import Config
from fcm_jax.console import say
from fcm_jax.data import Dataset
from fcm_jax.process import return_freed_memory
from fcm_jax.training import cluster, devices
from fcm_jax.training.loop import Loop
from fcm_jax.training.plan import Plan, make_plan
from fcm_jax.training.recorder import Recorder
from fcm_jax.training.run_folder import default_workdir
from fcm_jax.weights import Trained, count_parameters


class Result(NamedTuple):
    """`summary` is the content of summary.json. It is None in all but a cluster's process 0."""

    workdir: Path
    summary: dict[str, Any] | None


def train(config: Config | None = None, dataset: Dataset | None = None) -> Result:
    """Train, or resume, or report the run that `config` describes.

    `dataset`, such as `Dataset.from_arrays(...)`, takes the place of the source in `config.data`.
    """
    config = config or Config()
    cluster.join(config.cluster)
    with devices.explaining_out_of_memory():
        plan = make_plan(config, dataset)
        recipe = plan.recipe()
        checksums = {name: split.checksum() for name, split in plan.dataset.splits().items()}
        if config.workdir:
            workdir = Path(config.workdir).expanduser()
        else:
            workdir = default_workdir(
                config, plan.card.name, None if dataset is None else str(checksums)
            )

        with Recorder(workdir) as recorder:
            summary = recorder.claim(config, plan.card, checksums)
            if cluster.largest(summary is not None)[0]:
                say(f"{workdir} has already finished.")
                return Result(workdir, summary)
            _announce(plan, recipe.model.dtype, workdir)
            summary = _complete(Loop(plan, recipe, recorder))
    return Result(workdir, summary if cluster.is_leader() else None)


def _announce(plan: Plan, dtype: Any, workdir: Path) -> None:
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in plan.dataset.splits().items())
    size = "x".join(map(str, plan.card.preprocessing.input_shape))
    say(f"Model:   {plan.card.name}, head {plan.card.model.head}")
    say(f"Data:    {sizes} images in {len(plan.card.class_names)} classes, fed as {size}")
    say(f"Devices: {devices.describe_devices()}, {dtype}")
    say(f"Folder:  {workdir}")


def _complete(loop: Loop) -> dict[str, Any]:
    start = time.perf_counter()
    feed = loop.compile()
    compile_seconds = time.perf_counter() - start
    say(f"Compiled in {compile_seconds:.1f} s.")
    return_freed_memory()
    devices.check_memory(feed.program)
    loop.run(feed)

    best = loop.best
    variables = jax.device_get(loop.state.reported) if best is None else best.variables
    test = loop.score(variables, loop.plan.dataset.test)
    summary = {
        "steps": loop.step,
        "reported_step": loop.step if best is None else int(best.step),
        "validation_top1": None if best is None else float(str(best.top1)),
        **{f"test_{name}": value for name, value in test._asdict().items()},
        "parameters": count_parameters(variables),
        "compile_seconds": compile_seconds,
        "seconds_per_step": loop.seconds_per_step,
        "devices": devices.describe_devices(),
    }
    loop.recorder.finish(Trained(loop.plan.card, variables), summary)
    return summary
