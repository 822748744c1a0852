"""Run a network over images, and score the result."""

import functools
from collections.abc import Iterable, Iterator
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

ROWS_JUDGED_AT_ONCE = 128


class Score(NamedTuple):
    """Accuracies as fractions, and the mean cross-entropy."""

    top1: float
    top5: float
    loss: float
    examples: int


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
        return Score(top1, top5, loss, len(self.labels))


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
    logits = cast(Logits, card.model.apply(variables, card.preprocessing(images), **mode))
    return logits.astype(np.float32)


def in_batches(images: Images, size: int) -> Iterator[np.ndarray]:
    return (images[start : start + size] for start in range(0, len(images), size))


def infer(
    card: Card,
    variables: Variables,
    batches: Iterable[np.ndarray],
    size: int,
    sharding: NamedSharding,
) -> Iterator[np.ndarray]:
    """The logits of each batch of at most `size` images. Padding keeps it to one compilation.

    `variables` must already be on the devices of `sharding`.
    """
    program = _compiled_forward(sharding)
    pending: list[tuple[jax.Array, int]] = []
    for batch in batches:
        padded = np.pad(batch, [(0, size - len(batch)), (0, 0), (0, 0), (0, 0)])
        pending.append((program(card, variables, devices.place(padded, sharding)), len(batch)))
        if len(pending) > 1:  # The next batch is read while this one runs.
            logits, count = pending.pop(0)
            yield np.asarray(logits)[:count]
    for logits, count in pending:
        yield np.asarray(logits)[:count]


def score(
    card: Card, variables: Variables, split: Split, size: int, sharding: NamedSharding
) -> Score:
    variables = devices.place(variables, devices.replicated(sharding))
    logits = infer(card, variables, in_batches(split.images, size), size, sharding)
    return judge(logits, split.labels).score()


@functools.cache
def _compiled_forward(sharding: NamedSharding) -> jax.stages.Wrapped:
    return jax.jit(forward, static_argnums=0, out_shardings=devices.replicated(sharding))
