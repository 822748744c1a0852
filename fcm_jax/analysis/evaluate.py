"""Score a classifier on labelled images, and show where it goes wrong."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy.special import softmax

from fcm_jax.analysis.plots import text
from fcm_jax.classifier import Classifier
from fcm_jax.console import track
from fcm_jax.data import Split
from fcm_jax.files import write_json
from fcm_jax.tables import Table, save_csv
from fcm_jax.training.evaluation import Score, score

MAX_LABELLED_CLASSES = 100
MISTAKES_SHOWN = 24


@dataclass(frozen=True)
class Evaluation:
    class_names: list[str]
    split: Split
    logits: np.ndarray

    @property
    def score(self) -> Score:
        return score(self.logits, self.split.labels)

    def summary(self) -> dict[str, float]:
        """Top-5 is left out where it could not be anything but 1."""
        return {
            k: v
            for k, v in self.score._asdict().items()
            if k != "top5" or len(self.class_names) > 5
        }

    def confusion(self) -> np.ndarray:
        """Counts, with true classes down the rows and predicted ones across."""
        counts = np.zeros((len(self.class_names),) * 2, np.int32)
        np.add.at(counts, (self.split.labels, self.logits.argmax(1)), 1)
        return counts

    def per_class(self) -> Table:
        confusion = self.confusion()
        counts = zip(
            self.class_names, confusion.sum(1).tolist(), confusion.diagonal().tolist(), strict=True
        )
        return [
            {"class": name, "examples": total, "accuracy": right / total if total else None}
            for name, total, right in counts
        ]

    def confusion_figure(self) -> Figure:
        counts, classes = self.confusion(), len(self.class_names)
        side = min(max(6.5, 0.16 * classes + 3), 20)
        figure = Figure((side + 1, side), dpi=110, layout="compressed")
        axes = figure.subplots()
        shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        figure.colorbar(
            axes.imshow(shares, cmap="Blues", vmin=0, vmax=1),
            label="Share of the true class",
            shrink=0.7,
        )
        axes.set(xlabel="Predicted class", ylabel="True class")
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
        guesses, confidence = (
            self.logits.argmax(1),
            softmax(self.logits.astype(np.float64), axis=1).max(1),
        )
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

    def save(self, out: Path) -> None:
        write_json(out / "evaluation.json", self.summary())
        save_csv(out / "per_class.csv", self.per_class())
        self.confusion_figure().savefig(out / "confusion.png")
        self.mistakes_figure().savefig(out / "mistakes.png")


def evaluate(classifier: Classifier, split: Split) -> Evaluation:
    """`split.labels` index the classifier's `class_names`."""
    batches = classifier.logits_by_batch(split.images)
    count = -(-len(split) // classifier.batch_size(len(split)))
    logits = np.concatenate(list(track(batches, "Evaluating batches", count)))
    return Evaluation(classifier.class_names, split, logits)


def _short(name: str) -> str:
    return text(name if len(name) <= 22 else f"{name[:21]}…")
