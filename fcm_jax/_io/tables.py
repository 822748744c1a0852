"""Lists of rows as CSV, Markdown or a terminal table. Users' text stays text in each."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

type Row = dict[str, Any]
type Table = list[Row]
"""One dict per row, which `pandas.DataFrame` takes as it is."""


def by_depth(key: str, measured: Mapping[str, Mapping[str, Any]]) -> Table:
    """A numbered row for each entry, with its name under `key` and its scalars as floats."""
    return [
        {"depth": depth, key: name, **{column: float(value) for column, value in row.items()}}
        for depth, (name, row) in enumerate(measured.items(), 1)
    ]


def averaged(rows: Table) -> Table:
    """One row for those that differ only in their floats, with the means of these."""
    groups: dict[tuple[Any, ...], Table] = {}
    for row in rows:
        groups.setdefault(tuple(x for x in row.values() if not isinstance(x, float)), []).append(
            row
        )
    return [
        {
            k: sum(row[k] for row in group) / len(group) if isinstance(x, float) else x
            for k, x in group[0].items()
        }
        for group in groups.values()
    ]


def write_csv(file: TextIO, rows: Iterable[Mapping[str, Any]]) -> None:
    if isinstance(file, io.TextIOWrapper):
        file.reconfigure(newline="")  # Windows would turn each "\r\n" into "\r\r\n".
    writer = csv.writer(file, lineterminator="\r\n")
    for number, row in enumerate(rows):
        if number == 0:
            writer.writerow(row)
        writer.writerow(map(_spreadsheet_cell, row.values()))


def save_csv(path: Path, rows: Table) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        write_csv(file, rows)


def markdown(rows: Sequence[Mapping[str, Any]]) -> str:
    def line(cells: Iterable[Any]) -> str:
        escaped = (
            re.sub(r"([\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", cell_text(c))
            for c in cells
        )
        return f"| {' | '.join(escaped)} |\n"

    return (
        line(rows[0]) + "|---" * len(rows[0]) + "|\n" + "".join(line(row.values()) for row in rows)
    )


def aligned(rows: Sequence[Mapping[str, Any]]) -> str:
    """Columns padded with spaces. Nothing is wrapped or cut, so that paths can be copied."""
    from rich.cells import cell_len

    lines = [list(rows[0]), *([cell_text(value) for value in row.values()] for row in rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    padded = (
        [c + " " * (w - cell_len(c)) for c, w in zip(line, widths, strict=True)] for line in lines
    )
    return "\n".join("  ".join(line).rstrip() for line in padded)


def cell_text(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    # A control character in a file's name could break a row, or drive the terminal. A surrogate
    # stands for a byte that is not UTF-8, and can be neither written nor drawn.
    unprintable = r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]"
    return re.sub(unprintable, lambda match: ascii(match[0])[1:-1], str(value))


def _spreadsheet_cell(value: Any) -> Any:
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else value
