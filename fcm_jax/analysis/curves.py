"""Draw a column of a measurement against depth."""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes

from fcm_jax._io.tables import Row, Table


class Curve(NamedTuple):
    """By depth: the mean over the rows that share it, their range, and the layer's name."""

    depth: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    names: list[str]

    @property
    def opens_unit(self) -> np.ndarray:
        return np.array([name.endswith(".layer1") for name in self.names])


def curve(table: Table, value: Callable[[Row], float]) -> Curve:
    """Tables from several seeds or batches may simply be added together."""
    ordered = sorted(table, key=lambda row: row["depth"])
    groups = [list(rows) for _, rows in itertools.groupby(ordered, lambda row: row["depth"])]
    values = [[value(row) for row in rows] for rows in groups]
    firsts = [rows[0] for rows in groups]
    names = [str(row.get("layer") or row.get("unit") or row.get("tap") or "") for row in firsts]
    mean, low, high = (np.array([f(each) for each in values]) for f in (np.mean, np.min, np.max))
    return Curve(np.array([row["depth"] for row in firsts]), mean, low, high, names)


def draw(axes: Axes, line: Curve, colour: str, dashes: str = "-", dots: bool = True) -> None:
    """A unit's first conv is a hollow dot. It differs so much from the second that one line
    through both would only zigzag, so each kind has its own."""
    for chosen, face in ((~line.opens_unit, colour), (line.opens_unit, "white")):
        if chosen.any():
            depth, mean, low, high = (part[chosen] for part in line[:4])
            style = {"marker": "o" if dots else "", "ms": 3.5, "mfc": face, "mew": 0.9, "lw": 1.1}
            axes.plot(depth, mean, color=colour, ls=dashes, **style)  # type: ignore[arg-type]
            axes.fill_between(depth, low, high, low != 0, color=colour, alpha=0.2, lw=0)


def stage_boundaries(names: list[str]) -> list[float]:
    """Between the depths, counted from 1, at which a name's stage number changes."""
    stages = [re.search(r"stage_?(\d+)", name) for name in names]
    pairs = enumerate(itertools.pairwise(stages), 1)
    return [depth + 0.5 for depth, (a, b) in pairs if a and b and a[1] != b[1]]


def mark_stages(draw_line: Callable[..., object], names: list[str]) -> None:
    """`draw_line` is `axvline` or `axhline`."""
    for boundary in stage_boundaries(names):
        draw_line(boundary, color="0.45", lw=0.8, ls=(0, (4, 3)), zorder=1)
