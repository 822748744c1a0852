"""Run a network over images, and score the result."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import NamedSharding
from scipy.special import log_softmax

from fcm_jax.data.dataset import Images
from fcm_jax.training import devices
from fcm_jax.weights import Card, Variables


class Score(NamedTuple):
    """Accuracies as fractions, and the mean cross-entropy."""

    top1: float
    top5: float
    loss: float
    examples: int


def score(logits: np.ndarray, labels: np.ndarray) -> Score:
    hits = np.argsort(-logits, axis=1, kind="stable")[:, :5] == labels[:, None]
    loss = -log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(labels)), labels].mean()
    return Score(float(hits[:, 0].mean()), float(hits.any(1).mean()), float(loss), len(labels))


def forward(card: Card, variables: Variables, images: jax.Array) -> Any:
    """Logits for uint8 images."""
    return card.model.apply(variables, card.preprocessing(images), train=False)


def in_batches(images: Images, size: int) -> Iterator[np.ndarray]:
    return (images[start : start + size] for start in range(0, len(images), size))


def infer(
    card: Card,
    variables: Variables,
    batches: Iterable[np.ndarray],
    size: int,
    sharding: NamedSharding,
) -> Iterator[np.ndarray]:
    """The logits of each batch of at most `size` images. Padding keeps it to one compilation."""
    program = _compiled_forward(sharding)
    variables = devices.place(variables, devices.replicated(sharding))
    pending: list[tuple[jax.Array, int]] = []
    for batch in batches:
        padded = np.pad(batch, [(0, size - len(batch)), (0, 0), (0, 0), (0, 0)])
        pending.append((program(card, variables, devices.place(padded, sharding)), len(batch)))
        if len(pending) > 1:  # The next batch is read while this one runs.
            logits, count = pending.pop(0)
            yield np.asarray(logits)[:count]
    for logits, count in pending:
        yield np.asarray(logits)[:count]


@functools.cache
def _compiled_forward(sharding: NamedSharding) -> Any:
    return jax.jit(
        forward,
        static_argnums=0,
        out_shardings=devices.replicated(sharding),
        compiler_options=devices.compiler_options(),
    )
