"""Write a command's results without replacing anything but its own earlier, unedited ones."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fcm_jax._io.files import replacing, write_json
from fcm_jax._io.run_marks import is_run_folder, read_object
from fcm_jax.errors import InputError
from fcm_jax.runs.folder import LOCK, OUR_NAMES

LEDGER = ".fcm-jax-outputs.json"
"""Kept beside the outputs: for each file's name, its kind and its SHA-256."""


@contextmanager
def writing_outputs(folder: str | Path, names: Iterable[str], kind: str) -> Iterator[Path]:
    """An empty folder to write some of `names` in. They move to `folder` if the block succeeds.

    A name that is taken is refused on entry, unless it holds what an output of the same `kind`
    left there. Such files are replaced, or removed if the block does not write them again.
    """
    folder, names = Path(folder).expanduser(), set(names)
    _refuse_taken(folder, names, kind)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".", folder) as staging:
        yield Path(staging)
        written = {path.name: _fingerprint(path, kind) for path in Path(staging).iterdir()}
        _refuse_taken(folder, names | written.keys(), kind)  # The block may have taken minutes.
        for name in written:
            with replacing(folder / name) as temporary:
                Path(staging, name).replace(temporary)
    for name in names - written.keys():
        (folder / name).unlink(missing_ok=True)
    write_json(folder / LEDGER, read_object(folder / LEDGER) | written)


def refuse_run_files(path: Path) -> None:
    """Raise if `path` is, or lies in, something that a run has written or has yet to write."""
    real = Path(os.path.realpath(path))
    for part in (real, *real.parents):
        if part.name.lower() in (*OUR_NAMES, LOCK) and is_run_folder(part.parent):
            raise InputError(f"{path} belongs to the run in {part.parent}. Write somewhere else.")


def _refuse_taken(folder: Path, names: set[str], kind: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, not a folder to write in")
    ledger, taken = read_object(folder / LEDGER), []
    for name in sorted(names):
        refuse_run_files(path := folder / name)
        plain = path.is_file() and not path.is_symlink()
        ours = plain and name in ledger and ledger[name] == _fingerprint(path, kind)
        if os.path.lexists(path) and not ours:
            taken.append(str(path))
    if taken:
        raise InputError(
            f"this would overwrite {', '.join(taken)}, and only an earlier, unedited {kind} is "
            "ever replaced. Choose another --out, or move what is there away."
        )


def _fingerprint(path: Path, kind: str) -> list[str]:
    with path.open("rb") as file:
        return [kind, hashlib.file_digest(file, "sha256").hexdigest()]
