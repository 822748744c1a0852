"""Read the pickles of CIFAR's Python version without running anything that they name."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fcm_jax.data.formats import MAX_FILE_BYTES, damaged
from fcm_jax.errors import InputError

_NUMPY_NAMES = ("_reconstruct", "_frombuffer", "ndarray", "dtype")


class _Inert:
    """Stands in for NumPy's classes and functions, and only keeps what it is given."""

    parts: tuple[Any, ...] = ()

    def __init__(self, *parts: Any) -> None:
        self.parts = parts

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.parts = state


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "numpy" and name in _NUMPY_NAMES:
            return _Inert
        if (module, name) == ("_codecs", "encode"):  # Python 3's bytes, in Python 2's protocol.
            return lambda text, _: text.encode("latin-1")
        raise InputError(f"it asks to run {module}.{name}, which no CIFAR file does")


def read_entries(path: Path, *names: str) -> list[Any]:
    """Those entries of a pickled dict. An array comes as its flat bytes, and a list as an array."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError("it is far too large")
        with path.open("rb") as file:
            entries = _Unpickler(file, encoding="bytes").load()
        entries = {_text(key): value for key, value in entries.items()}
        return [_as_array(entries[name]) for name in names]
    except OSError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = f"it has no entry {error}" if isinstance(error, KeyError) else error
        raise damaged(path, cause) from error


def _as_array(value: Any) -> np.ndarray:
    if not isinstance(value, _Inert):
        return np.array(
            [_text(item) if isinstance(item, bytes | str) else int(item) for item in value]
        )
    [content] = (part for part in value.parts if isinstance(part, bytes | bytearray))
    return np.frombuffer(content, np.uint8)


def _text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value
