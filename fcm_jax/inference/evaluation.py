"""Score a classifier on labelled images, and show where it goes wrong."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fcm_jax._io.console import track, warn
from fcm_jax._io.figures import text
from fcm_jax._io.files import write_json
from fcm_jax._io.tables import Table, save_csv
from fcm_jax.data import Split
from fcm_jax.errors import InputError
from fcm_jax.inference import history
from fcm_jax.inference.classifier import Classifier
from fcm_jax.inference.scoring import Outcomes, Score, judge
from fcm_jax.runs.outputs import writing_outputs

MAX_LABELLED_CLASSES = 100
MAX_DRAWN_CLASSES = 500
MISTAKES_SHOWN = 24
FILES = ("evaluation.json", "per_class.csv", "confusion.png", "mistakes.png")


@dataclass(frozen=True)
class Evaluation:
    """`split` is what was scored. `left_out` more images were not, as they were trained on."""

    class_names: list[str]
    split: Split
    outcomes: Outcomes
    left_out: int = 0
    trusted: bool = True

    @property
    def score(self) -> Score:
        return self.outcomes.score()

    def summary(self) -> dict[str, float]:
        """Top-5 is left out where it could not be anything but 1."""
        scores = self.score._asdict()
        if len(self.class_names) <= 5:
            del scores["top5"]
        return scores | {"left_out": self.left_out, "trusted": self.trusted}

    def confusion(self, group: int = 1) -> np.ndarray:
        """Counts, with true classes down the rows and predicted ones across, `group` to a cell."""
        counts = np.zeros((-(-len(self.class_names) // group),) * 2, np.int32)
        np.add.at(counts, (self.split.labels // group, self.outcomes.guesses // group), 1)
        return counts

    def per_class(self) -> Table:
        labels, classes = self.split.labels, len(self.class_names)
        totals, rights = (
            np.bincount(chosen, minlength=classes).tolist()
            for chosen in (labels, labels[self.outcomes.guesses == labels])
        )
        counts = zip(self.class_names, totals, rights, strict=True)
        return [
            {"class": name, "examples": total, "accuracy": right / total if total else None}
            for name, total, right in counts
        ]

    def confusion_figure(self) -> Figure:
        classes = len(self.class_names)
        group = -(-classes // MAX_DRAWN_CLASSES)
        counts, end = self.confusion(group), -(-classes // group) * group - 0.5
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
            names = [_short(name) for name in self.class_names]
            axes.set_xticks(range(classes), names, rotation=90)
            axes.set_yticks(range(classes), names)
        if classes <= 20:
            for row, column in zip(*np.nonzero(counts), strict=True):
                colour = "white" if shares[row, column] > 0.5 else "black"
                axes.text(
                    column, row, counts[row, column], ha="center", va="center", color=colour, size=8
                )
        return figure

    def mistakes_figure(self) -> Figure:
        guesses, confidence = self.outcomes.guesses, self.outcomes.confidences
        wrong = np.flatnonzero(guesses != self.split.labels)
        worst = wrong[np.argsort(-confidence[wrong], kind="stable")][:MISTAKES_SHOWN]
        rows = max(1, -(-len(worst) // 6))
        figure = Figure((11, 2.1 * rows + 0.4), dpi=110, layout="constrained")
        title = f"The {len(worst)} most confident of {len(wrong):,} mistakes"
        figure.suptitle(title if len(wrong) else "No mistakes")
        for index, (row, image) in enumerate(zip(worst, self.split.images[worst], strict=True), 1):
            axes = figure.add_subplot(rows, 6, index)
            axes.imshow(
                image if image.shape[2] == 3 else image[..., 0], cmap="gray", vmin=0, vmax=255
            )
            truth, guess = (
                _short(self.class_names[k]) for k in (self.split.labels[row], guesses[row])
            )
            axes.set_title(f"is {truth}\nsaid {guess} ({confidence[row]:.0%})", size=9)
            axes.set_axis_off()
        return figure

    def save(self, out: str | Path) -> None:
        with writing_outputs(out, FILES, "evaluation") as folder:
            summary, table, confusion, mistakes = (folder / name for name in FILES)
            write_json(summary, self.summary())
            save_csv(table, self.per_class())
            self.confusion_figure().savefig(confusion)
            self.mistakes_figure().savefig(mistakes)


def evaluate(classifier: Classifier, split: Split) -> Evaluation:
    """Score a classifier on labelled images, leaving out those that it was trained on.

    Args:
        classifier: From `fcm_jax.load`.
        split: Such as `dataset.test`. Its labels index the classifier's `class_names`.

    Returns:
        The scores, with tables and figures on demand.

    Raises:
        InputError: If the labels do not fit, or the classifier has learned every image.

    Examples:
        >>> import fcm_jax
        >>> strokes = np.zeros((2, 28, 28, 1), np.uint8)
        >>> strokes[:, 4:24, 13:16] = 255
        >>> evaluate(fcm_jax.load("mnist_fcm56"), Split(strokes, np.array([1, 7]))).score.top1
        0.5
    """
    names = classifier.class_names
    if not len(split) or len(split.images) != len(split):
        raise InputError(f"cannot score {len(split.images)} images with {len(split)} labels")
    if not 0 <= split.labels.min() <= split.labels.max() < len(names):
        raise InputError(
            f"labels must run from 0 to {len(names) - 1}, "
            f"not from {split.labels.min()} to {split.labels.max()}"
        )
    learned = history.recover(classifier.card.learned)
    scored = history.unseen(split, learned, "given")
    batches = classifier.logits_by_batch(scored.images)
    count = -(-len(scored) // classifier.batch_size(len(scored)))
    outcomes = judge(track(batches, "Evaluating batches", count), scored.labels)
    if not learned.complete:
        warn(history.UNTRUSTED)
    return Evaluation(names, scored, outcomes, len(split) - len(scored), learned.complete)


def _short(name: str) -> str:
    return text(name if len(name) <= 22 else f"{name[:21]}…")
