"""The classes and splits of a folder's images, from a CSV file or else from their folders."""

import contextlib
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from fcm_jax._io.console import say, warn
from fcm_jax.config import DataConfig
from fcm_jax.data import columns
from fcm_jax.data.file_names import FileNames
from fcm_jax.data.listing import Classes, find_images, find_splits
from fcm_jax.data.sheet import Sheet, read_sheet
from fcm_jax.data.split_names import SPLIT_NAMES, SplitName, split_name
from fcm_jax.errors import InputError

METADATA = "metadata.csv"
SHOWN = 5


class Entry(NamedTuple):
    path: str
    label: str
    split: str
    place: str


def find_labelled(root: Path, config: DataConfig) -> dict[str, Classes]:
    """Like `find_splits`, and with the same result for the same labels."""
    if config.labels and root.is_dir():
        tables = {Path(config.labels).expanduser(): root}
    else:
        tables = {path: path.parent for path in _metadata_files(root)}
    if not tables:
        if config.label_column:
            raise InputError(
                f"data.label_column is set, but {root} has no {METADATA}. Add --data.labels."
            )
        return _from_folders(root)
    images = {folder: list(find_images(folder)) for folder in tables.values()}
    names = {path: FileNames(images[folder], folder) for path, folder in tables.items()}
    # A metadata.csv that nobody asked for may be about something else.
    optional = not (config.labels or config.label_column)
    try:
        sheets = {path: read_sheet(path, names[path]) for path in tables}
    except InputError as error:
        if optional and (found := _class_folders(root, str(error))):
            return found
        raise
    headings = (heading for sheet in sheets.values() for heading in sheet.others)
    if optional and not any(map(columns.names_labels, headings)):
        reason = f"{next(iter(tables))} has no column named label"
        if found := _class_folders(root, reason):
            return found
    entries = [
        entry
        for path, sheet in sheets.items()
        for entry in _entries(path, sheet, names[path], root, config)
    ]
    listed = {entry.path for entry in entries}
    everything = images.get(root) or find_images(root)
    if unlisted := [path for path in everything if path not in listed]:
        warn(f"{len(unlisted):,} images have no label and are left out, such as {unlisted[0]}")
    return _grouped(entries)


def _metadata_files(root: Path) -> list[Path]:
    """Beside all the images, or beside those of each split."""

    def inside(folder: Path) -> list[Path]:
        return [path for path in sorted(folder.iterdir()) if path.name.lower() == METADATA]

    if not root.is_dir():
        return []
    splits = [path for path in sorted(root.iterdir()) if split_name(path.name) and path.is_dir()]
    return inside(root) or [path for folder in splits for path in inside(folder)]


def _from_folders(root: Path) -> dict[str, Classes]:
    try:
        return find_splits(root)
    except InputError as error:
        if tables := sorted(root.glob("*.[ct]sv")):
            raise InputError(
                f"{error}\nIf {tables[0]} has the labels, give it as --data.labels."
            ) from error
        raise


def _class_folders(root: Path, reason: str) -> dict[str, Classes] | None:
    with contextlib.suppress(InputError):
        if len(next(iter((splits := find_splits(root)).values()))) > 1:
            say(f"The folders give the classes, as {reason}. See --data.label-column.")
            return splits
    return None


def _entries(
    table: Path, sheet: Sheet, names: FileNames, root: Path, config: DataConfig
) -> Iterator[Entry]:
    splits = _split_column(sheet)
    others = {name: values for name, values in sheet.others.items() if values is not splits}
    labels = others[columns.label_column(others, config.label_column, table)]
    missing = []
    for row, (line, cell, label) in enumerate(zip(sheet.lines, sheet.files, labels, strict=True)):
        place, paths = f"line {line} of {table}", names.find(cell)
        if not label:
            continue
        if len(paths) > 1:
            raise InputError(
                f"{cell!r} in {place} could be {paths[0]} or {paths[1]}. Give its folder and "
                "extension there, or point --data.dir at the folder that is meant."
            )
        if not paths:
            missing.append(f"{cell!r} in line {line}")
            continue
        split = (
            split_name(splits[row])
            if splits
            else _split_by_folder(paths[0].removeprefix(f"{root}{os.sep}"))
        )
        if splits and not split:
            raise InputError(
                f"the split {splits[row]!r} in {place} is not train, validation or test"
            )
        yield Entry(paths[0], label, split.split if split else "train", place)
    if missing:
        listing = f"{table} names {len(missing):,} images that are not in {root}, such as "
        listing += ", ".join(missing[:SHOWN])
        if not config.skip_unreadable:
            raise InputError(f"{listing}. Fix those rows, or add --data.skip-unreadable.")
        warn(f"{listing}. They are left out.")


def _split_by_folder(relative_path: str) -> SplitName | None:
    """Only by a plain name, as a class's folder may be called bullet_train."""
    folder, inside, _ = relative_path.partition(os.sep)
    name = split_name(folder) if inside else None
    return None if name is None or name.rest else name


def _split_column(sheet: Sheet) -> list[str] | None:
    named = (values for name, values in sheet.others.items() if columns.names_splits(name))
    return next((values for values in named if any(map(split_name, set(values)))), None)


def _grouped(entries: list[Entry]) -> dict[str, Classes]:
    if not entries:
        raise InputError("no image in the folder has a label")
    spellings = _usual_spellings([entry.label for entry in entries])
    chosen: dict[str, Entry] = {}
    for entry in (each._replace(label=spellings[each.label]) for each in entries):
        if (first := chosen.setdefault(entry.path, entry))[:3] != entry[:3]:
            raise InputError(
                f"{entry.path} is {first.label!r} ({first.split}) in {first.place}, but "
                f"{entry.label!r} ({entry.split}) in {entry.place}. Keep one of the rows."
            )
    splits: dict[str, Classes] = {name: {} for name in SPLIT_NAMES}
    in_order = sorted(chosen.values(), key=lambda entry: (entry.label, Path(entry.path).parts))
    for path, label, split, _ in in_order:
        splits[split].setdefault(label, []).append(path)
    return {name: classes for name, classes in splits.items() if classes}


def _usual_spellings(labels: list[str]) -> dict[str, str]:
    """A spreadsheet may correct "cat" to "Cat", but "A" and "a" may well be two classes."""
    groups = defaultdict[str, list[str]](list)
    counts = Counter(labels)
    for label in sorted(counts, key=lambda label: (counts[label], label), reverse=True):
        composed = unicodedata.normalize("NFC", label)
        groups[composed.casefold() if len(composed) > 1 else composed].append(label)
    for group in groups.values():
        if len(group) > 1:
            warn(f"the labels {' and '.join(map(repr, group))} are taken for one class")
    return {x: unicodedata.normalize("NFC", group[0]) for group in groups.values() for x in group}
