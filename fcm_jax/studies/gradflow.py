"""The gradient-flow report: every measurement, for some runs or for a config's three networks."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fcm_jax._io.console import track, warn
from fcm_jax._io.page import Section, write_page
from fcm_jax._io.tables import Table, save_csv
from fcm_jax.analysis import plots
from fcm_jax.analysis.comparison import calibrate, matched_networks
from fcm_jax.analysis.gradients import layer_gradients
from fcm_jax.analysis.lesions import lesions, tap_shares
from fcm_jax.analysis.signals import signal_propagation
from fcm_jax.config import Config
from fcm_jax.data import Dataset, Split
from fcm_jax.inference import history
from fcm_jax.inference.loading import load_trained
from fcm_jax.inference.stored_data import data_of
from fcm_jax.models import ResNet
from fcm_jax.models.types import Variables
from fcm_jax.runs.card import Card
from fcm_jax.runs.folder import RunFolder
from fcm_jax.runs.outputs import writing_outputs
from fcm_jax.studies.names import short_names
from fcm_jax.training.plan import make_plan

# File name, heading, explanation, and the measurement that it draws.
FIGURES: list[tuple[str, str, str, str, Callable[[Any], Any]]] = [
    (
        "gradient_by_depth",
        "Gradient against depth",
        "Summing many taps scales every gradient at once, so the lower row divides by the gradient "
        "at the pooled features.",
        "layers",
        plots.gradient_by_depth,
    ),
    (
        "direct_and_indirect",
        "Direct and indirect gradient",
        "The direct part reaches the loss through no further conv layer: by the layer's own tap, "
        "and along the shortcuts.",
        "layers",
        plots.direct_and_indirect,
    ),
    (
        "gradient_history",
        "Gradient during training",
        "Logged with --log-gradients-every.",
        "history",
        plots.gradient_history,
    ),
    (
        "signal_propagation",
        "Signal propagation",
        "Channel statistics at each unit's output and at the end of its branch.",
        "signals",
        plots.signal_propagation,
    ),
    (
        "tap_shares",
        "Which taps the logits listen to",
        "The shares add up to 100%. A negative one pulls against the rest.",
        "tap_shares",
        plots.tap_shares,
    ),
    (
        "lesions",
        "Lesions",
        "Test accuracy with one part removed. Restoring the mean logits separates the information "
        "that is lost from the bias that removal causes.",
        "lesions",
        plots.lesions,
    ),
]
FILES = (
    "index.html",
    *(f"{name}.png" for name, *_ in FIGURES),
    *dict.fromkeys(f"{kind}.csv" for *_, kind, _ in FIGURES),
)


@dataclass(frozen=True)
class Subject:
    card: Card
    variables: Variables
    dataset: Dataset
    trained: bool
    history: Table = dataclasses.field(default_factory=list)
    left_out: int = 0


def gradflow(
    runs: Sequence[str | Path],
    out: str | Path,
    config: Config | None = None,
    *,
    batch_size: int = 64,
    test_examples: int = 512,
    data_dir: str | None = None,
) -> Path:
    """Write CSV tables, PNG figures and a page that holds them all, and return the page's path.

    `config` adds its plain, residual and FCM networks at initialisation.
    """
    out = Path(out).expanduser()
    with writing_outputs(out, FILES, "gradient-flow report") as folder:
        subjects = {} if config is None else _at_initialisation(config)
        for name, path in short_names(runs).items() if runs else ():
            subjects[f"{name} (run)" if name in subjects else name] = _trained(path, data_dir)
        _write(subjects, folder, batch_size, test_examples)
    return out / "index.html"


def _trained(path: Path, data_dir: str | None) -> Subject:
    card, variables = load_trained(path)
    dataset = data_of(path, card, data_dir)
    learned = history.recover(card.learned, data_dir)
    if not learned.complete:
        warn(f"{path}: {history.UNTRUSTED}")
    test = history.unseen(dataset.test, learned, "test")
    log = RunFolder(path).gradients() if path.is_dir() else []
    left_out = len(dataset.test) - len(test)
    return Subject(card, variables, dataclasses.replace(dataset, test=test), True, log, left_out)


def _write(subjects: dict[str, Subject], out: Path, batch_size: int, test_examples: int) -> None:
    measured: dict[str, dict[str, Table]] = {}
    for name, subject in track(subjects.items(), "Measuring networks", len(subjects)):
        for kind, table in _measure(subject, batch_size, test_examples).items():
            measured.setdefault(kind, {})[name] = table

    sections, shown = [], set()
    for name, title, text, kind, draw in FIGURES:
        if kind in measured:
            rows = None if kind in shown else _long_form(kind, measured[kind])
            if rows:
                save_csv(out / f"{kind}.csv", rows)
            shown.add(kind)
            sections.append(
                Section(
                    name, title, text, draw(measured[kind]), None if kind == "history" else rows
                )
            )
    states = (
        f"{name} ({'trained' if s.trained else 'at initialisation'}"
        + (f"; without {s.left_out:,} test images that it was trained on)" if s.left_out else ")")
        for name, s in subjects.items()
    )
    introduction = (
        f"Networks: {', '.join(states)}. Gradients are of the mean cross-entropy on one batch of "
        f"at most {batch_size} training images, with BatchNorm in training mode. Shares and "
        f"lesions use at most {test_examples} test images."
    )
    write_page(out / "index.html", "Gradient flow", introduction, sections)


def _at_initialisation(config: Config) -> dict[str, Subject]:
    plan = make_plan(config)
    models = {plan.card.label: plan.card.model}
    if isinstance(plan.card.model, ResNet) and plan.source is None:
        models = dict(matched_networks(plan.card.model))
    plans = {
        name: dataclasses.replace(plan, card=dataclasses.replace(plan.card, model=model))
        for name, model in models.items()
    }
    return {
        name: Subject(p.card, p.initial_variables(), p.dataset, False) for name, p in plans.items()
    }


def _measure(subject: Subject, batch_size: int, test_examples: int) -> dict[str, Table]:
    model, variables = subject.card.model, subject.variables
    images, labels = _sample(subject.card, subject.dataset.train, batch_size)
    tables = {
        "layers": layer_gradients(model, variables, images, labels),
        "history": subject.history,
    }
    if isinstance(model, ResNet):
        tables["signals"] = signal_propagation(model, variables, images)
        test = _sample(subject.card, subject.dataset.test, test_examples)
        if model.head != "last":
            ready = variables if subject.trained else calibrate(model, variables, images)
            tables["tap_shares"] = tap_shares(model, ready, test[0])
        if subject.trained:
            tables["lesions"] = lesions(model, variables, *test)
    return {kind: table for kind, table in tables.items() if table}


def _sample(card: Card, split: Split, count: int) -> tuple[Any, Any]:
    """The same images for every network that shares the split."""
    rows = np.random.RandomState(0).permutation(len(split))[:count]
    return card.preprocessing(split.images[rows]), split.labels[rows]


def _long_form(kind: str, tables: dict[str, Table]) -> Table:
    if kind == "history":
        return [
            {
                "network": name,
                "step": row["step"],
                "layer": layer,
                "weight_rms": row["weight_rms"][layer],
                "weight_grad_rms": size,
            }
            for name, log in tables.items()
            for row in log
            for layer, size in row["weight_grad_rms"].items()
        ]
    return [{"network": name, **row} for name, table in tables.items() for row in table]
