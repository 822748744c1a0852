"""Fetch an official file over a connection that may be slow or break, or say where to put it."""

import hashlib
import os
import time
from pathlib import Path
from typing import NamedTuple

import filelock

from fcm_jax._io.console import Progress, warn
from fcm_jax.errors import FcmError

MIRROR_VARIABLE = "FCM_JAX_MIRROR"
PAUSES = (1, 2, 4)
"""Seconds before each new try. A try that gets further than any before starts them afresh."""
TIMEOUT_SECONDS = 30
CHUNK_BYTES = 2**14


class Remote(NamedTuple):
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


class _Refused(Exception):
    """Asking this source again would not help."""


def download(remote: Remote, folder: Path) -> Path:
    """The file appears in `folder` only once it is complete and its checksum is right."""
    path, partial = folder / remote.name, folder / f"{remote.name}.partial"
    mirror = os.environ.get(MIRROR_VARIABLE, "").rstrip("/")
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / f".{remote.name}.lock"):
        if path.exists():  # Another process got it meanwhile.
            return path
        if mirror:
            try:
                return _fetch(remote, f"{mirror}/{remote.name}", partial).replace(path)
            except _Refused as cause:
                warn(f"{MIRROR_VARIABLE} did not give {remote.name}: {cause}. Trying {remote.url}")
        try:
            return _fetch(remote, remote.url, partial).replace(path)
        except _Refused as cause:
            raise FcmError(_failure(remote, path, cause, _size(partial))) from None


def _failure(remote: Remote, path: Path, cause: Exception, kept: int) -> str:
    lines = [f"could not download {remote.name}: {cause}"]
    if kept:
        lines.append(f"The first {kept:,} bytes are kept, and the same command goes on from there.")
    lines.append(
        f"You can set {MIRROR_VARIABLE} to the address of a folder that has the file. Or get "
        f"{remote.url} ({remote.size:,} bytes) some other way, and save it as {path}"
    )
    return "\n".join(lines)


def _fetch(remote: Remote, url: str, partial: Path) -> Path:
    # The fault may lie in what an earlier command or another source left.
    for _ in range(2 if _size(partial) else 1):
        _complete(remote, url, partial)
        with partial.open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() == remote.sha256:
                return partial
        partial.unlink()
    raise _Refused("its checksum is wrong")


def _complete(remote: Remote, url: str, partial: Path) -> None:
    import requests

    furthest, pauses = _size(partial), iter(PAUSES)
    while _size(partial) < remote.size:
        try:
            return _append(remote, url, partial)
        except requests.RequestException as error:
            if _size(partial) > furthest:
                furthest, pauses = _size(partial), iter(PAUSES)
            if (pause := next(pauses, None)) is None:
                # Not the error's text, which may hold the password in a mirror's address.
                answer = error.response
                cause = type(error).__name__ if answer is None else f"HTTP {answer.status_code}"
                raise _Refused(f"{cause}, {len(PAUSES) + 1} times in a row") from error
            time.sleep(pause)


def _append(remote: Remote, url: str, partial: Path) -> None:
    import requests

    headers = {"Range": f"bytes={_size(partial)}-", "Accept-Encoding": "identity"}
    with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if response.status_code >= 500 or response.status_code in (408, 429):
            response.raise_for_status()
        if not response.ok:
            raise _Refused(f"HTTP {response.status_code}")
        start = _size(partial) if response.status_code == 206 else 0
        promised = response.headers.get("Content-Length", str(remote.size - start))
        if promised != str(remote.size - start):  # Such as a page that asks to log in.
            raise _Refused("the answer has another size than the file")
        label = f"Downloading {remote.name}"
        with partial.open("ab" if start else "wb") as f, Progress(label, remote.size, start) as bar:
            for chunk in response.iter_content(CHUNK_BYTES):
                bar.advance(f.write(chunk[: remote.size - bar.done]), "bytes")
                if bar.done == remote.size:
                    return
    raise requests.ConnectionError("the answer ended early")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
