"""The figures of an evaluation and of an explanation."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fcm_jax._io.figures import COLOURS, text

if TYPE_CHECKING:
    from fcm_jax.inference.evaluation import Evaluation
    from fcm_jax.inference.explanation import Explanation

MAX_LABELLED_CLASSES = 100
MAX_DRAWN_CLASSES = 500
MAX_LABELLED_LAYERS = 60
MISTAKES_SHOWN = 24
PICTURES_IN_A_ROW = 6
NAME_LENGTH = 24


def confusion(evaluation: Evaluation) -> Figure:
    classes = len(evaluation.class_names)
    group = -(-classes // MAX_DRAWN_CLASSES)
    counts, end = evaluation.confusion(group), -(-classes // group) * group - 0.5
    side = min(max(6.5, 0.16 * classes + 3), 20)
    figure = Figure((side + 1, side), dpi=110, layout="compressed")
    axes = figure.subplots()
    shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
    figure.colorbar(
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, extent=(-0.5, end, end, -0.5)),
        label="Share of the true class",
        shrink=0.7,
    )
    grouped = f", in groups of {group}" if group > 1 else ""
    axes.set(xlabel=f"Predicted class{grouped}", ylabel=f"True class{grouped}")
    if classes <= MAX_LABELLED_CLASSES:
        names = [_short(name) for name in evaluation.class_names]
        axes.set_xticks(range(classes), names, rotation=90)
        axes.set_yticks(range(classes), names)
    if classes <= 20:
        for row, column in zip(*np.nonzero(counts), strict=True):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=colour, size=8
            )
    return figure


def mistakes(evaluation: Evaluation) -> Figure:
    wrong, split, outcomes = evaluation.mistakes(), evaluation.split, evaluation.outcomes
    worst = wrong[:MISTAKES_SHOWN]
    rows = max(1, -(-len(worst) // PICTURES_IN_A_ROW))
    figure = Figure((11, 2.3 * rows + 0.4), dpi=110, layout="constrained")
    title = f"The {len(worst)} most confident of {len(wrong):,} mistakes"
    figure.suptitle(title if len(wrong) else "No mistakes")
    for index, (row, image) in enumerate(zip(worst, split.images[worst], strict=True), 1):
        axes = figure.add_subplot(rows, PICTURES_IN_A_ROW, index)
        _show(axes, image)
        labels = split.labels[row], outcomes.guesses[row]
        truth, guess = (_short(evaluation.class_names[label]) for label in labels)
        axes.set_title(f"is {truth}\nsaid {guess} ({outcomes.confidences[row]:.0%})", size=9)
        axes.set_xlabel(_short(evaluation.name_of(row), keep_end=True), size=8)
    return figure


def explanation(explained: Explanation) -> Figure:
    stages = explained.stages()
    figure = Figure((max(9, 2.4 * (len(stages) + 1)), 6.6), dpi=100, layout="constrained")
    figure.suptitle(
        f"{_short(explained.class_name)}: {explained.probability:.1%}, "
        f"from a logit of {explained.logit:.2f}"
    )
    above, below = figure.subfigures(2, squeeze=False, height_ratios=(1, 1.15))[:, 0]
    photo, *panels = above.subplots(1, len(stages) + 1, squeeze=False)[0]
    _show(photo, explained.image)
    photo.set_title("What the network saw", size=9)
    for axes, (layers, shares) in zip(panels, stages.items(), strict=True):
        _heat_map(axes, explained.image, shares, explained.strides[layers[0]], layers)
    _score_by_depth(below.subplots(), explained)
    return figure


def _heat_map(
    axes: Axes, image: np.ndarray, shares: np.ndarray, stride: int, layers: Sequence[str]
) -> None:
    """A pixel that the head passes over has no share, so each that it reads fills its gap."""
    _show(axes, image.mean(2, keepdims=True))
    read, (height, width) = shares[::stride, ::stride], image.shape[:2]
    limit = np.abs(read).max() or 1
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    axes.imshow(read, cmap="RdBu_r", vmin=-limit, vmax=limit, alpha=0.7, extent=extent)
    size = "x".join(map(str, shares.shape)) + (f", read at stride {stride}" if stride > 1 else "")
    axes.set_title(f"{size}: {shares.sum():+.2f}", size=9)
    axes.set_xlabel("\nto ".join(map(_short, dict.fromkeys((layers[0], layers[-1])))), size=8)


def _score_by_depth(axes: Axes, explained: Explanation) -> None:
    names, shares, sums = map(np.array, zip(*map(dict.values, explained.by_depth()), strict=True))
    places, colours = np.arange(len(names)), np.where(shares > 0, COLOURS[1], COLOURS[0])
    axes.bar(places, shares, color=colours)
    axes.plot(places, sums, ".-", color="black", lw=1, label="Sum so far")
    every = -(-len(names) // MAX_LABELLED_LAYERS)
    axes.set_xticks(places[::every], map(_short, names[::every]), rotation=90, size=7)
    axes.set(ylabel="Share of the logit", xlim=(-1, len(names)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.25)
    axes.legend()


def _show(axes: Axes, image: np.ndarray) -> None:
    axes.imshow(image if image.shape[2] == 3 else image[..., 0], cmap="gray", vmin=0, vmax=255)
    axes.set(xticks=[], yticks=[], frame_on=False)


def _short(name: str, keep_end: bool = False) -> str:
    if len(name) > NAME_LENGTH:
        name = f"…{name[1 - NAME_LENGTH :]}" if keep_end else f"{name[: NAME_LENGTH - 1]}…"
    return text(name)
