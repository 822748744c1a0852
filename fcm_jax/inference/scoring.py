"""Run a network over images, and score the result."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, cast

import jax
import numpy as np
from jax.sharding import NamedSharding
from scipy.special import log_softmax

from fcm_jax.data.dataset import Images, Split
from fcm_jax.models.types import Logits, Pixels, Variables
from fcm_jax.models.watching import mode_arguments
from fcm_jax.runs.card import Card
from fcm_jax.runtime import devices
from fcm_jax.runtime.compiler_options import CompilerOptions

ROWS_JUDGED_AT_ONCE = 128
UNEVEN_RATIO = 1.5

type Forward = Callable[[Card, Variables, Pixels], jax.Array]


class Score(NamedTuple):
    """Accuracies as fractions, and the mean cross-entropy. `balanced_top1` is the mean of the
    classes' own accuracies."""

    top1: float
    top5: float
    loss: float
    examples: int
    balanced_top1: float


class Outcomes(NamedTuple):
    """For each image: its class, the guess and its probability, the true class's place from 0,
    and the cross-entropy."""

    labels: np.ndarray
    guesses: np.ndarray
    confidences: np.ndarray
    places: np.ndarray
    losses: np.ndarray

    def score(self) -> Score:
        top1, top5, loss = (
            float(x.mean()) for x in (self.places < 1, self.places < 5, self.losses)
        )
        totals, rights = np.bincount(self.labels), np.bincount(self.labels, self.places < 1)
        balanced = float(np.mean(rights[totals > 0] / totals[totals > 0]))
        return Score(top1, top5, loss, len(self.labels), balanced)

    def never_found(self) -> list[int]:
        """The classes that have images, of which none was recognised."""
        return np.setdiff1d(self.labels, self.labels[self.places < 1]).tolist()


def is_uneven(labels: np.ndarray) -> bool:
    """Whether plain accuracy could hide a class."""
    counts = np.unique(labels, return_counts=True)[1]
    return bool(counts.max() >= UNEVEN_RATIO * counts.min())


def describe_balanced(accuracy: float) -> str:
    return f"The classes are uneven. Balanced accuracy, the mean of their own, is {accuracy:.2%}."


def judge(batches: Iterable[np.ndarray], labels: np.ndarray) -> Outcomes:
    """From logits a batch at a time, as all of them together grow with images times classes."""
    parts, start = [], 0
    for logits in (rows for batch in batches for rows in in_batches(batch, ROWS_JUDGED_AT_ONCE)):
        truth, start = labels[start : start + len(logits), None], start + len(logits)
        log_shares = log_softmax(logits.astype(np.float64), axis=1)
        true_logits = np.take_along_axis(logits, truth, 1)
        # A tie goes to the earlier class, as it does in `argmax`.
        behind = np.where(
            np.arange(logits.shape[1]) < truth, logits < true_logits, logits <= true_logits
        )
        places, losses = (~behind).sum(1), -np.take_along_axis(log_shares, truth, 1)[:, 0]
        parts.append((logits.argmax(1), np.exp(log_shares.max(1)), places, losses))
    return Outcomes(labels, *map(np.concatenate, zip(*parts, strict=True)))


def forward(card: Card, variables: Variables, images: Pixels) -> Logits:
    """Logits for uint8 images."""
    mode = mode_arguments(card.model, False)
    with devices.full_precision():
        logits = cast(Logits, card.model.apply(variables, card.preprocessing(images), **mode))
    return logits.astype(np.float32)


def in_batches(images: Images, size: int) -> Iterator[np.ndarray]:
    return (images[start : start + size] for start in range(0, len(images), size))


@dataclass(frozen=True)
class Runner:
    """Runs a network on batches of at most `size` images. Padding keeps it to one compilation."""

    card: Card
    size: int
    sharding: NamedSharding
    options: CompilerOptions = field(default_factory=dict)

    def place(self, variables: Variables) -> Variables:
        return devices.place(variables, devices.replicated(self.sharding))

    def run(
        self, placed: Variables, batches: Iterable[np.ndarray], forward: Forward = forward
    ) -> Iterator[np.ndarray]:
        """What `forward` gives for each batch."""
        program = _compiled(forward, self.sharding, tuple(self.options.items()))
        pending: list[tuple[jax.Array, int]] = []
        for batch in batches:
            padded = np.pad(batch, [(0, self.size - len(batch)), (0, 0), (0, 0), (0, 0)])
            pending.append(
                (program(self.card, placed, devices.place(padded, self.sharding)), len(batch))
            )
            if len(pending) > 1:  # The next batch is read while this one runs.
                result, count = pending.pop(0)
                yield np.asarray(result)[:count]
        for result, count in pending:
            yield np.asarray(result)[:count]

    def outcomes(self, variables: Variables, split: Split) -> Outcomes:
        batches = in_batches(split.images, self.size)
        return judge(self.run(self.place(variables), batches), split.labels)


@functools.cache
def _compiled(
    forward: Forward, sharding: NamedSharding, options: tuple[tuple[str, object], ...]
) -> jax.stages.Wrapped:
    everywhere = devices.replicated(sharding)
    return jax.jit(
        forward, static_argnums=0, out_shardings=everywhere, compiler_options=dict(options)
    )
