"""Tables and curves for runs and studies, beside the paper's figures."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fcm_jax._io import figures
from fcm_jax._io.page import FIGURE_FORMATS, FigureFormat, Section, write_page
from fcm_jax._io.tables import Row, Table, markdown, save_csv
from fcm_jax.runs.outputs import writing_outputs
from fcm_jax.studies.arms import Arm, collect
from fcm_jax.studies.paper import paper_result
from fcm_jax.studies.statistics import paired_difference
from fcm_jax.studies.stored import diverged

FILES = ("report.md", "results.csv", *(f"curves.{kind}" for kind in FIGURE_FORMATS), "index.html")
POINTS_PER_CURVE = 100
EXPLANATION = (
    "Accuracies are in percent: the mean over n runs, with the standard deviation between them. A "
    "diverged run counts at chance. A difference is to the arm's baseline, paired by seed, with "
    "its 95% interval. The paper's figure is for the same data set and network, "
    "under its own recipe. An untrusted run may have been tested on images that it learned from."
)


def results_table(arms: dict[str, Arm]) -> Table:
    """Columns that no arm has a value for are left out."""
    rows = [_row(name, arm, arms) for name, arm in arms.items()]
    used = [name for name in rows[0] if any(row[name] not in (None, "") for row in rows)]
    return [{name: row[name] for name in used} for row in rows]


def readable(table: Table) -> Table:
    def cell(name: str, value: object) -> object:
        if not isinstance(value, float):
            return value
        return f"{value:+.2f}" if name in ("difference", "low", "high") else f"{value:.2f}"

    return [{name: cell(name, value) for name, value in row.items()} for row in table]


def report(paths: Sequence[str | Path], out: str | Path, format: FigureFormat = "png") -> Path:
    """Write report.md, results.csv, curves.png and index.html, and return the last one's path."""
    arms = collect(paths)
    with writing_outputs(out, FILES, "report") as folder:
        _write_report(arms, folder, format)
    return Path(out).expanduser() / "index.html"


def _write_report(arms: dict[str, Arm], out: Path, format: FigureFormat) -> None:
    table = results_table(arms)
    save_csv(out / "results.csv", table)
    curves = "Means over the runs that did not diverge, and over windows of steps."
    sections = [
        Section("results", "Results", EXPLANATION, table=readable(table), folded=False),
        Section("curves", "Curves", curves, curves_figure(arms)),
    ]
    write_page(out / "index.html", "Training report", "", sections, format)
    parts = (
        "# Training report\n",
        markdown(readable(table)),
        f"{EXPLANATION}\n",
        "![Curves](curves.png)\n",
    )
    text = "\n".join(parts)
    (out / "report.md").write_text(text, encoding="utf-8", errors="backslashreplace")


def curves_figure(arms: dict[str, Arm]) -> Figure:
    logs = {
        name: [run.metrics() for run in arm.runs.values() if not diverged(run)]
        for name, arm in arms.items()
    }
    logged = {key for runs in logs.values() for rows in runs for row in rows for key in row}
    metrics = {"loss": "Training loss", "accuracy": "Training accuracy"}
    metrics |= {
        f"{s}_top1": f"{s.capitalize()} accuracy"
        for s in ("validation", "test")
        if f"{s}_top1" in logged
    }
    figure, panels = figures.new_panels(len(metrics), 2)
    for axes, (metric, label) in zip(panels, metrics.items(), strict=True):
        for index, runs in enumerate(logs.values()):
            marker = "." if metric.endswith("top1") else ""  # Evaluations may be few.
            axes.plot(*_mean_curve(runs, metric), marker=marker, **figures.line_style(index))
        axes.set(xlabel="Step", ylabel=label)
        if metric == "loss":
            figures.log_scale(axes)
        axes.set_xlim(panels[0].get_xlim())
    figures.add_legend(figure, panels[0], list(arms))
    return figure


def _mean_curve(runs: list[Table], metric: str) -> np.ndarray:
    points = np.array(
        [(row["step"], row[metric]) for rows in runs for row in rows if metric in row]
    )
    if not points.size:
        return np.empty((2, 0))
    windows = (points[:, 0] - 1) // math.ceil(points[:, 0].max() / POINTS_PER_CURVE)
    return np.array([points[windows == window].mean(0) for window in np.unique(windows)]).T


def _row(name: str, arm: Arm, arms: dict[str, Arm]) -> Row:
    def mean(metric: str) -> float | None:
        return float(np.mean(values)) if (values := list(arm.scores(metric).values())) else None

    scores = arm.scores("test_top1")
    first = next(iter(arm.runs.values()), None)
    config = first and first.config()
    difference = (
        paired_difference(scores, arms[arm.baseline].scores("test_top1")) if arm.baseline else None
    )
    ends = [None if math.isnan(end) else end for end in difference] if difference else [None] * 3
    summaries = [run.summary() or {} for run in arm.runs.values()]
    validated = any(summary.get("validation_top1") is not None for summary in summaries)
    # Format 1 did not record this, and its fine-tuning could leak.
    from_scratch = not (config and config.model.weights)
    untrusted = sum(not s.get("test_trusted", from_scratch) for s in summaries if s)
    return {
        "name": name,
        "data": config and config.data.name,
        "steps": max((s["steps"] for s in summaries if s), default=config and config.steps),
        "n": len(scores),
        "diverged": sum(map(diverged, arm.runs.values())),
        "unfinished": len(arm.runs) - len(scores) or None,
        "untrusted": untrusted or None,
        "validation": mean("validation_top1") if validated else None,
        "top1": mean("test_top1"),
        "sd": float(np.std(list(scores.values()), ddof=1)) if len(scores) > 1 else None,
        "top5": mean("test_top5"),
        "baseline": arm.baseline,
        **dict(zip(("difference", "low", "high"), ends, strict=True)),
        "paper": first and paper_result(first),
    }
