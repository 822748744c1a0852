"""Where files go, and how they get there whole."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import platformdirs

from fcm_jax.errors import InputError

FORMAT_VERSION = 2


def cache_dir(purpose: str) -> Path:
    root = os.environ.get("FCM_JAX_CACHE") or platformdirs.user_cache_path("fcm-jax")
    return Path(root).expanduser() / purpose


def canonical_path(path: str | Path) -> str:
    """One spelling for each place: from the current directory if it is inside, which may move."""
    resolved, here = Path(path).expanduser().resolve(), Path.cwd().resolve()
    return (resolved.relative_to(here) if resolved.is_relative_to(here) else resolved).as_posix()


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A temporary path that becomes `path` only if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, content: Any) -> None:
    with replacing(path) as temporary:
        temporary.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def check_format(record: Any, source: Path) -> None:
    """Refuse a stored record that this version cannot be sure to read correctly."""
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{source} was not written by fcm-jax: it has no format version")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source} has format version {version}, which is newer than this fcm-jax can read "
            f"({FORMAT_VERSION}). Upgrade fcm-jax."
        )
