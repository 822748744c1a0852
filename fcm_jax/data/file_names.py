"""Find the image that a cell of a table names."""

import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from fcm_jax.data.listing import IMAGE_NAME


class FileNames:
    """A cell may give any last part of a path, with or without its extension.

    Spreadsheets also change letter case and drop leading zeros, so those count only between
    images that differ in nothing else.
    """

    def __init__(self, paths: Iterable[str], root: Path) -> None:
        self._root = _parts(str(root))
        self._exact, self._loose = (
            defaultdict[str, list[str]](list),
            defaultdict[str, list[str]](list),
        )
        for path in paths:
            parts = _parts(path)
            extension = found[0] if (found := IMAGE_NAME.search(parts[-1])) else ""
            # Up to two folders above, as in data/train/cat.jpg, and then the whole path.
            for start in {*range(max(len(self._root) - 2, 0), len(parts)), 0}:
                ending = "/".join(parts[start:])
                for name in {ending, ending.removesuffix(extension)}:
                    self._exact[name].append(path)
                    self._loose[_loosely(name)].append(path)

    def find(self, cell: str) -> list[str]:
        """Every image that it could mean."""
        parts = _parts(cell)
        from_root, name = "/".join([*self._root, *parts]), "/".join(parts)
        exact = self._exact.get(from_root) or self._exact.get(name)
        return exact or self._loose.get(_loosely(from_root)) or self._loose.get(_loosely(name), [])


def _parts(path: str) -> list[str]:
    parts = unicodedata.normalize("NFC", path).replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".")]


def _loosely(name: str) -> str:
    if (number := name.removesuffix(".0")).isdecimal():
        return number.lstrip("0") or "0"
    return unicodedata.normalize("NFKC", name).casefold()
