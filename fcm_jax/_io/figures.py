"""The look that all figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from fcm_jax._io.tables import cell_text

# Okabe and Ito's colour-blind-safe palette. Dashes tell lines apart without colour too.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
DASHES = ("-", "--", "-.", ":")


def new_panels(
    count: int, columns: int, width: float = 5.5, height: float = 3.4, **options: Any
) -> tuple[Figure, list[Axes]]:
    rows = -(-count // columns)
    figure = Figure((max(width * columns, 6.5), height * rows + 0.5), dpi=110, layout="constrained")
    panels = list(figure.subplots(rows, columns, squeeze=False, **options).flat)
    for axes in panels:
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    for unused in panels[count:]:
        unused.remove()
    return figure, panels[:count]


def line_style(index: int) -> dict[str, Any]:
    return {"color": COLOURS[index % len(COLOURS)], "ls": DASHES[index % len(DASHES)], "lw": 1.4}


def add_legend(figure: Figure, axes: Axes, names: Sequence[str]) -> None:
    labels = [text(name) for name in names]
    columns = 3 if max(map(len, names)) <= 32 else 2
    figure.set_figheight(figure.get_figheight() + 0.2 * (len(names) // columns))
    figure.legend(axes.lines, labels, loc="outside lower center", ncols=columns)


def text(name: str) -> str:
    """Matplotlib would read what is between two dollar signs as a formula."""
    return cell_text(name).replace("$", r"\$")


def log_scale(axes: Axes) -> None:
    axes.set_yscale("log", nonpositive="mask")
    plain_ticks(axes.yaxis)


def plain_ticks(axis: Axis) -> None:
    """Label a log axis 0.001, 0.002, 0.005 in place of powers of ten, as closely as fits."""
    low, high = axis.get_view_interval()
    steps = range(1, 10) if high < 4 * low else (1, 2, 5) if high < 300 * low else (1,)
    axis.set_major_locator(LogLocator(subs=tuple(steps)))
    axis.set_major_formatter(FuncFormatter(_plain))
    axis.set_minor_formatter(NullFormatter())


def _plain(value: float, _: object) -> str:
    return (
        np.format_float_positional(value, 3, fractional=False, trim="-")
        if 1e-7 < value < 1e7
        else f"{value:.0e}"
    )
