"""Call back between steps, and stop early."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from fcm_jax._io.tables import Row, Table
from fcm_jax.config.experiment import Callback, Event
from fcm_jax.errors import InputError
from fcm_jax.models.types import Variables


def period_of(callback: Callback) -> int:
    """A callback with an attribute `every` is called that many steps apart."""
    every = getattr(callback, "every", 1)
    if not isinstance(every, int) or every < 1:
        raise InputError(f"a callback's `every` must be an integer from 1, not {every!r}")
    return every


def asks_to_stop(callbacks: Sequence[Callback], row: Row, variables: Variables) -> bool:
    metrics = {name: value for name, value in row.items() if name != "step"}
    event = Event(row["step"], metrics, variables)
    return any([bool(callback(event)) for callback in callbacks])  # noqa: C419 (all get called)


@jax.jit
def copied(variables: Variables) -> Variables:
    """The next step overwrites the variables in place."""
    return jax.tree.map(jnp.copy, variables)


class EarlyStopping:
    """Stops after `patience` validation scores in a row that are no better than an earlier one.

    `logged` are the metrics so far, which a resumed run must not forget.
    """

    def __init__(self, patience: int, every: int, logged: Table) -> None:
        self.patience, self.every = patience, every
        self._scores = [row["validation_top1"] for row in logged if "validation_top1" in row]

    def __call__(self, event: Event) -> bool:
        self._scores.append(event.metrics["validation_top1"])
        return len(self._scores) - 1 - self._scores.index(max(self._scores)) >= self.patience
