"""Tell from a table's headings which column has the classes, and which the splits."""

import re
from collections.abc import Mapping, Sequence

from fcm_jax.errors import InputError

_FILE = re.compile(r"(image|img|photo|picture|file)?(file)?(name|path|id)?s?")
_LABEL = re.compile(
    r"(label|class|category|target|species|breed|diagnosis)(name|id|index|idx)?e?s?"
)
_SPLIT = re.compile(r"split|set|subset|datasets?|partition|usage")


def plain(heading: str) -> str:
    """Such as "filename" for "File Name"."""
    return re.sub(r"[\W_]+", "", heading.casefold())


def names_files(heading: str) -> bool:
    return bool(plain(heading) and _FILE.fullmatch(plain(heading)))


def names_labels(heading: str) -> bool:
    return bool(_LABEL.fullmatch(plain(heading)))


def names_splits(heading: str) -> bool:
    return bool(_SPLIT.fullmatch(plain(heading)))


def label_column(
    columns: Mapping[str, Sequence[object]], wanted: str | None, source: object
) -> str:
    """`wanted`, or the one that is named like labels, or the only one."""
    if wanted is not None:
        found = [name for name in columns if name == wanted]
        found = found or [name for name in columns if plain(name) == plain(wanted)]
        if not found:
            raise InputError(f"{source} has no label column {wanted!r}, only {_listed(columns)}")
    else:
        found = list(filter(names_labels, columns)) or list(columns)
    if not found:
        raise InputError(f"{source} has no column of labels beside its images")
    if not all(_divide_alike(columns[found[0]], columns[name]) for name in found[1:]):
        raise InputError(
            f"the labels in {source} could be any of the columns {_listed(found)}. "
            "Name one with --data.label-column."
        )
    # Of a class's number and its name, the name.
    return min(found, key=lambda name: all(str(x).isdigit() for x in columns[name]))


def _divide_alike(first: Sequence[object], second: Sequence[object]) -> bool:
    return len(set(zip(first, second, strict=True))) == len(set(first)) == len(set(second))


def _listed(names: Sequence[str] | Mapping[str, object]) -> str:
    return ", ".join(map(repr, names))
