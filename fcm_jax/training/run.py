"""One training run, from its config to its summary."""

import dataclasses
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fcm_jax.config import Config
from fcm_jax.console import say, warn
from fcm_jax.data import Dataset
from fcm_jax.data.fingerprints import Learned
from fcm_jax.tables import cell_text
from fcm_jax.training import cluster, devices, history
from fcm_jax.training.loop import Loop
from fcm_jax.training.plan import Plan, make_plan
from fcm_jax.training.recorder import Recorder
from fcm_jax.training.resuming import Earlier, agree_on, describe_source, find_earlier
from fcm_jax.training.run_folder import RunFolder, default_workdir
from fcm_jax.weights import Trained, count_parameters

CLASSES_SHOWN = 20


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
        earlier = find_earlier(config, dataset)
        plan = make_plan(config, dataset, earlier)
        recipe, checksums = plan.recipe(), plan.dataset.checksums()
        workdir = earlier.path if earlier else _new_workdir(plan, checksums if dataset else None)
        weights, scored = config.model.weights, plan
        source = describe_source(weights, plan.source) if weights and plan.source else None
        if earlier:
            config = config.override({"model.weights": earlier.weights})
        if not (earlier and earlier.finished):
            before = agree_on(lambda: _learned_before(plan, dataset, earlier))
            scored = _without_leaks(plan, plan.dataset.train.as_learned() | before)

        with Recorder(workdir) as recorder:
            summary = recorder.claim(config, scored.card, checksums, source)
            if cluster.largest(summary is not None)[0]:
                say(f"{workdir} has already finished.")
                if summary and not summary.get("test_trusted", weights is None):
                    warn(f"its score may include training images; see fcm-jax evaluate {workdir}")
                return Result(workdir, summary)
            _announce(plan, scored, recipe.model.dtype, workdir)
            devices.prepare()
            left_out = len(plan.dataset.test) - len(scored.dataset.test)
            summary = _complete(Loop(scored, recipe, recorder), left_out)
    return Result(workdir, summary if cluster.is_leader() else None)


def _new_workdir(plan: Plan, array_checksums: dict[str, str] | None) -> Path:
    if plan.config.workdir:
        return Path(plan.config.workdir).expanduser()
    name = plan.card.name_by_depth() + ("_altered" if plan.card.alterations() else "")
    return default_workdir(plan.config, name, str(array_checksums) if array_checksums else None)


def _learned_before(plan: Plan, given: Dataset | None, earlier: Earlier | None) -> Learned:
    """What the run's starting weights were trained on."""
    config = plan.config
    if plan.source:
        return history.recover(plan.source.card.learned, config.data.dir, given)
    if not (earlier and config.model.weights):
        return Learned()
    stored = RunFolder(earlier.path).learned()
    if stored.old_run:
        return history.inherited(config.model, config.data.dir, given)
    return stored


def _without_leaks(plan: Plan, learned: Learned) -> Plan:
    dataset = plan.dataset
    if plan.card.preprocessing.decoding.format1:
        # Such a run must be able to finish, and to compare with its earlier validation scores.
        test = dataset.test.without(learned)
        dataset = dataclasses.replace(dataset, test=test if len(test) else dataset.test)
        learned = learned | Learned(complete=len(test) > 0)
    else:
        test, validation = history.unseen(dataset.test, learned, "test"), dataset.validation
        validation = validation and history.unseen(validation, learned, "validation")
        dataset = dataclasses.replace(dataset, test=test, validation=validation)
    card = dataclasses.replace(plan.card, learned=learned)
    return dataclasses.replace(plan, dataset=dataset, card=card)


def _announce(plan: Plan, scored: Plan, dtype: Any, workdir: Path) -> None:
    card, splits = plan.card, scored.dataset.splits()
    sizes = ", ".join(f"{len(split):,} {name}" for name, split in splits.items())
    size = "x".join(map(str, card.preprocessing.input_shape))
    say(
        f"Model:   {card.label}"
        + ("" if "head" in card.alterations() else f", head {card.model.head}")
    )
    say(f"Data:    {sizes} images in {len(card.class_names):,} classes, fed as {size}")
    for name, split in plan.dataset.splits().items():
        if count := len(split) - len(splits[name]):
            say(f"         {history.describe_left_out(count, name)}")
    if levels := card.preprocessing.decoding.levels:
        say(f"         Images with more than 8 bits are scaled from {levels[0]} to {levels[1]}.")
    _announce_classes(scored.dataset)
    say(f"Devices: {devices.describe_devices()}, {dtype}")
    say(f"Folder:  {workdir}")


def _announce_classes(dataset: Dataset) -> None:
    names, splits = dataset.class_names, dataset.splits()
    counts = np.stack([np.bincount(s.labels, minlength=len(names)) for s in splits.values()], 1)
    shown = [
        f"{cell_text(name)} ({'/'.join(map(str, row))})"
        for name, row in zip(names[:CLASSES_SHOWN], counts, strict=False)
    ]
    if (rest := counts[CLASSES_SHOWN:, 0]).size:
        shown.append(f"and {len(rest):,} more, with {rest.min()} to {rest.max()} to train on")
    say(f"Classes: {', '.join(shown)} [{'/'.join(splits)}]")
    if empty := [cell_text(names[number]) for number in np.flatnonzero(counts[:, 0] == 0)]:
        some = ", ".join(empty[:CLASSES_SHOWN])
        warn(f"no training images in {len(empty):,} of the classes: {some}")


def _complete(loop: Loop, left_out: int) -> dict[str, Any]:
    start = time.perf_counter()
    feed = loop.compile()
    compile_seconds = time.perf_counter() - start
    say(f"Compiled in {compile_seconds:.1f} s.")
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
        "test_left_out": left_out,
        "test_trusted": loop.plan.card.learned.complete,
        "parameters": count_parameters(variables),
        "compile_seconds": compile_seconds,
        "seconds_per_step": loop.seconds_per_step,
        "devices": devices.describe_devices(),
    }
    loop.recorder.finish(Trained(loop.plan.card, variables), summary)
    if not summary["test_trusted"]:
        warn(history.UNTRUSTED)
    return summary
