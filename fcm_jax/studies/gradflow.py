"""The gradient-flow report: every measurement, for some runs or for a config's three networks."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fcm_jax._io.console import track
from fcm_jax._io.page import FIGURE_FORMATS, FigureFormat, Section, write_page
from fcm_jax._io.tables import Table, averaged, save_csv
from fcm_jax.analysis import plots
from fcm_jax.analysis.comparison import calibrate
from fcm_jax.analysis.gradients import layer_gradients
from fcm_jax.analysis.lesions import lesions, tap_shares
from fcm_jax.analysis.signals import signal_propagation
from fcm_jax.config import Config, Experiment
from fcm_jax.data import Split
from fcm_jax.models import Network, ResNet
from fcm_jax.models.any_backbone import WithFCMHead
from fcm_jax.models.types import Images, Labels
from fcm_jax.runs.card import Card
from fcm_jax.runs.outputs import writing_outputs
from fcm_jax.runtime import backend
from fcm_jax.studies.subjects import Sample, at_initialisation, stored, trained
from fcm_jax.training.gradient_log import LOGGED

# File name, heading, explanation, and the measurement that it draws.
FIGURES: list[tuple[str, str, str, str, Callable[[plots.Tables], Figure]]] = [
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
        "The direct and indirect parts by layer and step, as --log-gradients-every logged them. "
        "Grey is exactly zero.",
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
    *(f"{name}.{kind}" for name, *_ in FIGURES for kind in FIGURE_FORMATS),
    *dict.fromkeys(f"{kind}.csv" for *_, kind, _ in FIGURES),
)


def gradflow(
    runs: Sequence[str | Path],
    out: str | Path,
    config: Config | Experiment | None = None,
    *,
    batch_size: int = 64,
    batches: int = 3,
    seeds: int = 3,
    test_examples: int = 512,
    data_dir: str | None = None,
    format: FigureFormat = "png",
) -> Path:
    """Write CSV tables, figures and a page that holds them all, and return the page's path.

    `config` adds its matched networks at initialisation, and supplies a module that a run needs.
    """
    backend.start()
    out, experiment = Path(out).expanduser(), config and Experiment.of(config)
    with writing_outputs(out, FILES, "gradient-flow report") as folder:
        networks = at_initialisation(experiment, seeds) if experiment else {}
        for name, paths in stored(runs):
            samples = [
                trained(path, data_dir, experiment.model if experiment else None) for path in paths
            ]
            networks[f"{name} (run)" if name in networks else name] = samples
        _write(networks, folder, batch_size, batches, test_examples, format)
    return out / "index.html"


def _write(
    networks: dict[str, list[Sample]],
    out: Path,
    batch_size: int,
    batches: int,
    test_examples: int,
    format: FigureFormat,
) -> None:
    measured: dict[str, dict[str, Table]] = {}
    for name, samples in track(networks.items(), "Measuring networks", len(networks)):
        for sample in samples:
            for kind, table in _measure(sample, batch_size, batches, test_examples).items():
                measured.setdefault(kind, {}).setdefault(name, []).extend(table)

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
        for name, (s, *_) in networks.items()
    )
    introduction = (
        f"Networks: {', '.join(states)}. Gradients are of the mean cross-entropy on "
        f"{batches} batches of "
        f"at most {batch_size} training images, with BatchNorm in training mode. Shares and "
        f"lesions use at most {test_examples} test images. Tables and lines give the mean over "
        "seeds and batches, and bands their range. Dashed lines divide the stages."
    )
    write_page(out / "index.html", "Gradient flow", introduction, sections, format)


def _measure(sample: Sample, batch_size: int, batches: int, test_examples: int) -> dict[str, Table]:
    model, variables, train = sample.card.model, sample.variables, sample.dataset.train
    count = max(1, min(batches, len(train) // batch_size))
    inputs = [_batch(sample.card, train, batch_size, index) for index in range(count)]
    tables = {
        "layers": [row for batch in inputs for row in layer_gradients(model, variables, *batch)],
        "history": sample.history,
    }
    if isinstance(model, ResNet):
        tables["signals"] = [
            row for x, _ in inputs for row in signal_propagation(model, variables, x)
        ]
    if isinstance(model, Network | WithFCMHead):
        test = _batch(sample.card, sample.dataset.test, test_examples, 0)
        if model.head != "last" and len(test[0]) > 1:
            ready = variables if sample.trained else calibrate(model, variables, inputs[0][0])
            tables["tap_shares"] = tap_shares(model, ready, test[0])
        if sample.trained and (isinstance(model, ResNet) or model.head != "last"):
            tables["lesions"] = lesions(model, variables, *test)
    return {kind: table for kind, table in tables.items() if table}


def _batch(card: Card, split: Split, size: int, index: int) -> tuple[Images, Labels]:
    """The same images for every network that shares the split."""
    rows = np.random.RandomState(0).permutation(len(split))[index * size :][:size]
    return card.preprocessing(split.images[rows]), split.labels[rows]


def _long_form(kind: str, tables: dict[str, Table]) -> Table:
    rows = [{"network": name, **row} for name, table in tables.items() for row in table]
    if kind == "history":
        logged = [name for name in LOGGED if all(name in row for row in rows)]
        rows = [
            {"network": row["network"], "step": row["step"], "layer": layer}
            | {name: row[name][layer] for name in logged}
            for row in rows
            for layer in row["weight_rms"]
        ]
    return averaged(rows)
