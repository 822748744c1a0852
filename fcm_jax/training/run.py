"""One training run, from its config to its summary."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import optax

from fcm_jax._io.console import say, warn
from fcm_jax.config import Config, Experiment
from fcm_jax.config.experiment import Callback, Loss, Transform
from fcm_jax.data import Dataset
from fcm_jax.data.fingerprints import Learned
from fcm_jax.inference import history
from fcm_jax.inference.scoring import is_uneven
from fcm_jax.models.network import count_parameters
from fcm_jax.runs.folder import RunFolder, Summary, default_workdir
from fcm_jax.runs.weights import Trained
from fcm_jax.runtime import backend, cluster, devices
from fcm_jax.training import own_code
from fcm_jax.training.loop import Outcome, run_loop
from fcm_jax.training.messages import announce, warn_of_missed_classes
from fcm_jax.training.plan import Plan, make_plan
from fcm_jax.training.recorder import Recorder
from fcm_jax.training.resuming import Earlier, agree_on, describe_source, find_earlier


class Result(NamedTuple):
    """`summary` is the content of summary.json. It is None in all but a cluster's process 0."""

    workdir: Path
    summary: Summary | None


def train(
    config: Config | Experiment | None = None,
    dataset: Dataset | None = None,
    *,
    model: nn.Module | None = None,
    optimizer: optax.GradientTransformation | None = None,
    loss: Loss | None = None,
    transform: Transform | None = None,
    callbacks: Sequence[Callback] | None = None,
    catch_signals: bool = False,
) -> Result:
    """Train the run that `config` describes, or resume it, or report it if it has finished.

    Args:
        config: The settings. The defaults train FCM-ResNet-20 on the built-in digits.
        dataset: Takes the place of the source in `config.data`; see `Dataset.from_arrays`.
        model: A linen module, called as `model(images, train=...)` for logits. It may use dropout.
        optimizer: Takes the place of the rule, the rate and the schedule in `config.optimizer`.
        loss: `loss(logits, targets)` gives one value for each image. Targets are probabilities.
        transform: `transform(key, images, targets)` gives new images and targets. It runs in the
            compiled step, after the augmentation.
        callbacks: Each is called with an `Event` after every step, or as often as its attribute
            `every` says. A true result ends the run there.
        catch_signals: On Ctrl-C, SIGTERM or SIGHUP, save before stopping, as the command line does.

    Returns:
        The run folder, and the content of its summary.json.

    Raises:
        InputError: If a setting, the data or your code cannot be used, or the folder holds
            another run.
        DivergedError: If the loss or a weight stops being finite.
        FcmError: If memory or the disk runs out.

    Examples:
        >>> import tempfile
        >>> with tempfile.TemporaryDirectory() as folder:  # doctest: +ELLIPSIS
        ...     config = Config(workdir=folder).override({"model.units": (1, 1, 1)})
        ...     _, summary = train(config, callbacks=[lambda event: event.step == 3])
        Model: ...
        >>> summary["steps"]
        3
    """
    parts = {
        "model": model,
        "optimizer": optimizer,
        "loss": loss,
        "transform": transform,
        "callbacks": callbacks,
    }
    given: dict[str, Any] = {name: part for name, part in parts.items() if part is not None}
    experiment = dataclasses.replace(Experiment.of(config or Config()), **given)
    return _train(experiment, dataset, catch_signals)


def _train(experiment: Experiment, dataset: Dataset | None, catch_signals: bool) -> Result:
    config = experiment.config
    cluster.join(config.cluster)
    backend.start()
    cluster.require_alike(_shared_settings(config))
    _prepare_kernels()
    with devices.explaining_out_of_memory():
        earlier = find_earlier(experiment, dataset)
        plan = make_plan(experiment, dataset, earlier)
        recipe, checksums = plan.recipe(), plan.dataset.checksums()
        code = own_code.describe(plan)
        workdir = (
            earlier.path if earlier else _new_workdir(plan, checksums if dataset else None, code)
        )
        weights, scored = config.model.weights, plan
        source = describe_source(weights, plan.source) if weights and plan.source else None
        cluster.require_alike(
            {
                "the data": checksums,
                "the classes": plan.card.class_names,
                "the starting weights": source and source["checksum"],
                "your own code": code,
            }
        )
        if earlier:
            config = config.override({"model.weights": earlier.weights})
        if not (earlier and earlier.finished):
            before = agree_on(lambda: _learned_before(plan, dataset, earlier))
            scored = _without_leaks(plan, plan.dataset.train.as_learned() | before)

        with Recorder(workdir) as recorder:
            summary = recorder.claim(config, scored.card, checksums, source, code)
            if cluster.largest(summary is not None)[0]:
                say(f"{workdir} has already finished.")
                if summary and not summary.get("test_trusted", weights is None):
                    warn(f"its score may include training images; see fcm-jax evaluate {workdir}")
                return Result(workdir, summary)
            announce(plan, scored, recipe, workdir)
            outcome = run_loop(scored, recipe, recorder, catch_signals)
            summary = _summary(scored, outcome, len(plan.dataset.test) - len(scored.dataset.test))
            recorder.finish(Trained(scored.card, outcome.snapshot.reported()[1]), summary)
    warn_of_missed_classes(scored, outcome.test)
    if not summary["test_trusted"]:
        warn(history.UNTRUSTED)
    return Result(workdir, summary if cluster.is_leader() else None)


def _shared_settings(config: Config) -> dict[str, object]:
    """Paths may differ among hosts. What is in the files is compared once they are read."""
    local = ("workdir", "data.dir", "data.labels", "model.weights", "cluster.")
    return {name: value for name, value in config.flatten().items() if not name.startswith(local)}


def _new_workdir(plan: Plan, array_checksums: dict[str, str] | None, code: dict[str, str]) -> Path:
    if plan.config.workdir:
        return Path(plan.config.workdir).expanduser()
    name = plan.card.name_by_depth() + ("_altered" if plan.card.alterations() else "")
    return default_workdir(
        plan.config, name, str(array_checksums) if array_checksums else None, code
    )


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


def _summary(plan: Plan, outcome: Outcome, left_out: int) -> Summary:
    state, best = outcome.snapshot
    return {
        "steps": int(state.step),
        "reported_step": outcome.snapshot.reported()[0],
        "validation_top1": None if best is None else float(str(best.top1)),
        **{f"test_{name}": value for name, value in outcome.test.score()._asdict().items()},
        "uneven_classes": any(is_uneven(split.labels) for split in plan.dataset.splits().values()),
        "test_left_out": left_out,
        "test_trusted": plan.card.learned.complete,
        "parameters": count_parameters(state.variables),
        "compile_seconds": outcome.compile_seconds,
        "seconds_per_step": outcome.seconds_per_step,
        "devices": devices.describe_devices(plan.batch_size),
    }


def _prepare_kernels() -> None:
    if jax.default_backend() == "cpu":
        from fcm_jax.ops.cpu import machine_code

        machine_code.prepare()
