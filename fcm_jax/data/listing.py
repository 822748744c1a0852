"""Find the images in a folder, and work out its classes and splits."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from fcm_jax.console import warn
from fcm_jax.data.images import FORMATS
from fcm_jax.errors import InputError

# Also formats that we cannot read, so that such photos are reported instead of passed over.
IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|avif|p[pgb]m|hei[cf]|hif|jxl|jp2|psd|svg|tga|exr"
    r"|dcm|dng|raw|cr[23]|nef|arw|orf|raf|rw2)$",
    re.IGNORECASE,
)
SYSTEM_NAMES = frozenset({"__macosx", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin"})
SPLIT_NAMES = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}

Classes = dict[str, list[str]]
"""Image paths by class name."""


def find_images(folder: str | Path, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Paths at any depth, in name order. A link back to a folder above is not followed."""
    if (real := os.path.realpath(folder)) not in _above:
        for entry in _entries(folder):
            if entry.is_dir():
                yield from find_images(entry.path, _above | {real})
            elif _is_image(entry):
                yield entry.path


def find_splits(root: Path) -> dict[str, Classes]:
    """By "train", "validation" and "test". A folder that is not split is all "train"."""
    if not root.is_dir():
        raise InputError(f"there is no folder {root}")
    folders = _subfolders(root)
    splits = {}
    for split, spellings in SPLIT_NAMES.items():
        found = [folder for folder in folders if folder.name.lower() in spellings]
        if len(found) > 1:
            raise InputError(f"{found[0]} and {found[1]} are both the {split} split. Keep one.")
        if found:
            splits[split] = found[0]
    # A "train" folder with no folders inside may be a class, beside "car" and "plane".
    if any(map(_subfolders, splits.values())):
        for folder in sorted(set(folders) - set(splits.values())):
            warn(f"{folder} is neither a training, validation nor test split, and is left out")
        return {split: _find_classes(folder) for split, folder in splits.items()}
    if len(folders) == 1 and _subfolders(folders[0]):  # What unzipping an archive leaves.
        return find_splits(folders[0])
    return {"train": _find_classes(root)}


def _find_classes(folder: Path) -> Classes:
    classes: Classes = {}
    for child in _subfolders(folder):
        if images := list(find_images(child)):
            # macOS and Linux spell an accented letter differently.
            classes.setdefault(unicodedata.normalize("NFC", child.name), []).extend(images)
    if not classes:
        raise InputError(
            f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}"
        )
    if loose := [entry.path for entry in _entries(folder) if _is_image(entry)]:
        warn(f"{len(loose)} images are in no class folder and are left out, such as {loose[0]}")
    return dict(sorted(classes.items()))


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[Path]:
    return [Path(entry.path) for entry in _entries(folder) if entry.is_dir()]


def _is_image(entry: os.DirEntry[str]) -> bool:
    """By its extension or else by its content, as downloads often lose their extension."""
    if IMAGE_NAME.search(entry.name):
        return not entry.is_dir()
    if not entry.is_file():
        return False
    try:
        with Image.open(entry.path, formats=FORMATS):
            return True
    except Image.DecompressionBombError:
        return True
    except (OSError, ValueError):
        return False
