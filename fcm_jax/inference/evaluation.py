"""Score a classifier on labelled images, and show where it goes wrong."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from fcm_jax._io.console import track, warn
from fcm_jax._io.files import write_json
from fcm_jax._io.page import Section, write_page
from fcm_jax._io.tables import Row, Table, save_csv
from fcm_jax.data import Split
from fcm_jax.errors import InputError
from fcm_jax.inference import history, pictures
from fcm_jax.inference.classifier import Classifier
from fcm_jax.inference.scoring import Outcomes, Score, describe_balanced, is_uneven, judge
from fcm_jax.runs.outputs import writing_outputs

ROWS_ON_THE_PAGE = 2000
FILES = (
    "evaluation.json",
    "per_class.csv",
    "images.csv",
    "confusion.csv",
    "confusion.png",
    "mistakes.png",
    "index.html",
)


@dataclass(frozen=True)
class Evaluation:
    """`split` is what was scored. `left_out` more images were not, as they were trained on.

    `rows` says where each scored image was in the split that was given.
    """

    class_names: list[str]
    split: Split
    outcomes: Outcomes
    left_out: int = 0
    trusted: bool = True
    rows: np.ndarray | None = None

    @property
    def score(self) -> Score:
        return self.outcomes.score()

    def summary(self) -> dict[str, float]:
        """Top-5 is left out where it could not be anything but 1."""
        scores = self.score._asdict()
        if len(self.class_names) <= 5:
            del scores["top5"]
        return scores | {"left_out": self.left_out, "trusted": self.trusted}

    def describe(self) -> list[str]:
        """The sentences of `summary` that apply."""
        score = self.score
        top5 = f", top-5 {score.top5:.2%}" if "top5" in self.summary() else ""
        lines = [
            f"Top-1 {score.top1:.2%}{top5}, loss {score.loss:.4f} on {score.examples:,} images"
        ]
        if self.left_out:
            lines.append(history.describe_left_out(self.left_out))
        if is_uneven(self.split.labels):
            lines.append(describe_balanced(score.balanced_top1))
        return lines

    def confusion(self, group: int = 1) -> np.ndarray:
        """Counts, with true classes down the rows and predicted ones across, `group` to a cell."""
        counts = np.zeros((-(-len(self.class_names) // group),) * 2, np.int32)
        np.add.at(counts, (self.split.labels // group, self.outcomes.guesses // group), 1)
        return counts

    def confusion_counts(self) -> Table:
        """A row for each pair of a true and a predicted class that occurs."""
        pairs = np.stack([self.split.labels, self.outcomes.guesses], axis=1)
        pairs, counts = np.unique(pairs, axis=0, return_counts=True)
        return [
            {"label": self.class_names[label], "predicted": self.class_names[guess], "count": count}
            for (label, guess), count in zip(pairs, counts.tolist(), strict=True)
        ]

    def per_class(self) -> Table:
        """A class's accuracy is its recall. A share of no images is None."""
        labels, guesses = self.split.labels, self.outcomes.guesses
        counts = (
            np.bincount(chosen, minlength=len(self.class_names)).tolist()
            for chosen in (labels, guesses, labels[guesses == labels])
        )
        return [
            {
                "class": name,
                "examples": total,
                "accuracy": right / total if total else None,
                "precision": right / guessed if guessed else None,
                "recall": right / total if total else None,
                "f1": 2 * right / (total + guessed) if total + guessed else None,
            }
            for name, total, guessed, right in zip(self.class_names, *counts, strict=True)
        ]

    def class_scores(self) -> Table:
        """`per_class` for reading, without the column that repeats the recall."""
        return [{k: v for k, v in row.items() if k != "accuracy"} for row in self.per_class()]

    def per_image(self) -> Table:
        """Images that are not files have their `row` in place of a `path`."""
        return list(map(self._image_row, range(len(self.split))))

    def mistakes(self) -> np.ndarray:
        """Indices into `split`, the most confident first."""
        wrong = np.flatnonzero(self.outcomes.guesses != self.split.labels)
        return wrong[np.argsort(-self.outcomes.confidences[wrong], kind="stable")]

    def name_of(self, index: int) -> str:
        row = self._image_row(index)
        return Path(row["path"]).name if "path" in row else f"row {row['row']}"

    def confusion_figure(self) -> Figure:
        return pictures.confusion(self)

    def mistakes_figure(self) -> Figure:
        return pictures.mistakes(self)

    def save(self, out: str | Path) -> None:
        with writing_outputs(out, FILES, "evaluation") as folder:
            images, confusion = self.per_image(), self.confusion_counts()
            write_json(folder / "evaluation.json", self.summary())
            save_csv(folder / "per_class.csv", self.per_class())
            save_csv(folder / "images.csv", images)
            save_csv(folder / "confusion.csv", confusion)
            caution = [] if self.trusted else [f"Warning: {history.UNTRUSTED}"]
            introduction = " ".join(f"{line.rstrip('.')}." for line in self.describe() + caution)
            sections = self._sections(images, confusion)
            write_page(folder / "index.html", "Evaluation", introduction, sections)

    def _image_row(self, index: int) -> Row:
        outcomes, paths = self.outcomes, self.split.paths
        label, guess = outcomes.labels[index], outcomes.guesses[index]
        row = int(index if self.rows is None else self.rows[index])
        return ({"row": row} if paths is None else {"path": paths[index]}) | {
            "label": self.class_names[label],
            "predicted": self.class_names[guess],
            "probability": float(outcomes.confidences[index]),
            "correct": bool(label == guess),
            "loss": float(outcomes.losses[index]),
        }

    def _sections(self, images: Table, confusion: Table) -> Iterator[Section]:
        def section(
            name: str, title: str, text: str, rows: Table, file: str, **more: Any
        ) -> Section:
            cut = f" The table has the first {ROWS_ON_THE_PAGE:,} rows of {file}."
            text += cut * (len(rows) > ROWS_ON_THE_PAGE)
            return Section(name, title, text, table=rows[:ROWS_ON_THE_PAGE], **more)

        yield section(
            "classes",
            "Classes",
            "Recall is the share of a class's images that were recognised. Precision is the share "
            "of the answers with that class that were right, and F1 is their harmonic mean.",
            self.class_scores(),
            "per_class.csv",
            folded=False,
        )
        yield section(
            "confusion",
            "Confusion",
            "What the images of each class were taken for.",
            confusion,
            "confusion.csv",
            figure=self.confusion_figure(),
        )
        if len(wrong := self.mistakes()):
            yield Section(
                "mistakes",
                "Mistakes",
                "A confident mistake is often a wrong label.",
                self.mistakes_figure(),
                list(map(self._image_row, wrong[: pictures.MISTAKES_SHOWN])),
                folded=False,
            )
        yield section(
            "images",
            "Every image",
            "Its class, and the answer with its probability.",
            images,
            "images.csv",
        )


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
    rows = np.flatnonzero(np.isin(split.fingerprints, scored.fingerprints))
    return Evaluation(names, scored, outcomes, len(split) - len(scored), learned.complete, rows)
