"""Orbax checkpoints of host arrays by name, which therefore restore on any devices."""

import shutil
import uuid
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from fcm_jax._io.console import warn
from fcm_jax.errors import FcmError, InputError

KEPT = 2
KEEP = ".keep"
UNFINISHED = ".orbax-checkpoint-tmp"


class DamagedError(FcmError):
    pass


class Checkpoint(NamedTuple):
    step: int
    arrays: dict[str, np.ndarray]
    notes: dict[str, Any]


def by_name(tree: Any) -> dict[str, np.ndarray]:
    leaves = jax.tree.leaves_with_path(tree)
    return {_name(path): np.asarray(leaf) for path, leaf in leaves}


def fill[T](template: T, arrays: dict[str, np.ndarray]) -> T:
    """Undo `by_name`."""

    def find(path: Any, like: Any) -> np.ndarray:
        array = arrays.get(_name(path))
        if array is None or array.shape != like.shape:
            raise FcmError(
                f"the checkpoint does not fit this run: it lacks {_name(path)} {like.shape}"
            )
        return array

    return jax.tree.map_with_path(find, template)


def saved_steps(folder: Path) -> list[int]:
    """Orbax gives a checkpoint its final name only once it is complete."""
    return sorted(int(path.name) for path in folder.glob("*") if path.name.isdecimal())


def save(folder: Path, checkpoint: Checkpoint, keep: bool = False) -> None:
    """Older checkpoints go only after the new one is whole, and never if saved to `keep`."""
    from fcm_jax.runs import orbax_io  # Importing Orbax takes a second.

    notes = {**checkpoint.notes, "crc": _checksum(checkpoint.arrays)}
    unfinished = folder / f"{checkpoint.step}{UNFINISHED}-{uuid.uuid4().hex[:6]}"
    if keep:  # A mark, so that resuming without the setting cannot lose it.
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{checkpoint.step}{KEEP}").touch()
    try:
        orbax_io.write(folder / str(checkpoint.step), checkpoint.arrays, notes, unfinished)
    except (OSError, ValueError, RuntimeError) as error:
        raise OSError(f"saving step {checkpoint.step} failed: {_cause(error)}") from error
    finally:
        for leftover in folder.glob(f"*{UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)
    for step in [s for s in saved_steps(folder)[:-KEPT] if not (folder / f"{s}{KEEP}").exists()]:
        # Renamed first, so that a kill cannot leave half a checkpoint under a good name.
        shutil.rmtree((folder / str(step)).rename(folder / f"{step}{UNFINISHED}-old"))


def restore(folder: Path, step: int) -> Checkpoint:
    if step not in (steps := saved_steps(folder)):
        raise InputError(
            f"{folder} has no step {step}, only {', '.join(map(str, steps)) or 'none'}. "
            "To keep more, train with --keep-every."
        )
    try:
        return _restore(folder / str(step))
    except PermissionError, FcmError:
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds for a bad file.
        raise DamagedError(
            f"checkpoint {folder / str(step)} is damaged: {_cause(error)}"
        ) from error


def restore_latest(folder: Path, *, set_damaged_aside: bool) -> Checkpoint | None:
    """The newest checkpoint that is whole, or None if there are none at all."""
    damaged: list[Path] = []
    for step in reversed(saved_steps(folder)):
        try:
            checkpoint = restore(folder, step)
        except DamagedError as error:
            warn(str(error))
            damaged.append(folder / str(step))
            continue
        for path in damaged if set_damaged_aside else []:
            kept = path.rename(path.with_name(f"{path.name}.damaged-{uuid.uuid4().hex[:6]}"))
            warn(f"kept it as {kept}, and went back to step {step}")
        return checkpoint
    if damaged:
        raise FcmError(f"every checkpoint in {folder} is damaged. Move them away to start again.")
    return None


def _restore(path: Path) -> Checkpoint:
    from fcm_jax.runs import orbax_io

    arrays, notes = orbax_io.read(path)
    if _checksum(arrays) != notes["crc"]:
        raise ValueError("its checksum is wrong")
    return Checkpoint(int(path.name), arrays, notes)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _checksum(arrays: dict[str, np.ndarray]) -> int:
    crc = 0
    for name in sorted(arrays):
        crc = zlib.crc32(name.encode() + arrays[name].tobytes(), crc)
    return crc


def _cause(error: BaseException) -> str:
    """The innermost message, without the kilobytes of context that TensorStore appends."""
    while error.__cause__:
        error = error.__cause__
    return str(error).partition(" [source locations")[0].partition("\n")[0][:400]
