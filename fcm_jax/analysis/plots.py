"""Figures from the measurements.

Each function takes a dict from the name to show to a table, and returns a Matplotlib `Figure`,
whose `savefig` writes PNG, PDF or SVG. Add the tables of several seeds or batches together with
`+`, and the figure shows their mean in a band that spans their range. Dashed lines divide stages.

Examples:
    >>> rows = [{"depth": 1, "tap": "stem", "share": 0.2}, {"depth": 2, "tap": "end", "share": 0.8}]
    >>> tap_shares({"my network": rows}).axes[0].get_title()
    'my network'
"""

from collections.abc import Mapping, Sequence
from operator import itemgetter

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fcm_jax._io.figures import COLOURS, line_style, log_scale, new_panels, plain_ticks, text
from fcm_jax._io.tables import Table
from fcm_jax.analysis.curves import Curve, curve, draw, mark_stages

LAYER_AXIS = "Layer (1 is nearest the input)"
LOGGED = {
    "direct_grad_rms": "Activation, direct",
    "indirect_grad_rms": "Activation, indirect",
    "direct_weight_grad_rms": "Kernel, direct",
    "indirect_weight_grad_rms": "Kernel, indirect",
}

type Tables = Mapping[str, Table]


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
    """From `signal_propagation`: the four statistics, unit by unit."""
    columns = {
        "output_squared_mean": "Output: squared channel mean",
        "output_variance": "Output: channel variance",
        "branch_squared_mean": "Branch end: squared channel mean",
        "branch_variance": "Branch end: channel variance",
    }
    return _compare(tables, columns, "Residual unit", ("branch_variance", "branch_squared_mean"))


def direct_and_indirect(tables: Tables) -> Figure:
    """From `layer_gradients`. A log axis has no zero, so zeros are marked along the bottom."""
    figure, panels = new_panels(len(tables), min(len(tables), 3), sharey=True, width=4)
    for axes, (name, table) in zip(panels, tables.items(), strict=True):
        direct, indirect = (_relative(table, part) for part in ("direct", "indirect"))
        draw(axes, indirect, COLOURS[1])
        draw(axes, direct, COLOURS[0])
        mark_stages(axes.axvline, direct.names)
        none = direct.depth[direct.high == 0]
        axes.plot(none, np.full(len(none), 0.02), "kx", ms=4, transform=axes.get_xaxis_transform())
        count = f"{len(direct.depth) - len(none)} of {len(direct.depth)}"
        axes.set(title=f"{text(name)}\n{count} layers get direct gradient", xlabel=LAYER_AXIS)
        log_scale(axes)
    low, high = panels[0].get_ylim()
    panels[0].set_ylim(low / 2, high)  # Room for the marks.
    panels[0].set_ylabel("Activation gradient / pooled gradient")
    keys = [
        Line2D([], [], color=COLOURS[0], label="direct"),
        Line2D([], [], color=COLOURS[1], label="through further layers"),
        Line2D([], [], color="k", marker="x", ms=4, ls="", label="direct is exactly 0"),
    ]
    figure.legend(
        handles=keys + _conv_keys(direct),
        loc="outside lower center",
        ncols=3 + 2 * (len(tables) > 2),
    )
    return figure


def gradient_history(logs: Tables) -> Figure:
    """From `RunFolder.gradients`: a column for each run, and a row for each part of the gradient.

    Direct and indirect parts share a colour scale across the runs. Grey is exactly zero.
    """
    has_parts = all(LOGGED.keys() <= row.keys() for log in logs.values() for row in log)
    parts = LOGGED if has_parts else {"weight_grad_rms": "Kernel"}
    figure, panels = new_panels(len(parts) * len(logs), len(logs), width=4.8, height=2.6)
    for number, (part, label) in enumerate(parts.items()):
        alike = [other for other in parts if ("weight" in other) == ("weight" in part)]
        sizes = np.hstack(
            [[*row[p].values()] for log in logs.values() for row in log for p in alike]
        )
        norm = LogNorm(*np.percentile(sizes[sizes > 0], (1, 99))) if (sizes > 0).any() else None
        row_of_panels = panels[number * len(logs) :][: len(logs)]
        for axes, (name, log) in zip(row_of_panels, logs.items(), strict=True):
            steps = sorted({row["step"] for row in log})
            grid = [np.mean([[*r[part].values()] for r in log if r["step"] == s], 0) for s in steps]
            layers = list(log[0][part])
            depths = np.arange(1, len(layers) + 1)
            mesh = axes.pcolormesh(
                steps,
                depths,
                np.transpose(grid),
                norm=norm,
                cmap="cividis",
                shading="nearest",
                rasterized=True,
            )
            mark_stages(axes.axhline, layers)
            axes.set(title=f"{text(name)}: {label.lower()}", ylabel="Layer", facecolor="0.85")
            axes.set_xlabel("Training step" if number == len(parts) - 1 else "")
            axes.yaxis.set_major_locator(MaxNLocator(integer=True))
            axes.grid(False)
        plain_ticks(figure.colorbar(mesh, ax=row_of_panels, label="Gradient (RMS)").ax.yaxis)
    return figure


def tap_shares(tables: Tables) -> Figure:
    """From `tap_shares`: a bar for each tap."""
    figure, panels = new_panels(len(tables), 1, width=10)
    for axes, (name, table) in zip(panels, tables.items(), strict=True):
        line = curve(table, lambda row: 100 * row["share"])
        kinds = np.where(line.opens_unit, "a unit's first conv", "any other layer")
        kinds[-1:] = "the features" if line.names[-1] == "output" else kinds[-1]
        for colour, kind in zip(COLOURS, dict.fromkeys(kinds), strict=False):
            depth, mean, low, high = (part[kinds == kind] for part in line[:4])
            spread = np.abs([mean - low, high - mean]) if len(table) > len(kinds) else None
            axes.bar(depth, mean, yerr=spread, color=colour, label=kind, error_kw={"lw": 0.8})
        mark_stages(axes.axvline, line.names)
        axes.set(
            title=text(name), xlabel="Tap, in depth order", ylabel="Share of logit variance (%)"
        )
        axes.legend()
    return figure


def lesions(tables: Tables) -> Figure:
    """From `lesions`. The bars are 95% intervals (Wilson's) for the sampling of the images."""
    groups = [
        (name, kind, rows, np.mean([r["accuracy"] for r in table if r["removed"] == "nothing"]))
        for kind in ("unit", "tap", "stage")
        for name, table in tables.items()
        if (rows := [row for row in table if row["removed"] == kind])
    ]
    figure, panels = new_panels(len(groups), min(len(groups), 3), sharey=True, width=4)
    styles = {
        "accuracy": ("o", COLOURS[1], "removed", -0.12),
        "recentred_accuracy": ("s", COLOURS[0], "removed, mean logits restored", 0.12),
    }
    for axes, (name, kind, rows, intact) in zip(panels, groups, strict=True):
        names = list(dict.fromkeys(row["name"] for row in rows))
        rows = [row | {"depth": names.index(row["name"]) + 1} for row in rows]
        axes.axhline(100 * intact, color="k", lw=1, ls=":", label="intact")
        for column, (marker, colour, label, offset) in styles.items():
            line = curve(rows, itemgetter(column))
            spread = 100 * np.abs(_wilson(line.mean, rows[0]["examples"]) - line.mean)
            axes.errorbar(
                line.depth + offset,
                100 * line.mean,
                spread,
                fmt=marker,
                color=colour,
                ms=3,
                lw=0.7,
                label=label,
            )
        mark_stages(axes.axvline, names if kind != "stage" else [])
        removed = "Stage whose taps are" if kind == "stage" else kind.capitalize()
        axes.set(
            title=text(name), xlabel=f"{removed} removed, in depth order", ylabel="Accuracy (%)"
        )
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


def _wilson(share: np.ndarray, count: int) -> np.ndarray:
    slack = 1.96**2 / count
    margin = np.sqrt(slack * share * (1 - share) + slack**2 / 4)
    return (share + slack / 2 + np.array([-margin, margin])) / (1 + slack)


def _relative(table: Table, part: str) -> Curve:
    return curve(table, lambda row: np.divide(row[f"{part}_grad_rms"], row["pooled_grad_rms"]))


def _conv_keys(line: Curve) -> list[Line2D]:
    faces = (
        {"a unit's first conv": "white", "any other layer": "0.3"} if line.opens_unit.any() else {}
    )
    return [
        Line2D([], [], color="0.3", marker="o", ms=4, mfc=face, ls="", label=label)
        for label, face in faces.items()
    ]


def _compare(
    tables: Tables, columns: Mapping[str, str], x_label: str, linear: Sequence[str] = ()
) -> Figure:
    figure, panels = new_panels(len(columns), 2)
    styles = {name: line_style(index) for index, name in enumerate(tables)}
    for axes, (column, label) in zip(panels, columns.items(), strict=True):
        lines = [curve(table, itemgetter(column)) for table in tables.values()]
        for line, style in zip(lines, styles.values(), strict=True):
            draw(axes, line, style["color"], style["ls"])
        if all(line.names == lines[0].names for line in lines):
            mark_stages(axes.axvline, lines[0].names)
        axes.set(xlabel=x_label, ylabel=label)
        if column in linear:
            axes.set_ylim(-0.05, max(1.2, 1.05 * axes.get_ylim()[1]))
        else:
            log_scale(axes)
    keys = [Line2D([], [], label=text(name), **style) for name, style in styles.items()]
    figure.legend(handles=keys + _conv_keys(lines[0]), loc="outside lower center", ncols=5)
    return figure
