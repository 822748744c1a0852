"""The subcommands. They import JAX only after parsing, so that help and typos are quick."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fcm_jax._io.tables import aligned
from fcm_jax.cli import options
from fcm_jax.cli.parsing import parse, take_config
from fcm_jax.config import Config, DataConfig, Experiment, Study, load_config, load_definition
from fcm_jax.errors import InputError

if TYPE_CHECKING:
    from fcm_jax.inference.classifier import Classifier

CONFIG_HELP = "--config FILE, or a shipped config's name, sets the defaults of the options below."


def train(arguments: Sequence[str]) -> None:
    """Train a network, or resume its run."""
    source, arguments = take_config(arguments)
    experiment = _experiment(source)
    before = experiment.config
    config = parse(Config, train, arguments, CONFIG_HELP, default=before)
    if config.epochs == before.epochs and any(a.partition("=")[0] == "--steps" for a in arguments):
        config = config.override({"epochs": None})
    from fcm_jax import training
    from fcm_jax.inference.history import describe_left_out
    from fcm_jax.inference.scoring import describe_balanced
    from fcm_jax.runtime.cluster import join_slurm_step

    join_slurm_step(config.cluster)
    workdir, summary = training.train(
        dataclasses.replace(experiment, config=config), catch_signals=True
    )
    if summary:
        print(
            f"Test accuracy {summary['test_top1']:.2%} on {summary['test_examples']:,} images "
            f"(loss {summary['test_loss']:.4f}), with the weights of step "
            f"{summary['reported_step']:,}. The run is in {workdir}"
        )
        if summary.get("uneven_classes"):
            print(describe_balanced(summary["test_balanced_top1"]))
        if left_out := summary.get("test_left_out"):
            print(describe_left_out(left_out))


def evaluate(arguments: Sequence[str]) -> None:
    """Score a model on its test split, class by class, and draw its mistakes."""
    given = parse(options.Evaluate, evaluate, arguments)
    _require(given.images or not given.labels, "--data.labels needs --images")
    from fcm_jax.inference.stored_data import evaluate_run

    run, images = given.run.expanduser(), None
    if given.images:
        images = DataConfig(
            "folder",
            str(given.images),
            labels=given.labels,
            label_column=given.label_column,
            skip_unreadable=given.skip_unreadable,
        )
    evaluation = evaluate_run(run, images, given.data_dir, _load(given))
    print(aligned(evaluation.class_scores()), "", *evaluation.describe(), sep="\n")
    out = given.out or _unused((run if run.is_dir() else Path()) / "evaluation")
    evaluation.save(out)
    print(f"Tables and pictures are in {out}. Open {out / 'index.html'}")


def predict(arguments: Sequence[str]) -> None:
    """Classify image files."""
    given = parse(options.Predict, predict, arguments)
    _require(given.images, "name at least one image or folder")
    _require(given.top_k >= 1, "--top-k must be at least 1")
    from fcm_jax.cli.predictions import print_predictions

    print_predictions(_load(given), given.images, given.format, given.top_k)


def explain(arguments: Sequence[str]) -> None:
    """Draw which pixels and which layers an answer came from."""
    given = parse(options.Explain, explain, arguments)
    _require(given.images, "name at least one image or folder")
    from fcm_jax.cli.predictions import image_paths, refuse_unreadable
    from fcm_jax.inference.explanation import write_explanations

    paths = image_paths(given.images)
    answers = write_explanations(_load(given), paths, given.out, given.label)
    print(aligned(answers), f"Wrote {given.out / 'index.html'}", sep="\n")
    refuse_unreadable(len(paths) - len(answers), len(paths))


def export(arguments: Sequence[str]) -> None:
    """Write a model as safetensors, ONNX or StableHLO."""
    given = parse(options.Export, export, arguments)
    from fcm_jax.inference.export import export as write

    classifier = _load(given)
    write(classifier, given.format, given.out, half=given.half)
    print(f"Wrote {given.out}")
    if given.format != "safetensors":
        shape = ", ".join(map(str, classifier.preprocessing.image_shape))
        print(
            f"It maps uint8 images (batch, {shape}) to {len(classifier.class_names)} probabilities."
        )


def gradflow(arguments: Sequence[str]) -> None:
    """Measure and draw how gradient flows through runs, or through a config's networks."""
    source, arguments = take_config(arguments)
    experiment = _experiment(source)
    default = options.Gradflow(settings=experiment.config)
    given = parse(options.Gradflow, gradflow, arguments, CONFIG_HELP, default=default)
    _require(
        min(given.examples, given.test_examples) >= 2,
        "--examples and --test-examples must be at least 2",
    )
    _require(min(given.batches, given.seeds) >= 1, "--batches and --seeds must be at least 1")
    from fcm_jax.studies.gradflow import gradflow as write

    configured = source or given.settings.override({"data.dir": None}) != Config()
    page = write(
        given.runs,
        given.out,
        dataclasses.replace(experiment, config=given.settings)
        if configured or not given.runs
        else None,
        batches=given.batches,
        seeds=given.seeds,
        format=given.format,
        batch_size=given.examples,
        test_examples=given.test_examples,
        data_dir=given.settings.data.dir,
    )
    print(f"Wrote {page}")


def study(arguments: Sequence[str]) -> None:
    """Train several arms with several seeds, and compare them."""
    given = parse(options.RunStudy, study, arguments)
    definition = load_definition(given.config, Study)
    if given.seeds is not None:
        definition = dataclasses.replace(definition, seeds=given.seeds)
    from fcm_jax.runtime.cluster import join_slurm_step
    from fcm_jax.studies.arms import collect
    from fcm_jax.studies.report import readable, results_table
    from fcm_jax.studies.study import run_study

    if not given.alone:
        join_slurm_step(Experiment.of(next(iter(definition.arms.values()))).config.cluster)
    changes = {"steps": given.steps, "data.dir": given.data_dir}
    overrides = {name: value for name, value in changes.items() if value is not None}
    run_study(definition, given.workdir, overrides, given.shard, given.shards, catch_signals=True)
    print(f"\n{aligned(readable(results_table(collect([given.workdir]))))}")


def report(arguments: Sequence[str]) -> None:
    """Turn runs and studies into tables and curves, beside the paper's figures."""
    given = parse(options.Report, report, arguments)
    _require(given.runs, "name at least one run or study folder")
    from fcm_jax.studies.report import report as write

    print(f"Wrote {write(given.runs, given.out, given.format)}")


def archive(arguments: Sequence[str]) -> None:
    """Keep a run's or a study's settings, scores and curves in a few small files."""
    given = parse(options.Archive, archive, arguments)
    from fcm_jax.studies.archive import archive as write

    write(given.source, given.out)
    print(f"Wrote {given.out}")


def models(arguments: Sequence[str]) -> None:
    """List the networks with their parameters and FLOPs."""
    parse(options.Models, models, arguments)
    from fcm_jax.models.sizes import model_table
    from fcm_jax.runtime import backend

    backend.start()
    print(aligned(model_table()))


def _experiment(source: str | None) -> Experiment:
    return Experiment.of(load_config(source) if source else Config())


def _load(
    given: options.Evaluate | options.Predict | options.Explain | options.Export,
) -> Classifier:
    from fcm_jax.inference.classifier import load
    from fcm_jax.runtime import backend

    backend.start()
    return load(given.run, model=_experiment(given.config).model, step=given.step)


def _require(holds: object, message: str) -> None:
    if not holds:
        raise InputError(message)


def _unused(path: Path) -> Path:
    numbered = (path.with_name(f"{path.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([path], numbered) if not path.exists())


COMMANDS: dict[str, Callable[[Sequence[str]], None]] = {
    command.__name__: command
    for command in (
        train,
        evaluate,
        predict,
        explain,
        export,
        gradflow,
        study,
        report,
        archive,
        models,
    )
}
