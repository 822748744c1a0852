"""Find the table in a CSV file, as spreadsheets save it, by the images that it names."""

import csv
import io
import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import charset_normalizer

from fcm_jax.data import columns
from fcm_jax.data.file_names import FileNames
from fcm_jax.data.listing import IMAGE_NAME
from fcm_jax.errors import InputError

SEPARATORS = ",;\t|"
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
MAX_BYTES = 2**28
ROWS_TO_JUDGE_BY = 2000

type Row = tuple[int, list[str]]
"""Its line in the file, and its cells."""


class Sheet(NamedTuple):
    """For each row below the header: its line, the cell that names an image, and the others."""

    lines: list[int]
    files: list[str]
    others: dict[str, list[str]]


def read_sheet(path: Path, images: FileNames) -> Sheet:
    text = _read_text(path)
    try:
        separator = max(SEPARATORS, key=lambda each: _fitness(text, each, images))
        rows = _rows(text, separator)
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    if not (found := _images_by_column(rows, images)):
        example = f", such as {rows[-1][1][:4]} in line {rows[-1][0]}" if rows else ""
        raise InputError(f"no cell of {path} names an image in the folder{example}")
    best = [column for column in found if found[column] == max(found.values())]
    header, body = _split_at_header(rows, best[0], images)
    column = _file_column(path, best, header, body, images)

    width = max(len(header), *(len(cells) for _, cells in body))
    if header and (long := [line for line, cells in body if any(cells[len(header) :])]):
        raise InputError(
            f"line {long[0]} of {path} has more cells than its header. Put quotes around a cell "
            f"that contains {separator!r}."
        )
    table = [[_cell(cells, index) for _, cells in body] for index in range(width)]
    others: dict[str, list[str]] = {}
    for index, values in enumerate(table):
        heading = _cell(header, index)
        # pandas writes its row numbers in a first column with no heading.
        row_numbers = header and not heading and index == 0
        if index != column and any(values) and not row_numbers:
            name = heading or f"column {index + 1}"
            others[f"{name} " if name in others else name] = values
    return Sheet([line for line, _ in body], table[column], others)


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise InputError(f"there is no labels file {path}")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes")
    decoded = charset_normalizer.from_path(path, threshold=1, cp_isolation=ENCODINGS).best()
    if decoded is None or "\0" in str(decoded):
        raise InputError(f"{path} is not text. In your spreadsheet, save it as CSV UTF-8.")
    return str(decoded).lstrip("\ufeff")


def _rows(text: str, separator: str, most: int | None = None) -> list[Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=most is None)
    rows = ((reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return list(itertools.islice((row for row in rows if any(row[1])), most))


def _fitness(text: str, separator: str, images: FileNames) -> int:
    return max(
        _images_by_column(_rows(text, separator, ROWS_TO_JUDGE_BY), images).values(), default=0
    )


def _images_by_column(rows: list[Row], images: FileNames) -> Counter[int]:
    """Repeats count once, or a column of classes 0 to 9 would pass for images 0.png to 9.png."""
    distinct = {pair for _, cells in rows for pair in enumerate(cells)}
    return Counter(column for column, cell in distinct if cell and images.find(cell))


def _split_at_header(
    rows: list[Row], column: int, images: FileNames
) -> tuple[list[str], list[Row]]:
    """What stands above the header is a title. A table may have neither."""

    usual = {
        pair
        for _, cells in rows[:ROWS_TO_JUDGE_BY]
        if images.find(_cell(cells, column))
        for pair in enumerate(cells)
        if pair[1]
    }

    def is_above(row: Row) -> bool:
        """A row whose image is missing still has a file's name, or the label of another."""
        cell = _cell(row[1], column)
        return not (IMAGE_NAME.search(cell) or images.find(cell) or usual & {*enumerate(row[1])})

    def likeness(index: int) -> tuple[int, int]:
        cells = rows[index][1]
        known = sum(columns.names_files(x) or columns.names_labels(x) for x in cells)
        return known, sum(map(bool, cells))

    above = len(list(itertools.takewhile(is_above, rows)))
    candidates = [index for index in range(above) if likeness(index)[1] > 1]
    if not candidates:
        return [], rows[above:]
    index = max(reversed(candidates), key=likeness)
    return rows[index][1], rows[index + 1 :]


def _file_column(
    path: Path, best: list[int], header: list[str], body: list[Row], images: FileNames
) -> int:
    """Row numbers name as many images as a column of numbered files does."""
    named = [column for column in best if columns.names_files(_cell(header, column))]
    explicit = [c for c in named or best if any(IMAGE_NAME.search(_cell(x, c)) for _, x in body)]
    first, *rivals = sorted(explicit or named or best)
    for rival, (line, cells) in itertools.product(rivals, body):
        if images.find(_cell(cells, first)) != images.find(_cell(cells, rival)):
            raise InputError(
                f"columns {first + 1} and {rival + 1} of {path} both name images, and differ in "
                f"line {line}. Give only the right one the heading file_name."
            )
    return first


def _cell(cells: list[str], index: int) -> str:
    return cells[index] if index < len(cells) else ""
