"""Figures from the measurement tables. Each takes tables by the name to show for them."""

from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fcm_jax._io.figures import COLOURS, add_legend, line_style, new_panels, text
from fcm_jax._io.tables import Table

LAYER_AXIS = "Conv layer (1 is nearest the input)"

Tables = Mapping[str, Table]


def gradient_by_depth(tables: Tables) -> Figure:
    """From `layer_gradients`: as they are, and relative to the gradient at the pooled features."""
    columns = {
        "activation_grad_rms": "Activation gradient (RMS)",
        "weight_grad_rms": "Weight gradient (RMS)",
        "relative_activation_grad": "Activation gradient / pooled gradient",
        "relative_weight_grad": "Weight gradient / pooled gradient",
    }
    return _compare(tables, columns, LAYER_AXIS)


def signal_propagation(tables: Tables) -> Figure:
    columns = {
        "output_squared_mean": "Output: squared channel mean",
        "output_variance": "Output: channel variance",
        "branch_squared_mean": "Branch end: squared channel mean",
        "branch_variance": "Branch end: channel variance",
    }
    return _compare(
        tables, columns, "Residual unit", linear=("branch_variance", "branch_squared_mean")
    )


def direct_and_indirect(tables: Tables) -> Figure:
    """From `layer_gradients`. A log axis has no zero, so zeros are marked along the bottom."""
    figure, panels = new_panels(len(tables), min(len(tables), 3), sharey=True, width=4)
    for axes, (name, table) in zip(panels, tables.items(), strict=True):
        depth, pooled = column(table, "depth"), column(table, "pooled_grad_rms")
        direct, indirect = (
            column(table, f"{part}_grad_rms") / pooled for part in ("direct", "indirect")
        )
        axes.plot(depth, _positive(indirect), "-", color=COLOURS[1], label="through further convs")
        axes.plot(depth, _positive(direct), "o", color=COLOURS[0], ms=3, label="direct")
        none = depth[direct == 0]
        floor = axes.get_xaxis_transform()
        axes.plot(
            none,
            np.full(len(none), 0.02),
            "x",
            color="k",
            ms=4,
            transform=floor,
            label="direct is exactly 0",
        )
        title = f"{text(name)}\n{len(depth) - len(none)} of {len(depth)} layers get direct gradient"
        axes.set(yscale="log", title=title, xlabel=LAYER_AXIS)
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(low / 2, high)  # Room for the marks.
    panels[0].set_ylabel("Activation gradient / pooled gradient")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def gradient_history(logs: Tables) -> Figure:
    """From `RunFolder.gradients`."""
    figure, panels = new_panels(len(logs), min(len(logs), 2))
    for axes, (name, log) in zip(panels, logs.items(), strict=True):
        sizes = np.array([list(row["weight_grad_rms"].values()) for row in log]).T
        norm = LogNorm() if (sizes > 0).any() else None
        layers = np.arange(1, len(sizes) + 1)
        mesh = axes.pcolormesh(
            column(log, "step"), layers, sizes, norm=norm, cmap="cividis", shading="nearest"
        )
        figure.colorbar(mesh, ax=axes, label="Weight gradient (RMS)")
        axes.set(title=text(name), xlabel="Training step", ylabel=LAYER_AXIS)
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(False)
    return figure


def tap_shares(tables: Tables) -> Figure:
    figure, panels = new_panels(len(tables), 1, width=10)
    for axes, (name, table) in zip(panels, tables.items(), strict=True):
        kinds = np.array([row["tap"].rpartition(".")[2] for row in table])
        for colour, kind in zip(COLOURS, dict.fromkeys(kinds), strict=False):
            chosen = kinds == kind
            label = kind.replace("layer", "a unit's conv ").replace("output", "last unit's output")
            axes.bar(
                column(table, "depth")[chosen],
                100 * column(table, "share")[chosen],
                color=colour,
                label=label,
            )
        axes.set(
            title=text(name), xlabel="Tap, in depth order", ylabel="Share of logit variance (%)"
        )
        axes.legend()
    return figure


def lesions(tables: Tables) -> Figure:
    groups = [
        (name, kind, rows, table[0]["accuracy"])
        for name, table in tables.items()
        for kind in ("tap", "stage", "unit")
        if (rows := [row for row in table if row["removed"] == kind])
    ]
    figure, panels = new_panels(len(groups), min(len(groups), 3), sharey=True, width=4)
    for axes, (name, kind, rows, intact) in zip(panels, groups, strict=True):
        position = np.arange(1, len(rows) + 1)
        axes.axhline(100 * intact, color="k", lw=1, ls=":", label="intact")
        axes.plot(
            position, 100 * column(rows, "accuracy"), "o", color=COLOURS[1], ms=4, label="removed"
        )
        recentred = 100 * column(rows, "recentred_accuracy")
        axes.plot(position, recentred, "+", color=COLOURS[0], label="removed, mean logits restored")
        removed = "Stage whose taps are" if kind == "stage" else kind.capitalize()
        axes.set(
            title=text(name), xlabel=f"{removed} removed, in depth order", ylabel="Accuracy (%)"
        )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def column(table: Table, name: str) -> np.ndarray:
    return np.array([row[name] for row in table])


def _positive(values: np.ndarray) -> np.ndarray:
    return np.where(values > 0, values, np.nan)


def _compare(
    tables: Tables, columns: Mapping[str, str], x_label: str, linear: Sequence[str] = ()
) -> Figure:
    figure, panels = new_panels(len(columns), 2)
    for axes, (name, label) in zip(panels, columns.items(), strict=True):
        for index, table in enumerate(tables.values()):
            axes.plot(column(table, "depth"), column(table, name), **line_style(index))
        axes.set(xlabel=x_label, ylabel=label)
        if name in linear:
            axes.set_ylim(-0.05, max(1.2, 1.05 * axes.get_ylim()[1]))
        else:
            axes.set_yscale("log", nonpositive="mask")
    add_legend(figure, panels[0], list(tables))
    return figure
