"""Find the images in a folder, and work out its classes and splits."""

import itertools
import mimetypes
import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from PIL import Image

from fcm_jax._io.console import warn
from fcm_jax._io.run_marks import is_run_folder
from fcm_jax.data.images import FORMATS
from fcm_jax.data.split_names import SPLIT_NAMES, is_aside, is_wrapper, split_name
from fcm_jax.errors import InputError

# Also formats that we cannot read, so that such photos are reported instead of passed over.
IMAGE_NAME = re.compile(
    r"\.(jpe?g|jpe|jfif|png|webp|bmp|gif|tiff?|avif|p[pgb]m|hei[cf]|hif|jxl|jp2|psd|svg|tga|exr"
    r"|dcm|dng|raw|cr[23]|nef|arw|orf|raf|rw2)$",
    re.IGNORECASE,
)
SYSTEM_NAMES = frozenset(
    {"__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir", "$recycle.bin", "lost+found"}
)
_IF_A_CLASS = "If it is a class, move all the classes into a new folder named train."

type Classes = dict[str, list[str]]
"""Image paths by class name."""


def find_images(folder: str | Path, _above: frozenset[str] = frozenset()) -> Iterator[str]:
    """Paths at any depth, in name order. A link back to a folder above is not followed, and a
    broken link is listed, so that it is reported along with the unreadable files."""
    if (real := os.path.realpath(folder)) not in _above:
        for entry in _entries(folder):
            if _is_lost_folder(entry) or _is_image(entry):
                yield entry.path
            elif entry.is_dir():
                yield from find_images(entry.path, _above | {real})


def find_splits(root: Path) -> dict[str, Classes]:
    """By "train", "validation" and "test". A folder that is not split is all "train"."""
    if not root.is_dir():
        raise _broken_link(root) if root.is_symlink() else InputError(f"there is no folder {root}")
    folders = _subfolders(root)
    named = _named_splits(folders)
    if named and _are_splits(named, [f for f in folders if f not in named.values()]):
        splits = _read_splits({split: _unwrap(folder) for split, folder in named.items()})
        for folder in sorted(set(folders) - set(named.values())):
            warn(f"{folder} is neither a training, validation nor test split, and is left out")
        return splits
    if len(folders) == 1 and _subfolders(folders[0]):  # What unzipping an archive leaves.
        return find_splits(folders[0])
    return {"train": _find_classes(root)}


def _named_splits(folders: list[Path]) -> dict[str, Path]:
    """For each split, the folder that is most plainly named after it, if any is."""
    names = {folder: name for folder in folders if (name := split_name(folder.name))}
    chosen: dict[str, Path] = {}
    for split, usual in SPLIT_NAMES.items():
        rests = [names[folder].rest for folder in chosen.values()] or [()]
        ranks = {
            folder: (folder.name.lower() in usual, name.rest in rests)
            for folder, name in names.items()
            if name.split == split
        }
        best = [folder for folder in ranks if ranks[folder] == max(ranks.values())]
        # Without folders inside, they may be classes, such as bullet_train and freight_train.
        if len(nested := [folder for folder in best if _class_names(folder)]) > 1 and (
            any(ranks[nested[0]]) or _class_names(nested[0]) & _class_names(nested[1])
        ):
            raise InputError(f"{nested[0]} and {nested[1]} are both the {split} split. Keep one.")
        if best:
            chosen[split] = (nested or best)[0]
    return chosen


def _are_splits(named: dict[str, Path], others: list[Path]) -> bool:
    """Or else classes: "train" is also a vehicle, and a class may keep its images in folders."""
    for pair in itertools.combinations(named.values(), 2):
        alike = len({name.rest for folder in pair if (name := split_name(folder.name))}) == 1
        if alike or _class_names(pair[0]) & _class_names(pair[1]):
            return True
    split, main = next(iter(named.items()))
    if not (classes := _class_names(main)):
        return False
    rivals = [f for f in (*others, *named.values()) if f != main and not is_aside(f.name)]
    rivals = [folder for folder in rivals if any(find_images(folder))]
    if not rivals:
        return True
    if len(classes) == 1:
        return False
    twins = [folder for folder in rivals if classes & _class_names(folder)]
    plain_name = split_name(main.name) == (split, ())
    if not twins and (len(rivals) > 1 or not plain_name or _loose_images(main)):
        return False
    if len(twins) > 2:  # Classes that are all divided alike, such as by year.
        return False
    rival = (twins or rivals)[0]
    raise InputError(
        f"{main} may be the {split} split, or a class beside {rival.name}. If it is a split, name "
        f"the splits train, val and test, or move {rival.name} away. {_IF_A_CLASS}"
    )


def _read_splits(folders: dict[str, Path]) -> dict[str, Classes]:
    """The first split must have classes. Competitions publish the others without labels."""
    splits: dict[str, Classes] = {}
    for split, folder in folders.items():
        if _subfolders(folder) or not _loose_images(folder):
            splits[split] = _find_classes(folder)
        elif splits:
            warn(f"{folder} has no class folders, so its images have no labels and are left out")
        else:
            raise InputError(
                f"{folder} is named like a split, but its images have no labels. Sort them into "
                f"class folders, such as {folder / 'cat' / '1.jpg'}. {_IF_A_CLASS}"
            )
    return splits


def _unwrap(split: Path) -> Path:
    """Go down through `seg_train/seg_train` or `train/images`."""
    match _subfolders(split):
        case [only] if only.name.lower() == split.name.lower() or is_wrapper(only.name):
            return _unwrap(only)
        case [only] if split_name(only.name) and _subfolders(only):
            names = (split_name(folder.name) for folder in (split, only))
            if len({name and name.split for name in names}) == 1:
                return _unwrap(only)
    return split


def _class_names(split: Path) -> set[str]:
    return {_class_name(folder) for folder in _subfolders(_unwrap(split))}


def _class_name(folder: Path) -> str:
    """macOS and Linux spell an accented letter differently."""
    return unicodedata.normalize("NFC", folder.name)


def _find_classes(folder: Path) -> Classes:
    classes: Classes = {}
    for child in _subfolders(folder):
        classes.setdefault(_class_name(child), []).extend(find_images(child))
    if not any(classes.values()):
        raise InputError(
            f"{folder} has no images in class folders, such as {folder / 'cat' / '1.jpg'}"
        )
    if empty := [name for name, images in classes.items() if not images]:
        raise InputError(
            f"these class folders in {folder} are empty of images: {', '.join(empty)}. "
            "Add their images, or move them away."
        )
    if loose := _loose_images(folder):
        warn(f"{len(loose)} images are in no class folder and are left out, such as {loose[0]}")
    return dict(sorted(classes.items()))


def _loose_images(folder: Path) -> list[str]:
    return [entry.path for entry in _entries(folder) if _is_image(entry)]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        visible = [e for e in entries if e.name[0] != "." and e.name.lower() not in SYSTEM_NAMES]
    return sorted(visible, key=lambda entry: entry.name)


def _subfolders(folder: Path) -> list[Path]:
    """Those that may be classes or splits."""
    entries = _entries(folder)
    if lost := next(filter(_is_lost_folder, entries), None):
        raise _broken_link(Path(lost.path))
    folders = (Path(entry.path) for entry in entries if entry.is_dir())
    return [folder for folder in folders if not _holds_runs(folder)]


def _holds_runs(folder: Path) -> bool:
    """Training from within the data's own folder leaves these beside the classes."""
    return is_run_folder(folder) or (
        folder.name == "runs" and any(map(is_run_folder, folder.iterdir()))
    )


def _is_lost_folder(entry: os.DirEntry[str]) -> bool:
    """A broken link, unless its name is that of a file."""
    if not entry.is_symlink() or Path(entry.path).exists():
        return False
    return not (IMAGE_NAME.search(entry.name) or mimetypes.guess_type(entry.name)[0])


def _broken_link(link: Path) -> InputError:
    return InputError(
        f"{link} is a broken link to {link.readlink()}. Restore what it points to, or remove it."
    )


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
    except OSError, ValueError:
        return False
