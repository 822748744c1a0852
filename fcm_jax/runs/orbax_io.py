"""Write and read one Orbax checkpoint under any path, and leave nothing running afterwards."""

import asyncio
import functools
import os
import re
import shutil
import tempfile
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp

from fcm_jax.errors import FcmError

type Arrays = dict[str, np.ndarray]


def write(path: Path, arrays: Arrays, notes: dict[str, Any], unfinished: Path) -> None:
    """`path` appears only once it is whole. Until then, the files may be at `unfinished`."""

    def save(target: Path) -> None:
        _run(lambda checkpointer: checkpointer.save(target, arrays, custom_metadata=notes))

    if _is_plain(path := path.resolve()):
        return save(path)
    with _plain_stand_in() as stand_in:
        save(stand_in)
        shutil.copytree(stand_in, unfinished, copy_function=_copy_to_disk)
    unfinished.rename(path)


def read(path: Path) -> tuple[Arrays, dict[str, Any]]:
    """The arrays and the notes."""

    def restore(source: Path) -> tuple[Arrays, dict[str, Any]]:
        notes = _run(lambda checkpointer: checkpointer.metadata(source)).custom_metadata
        arrays = _run(lambda checkpointer: checkpointer.restore(source))
        return jax.tree.map(np.asarray, arrays), notes

    # Version 0.1.0 saved under brackets without merging the writer's part, which is all of it.
    merged = (path / "manifest.ocdbt").exists()
    if _is_plain(path := path.resolve()) and merged:
        return restore(path)
    with _plain_stand_in() as stand_in:
        try:
            shutil.copytree(path, stand_in)
            for part in [] if merged else path.glob("ocdbt.process_0"):
                shutil.copytree(part, stand_in, dirs_exist_ok=True)
        except OSError as error:  # No sign of damage, so it must not be taken for that.
            raise FcmError(f"could not copy {path} to {stand_in} to read it: {error}") from error
        return restore(stand_in)


def _is_plain(path: Path) -> bool:
    """Orbax reads parts of other paths as glob patterns, separators or addresses."""
    return all(re.fullmatch(r"[\w .,+=@()~-]+", part) for part in path.parts[1:])


@contextmanager
def _plain_stand_in() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="fcm-jax-") as folder:
        if not _is_plain(path := Path(folder).resolve()):
            raise FcmError(
                f"checkpoints have to pass through {path.parent}, whose name Orbax would misread. "
                "Set TMPDIR to a folder with only letters and digits in its path."
            )
        yield path / "checkpoint"


def _copy_to_disk(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    with Path(target).open("rb+") as file:
        os.fsync(file.fileno())


def _run[T](action: Callable[[Any], T]) -> T:
    """In a thread, so that Ctrl-C cannot close an event loop that has work in flight."""
    process = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=process, active_processes={process})
    handler = ocp.PyTreeCheckpointHandler(
        multiprocessing_options=alone,
        type_handler_registry=ocp.type_handlers.create_type_handler_registry(
            (np.ndarray, _PatientHandler()),
            (jax.Array, ocp.type_handlers.ArrayHandler()),  # Unused, but Orbax warns without it.
        ),
    )
    with (
        ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer,
        ThreadPoolExecutor(1) as thread,
    ):
        return thread.submit(action, checkpointer).result()


def _awaiting_its_tasks[T](method: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    @functools.wraps(method)
    async def wrapped(*args: Any, **kwargs: Any) -> T:
        earlier = asyncio.all_tasks()
        try:
            return await method(*args, **kwargs)
        except Exception:
            await asyncio.gather(*asyncio.all_tasks() - earlier, return_exceptions=True)
            raise

    return wrapped


class _PatientHandler(ocp.type_handlers.NumpyHandler):
    """When one array fails, Orbax closes its event loop on the reads or writes of all the others,
    and each then prints "Event loop is closed". This waits for them."""

    metadata = _awaiting_its_tasks(ocp.type_handlers.NumpyHandler.metadata)
    deserialize = _awaiting_its_tasks(ocp.type_handlers.NumpyHandler.deserialize)
    _background_serialize = _awaiting_its_tasks(
        ocp.type_handlers.NumpyHandler._background_serialize
    )
