"""Find and run the Python files that describe an experiment."""

import difflib
import runpy
import traceback
from pathlib import Path
from typing import TypeVar

from fcm_jax.config.settings import Config
from fcm_jax.errors import InputError

T = TypeVar("T")

_PACKAGE = Path(__file__).parents[1]


def named_configs() -> dict[str, Path]:
    """The shipped files: inside the package when it is installed, beside it in a checkout."""
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(source: str | Path) -> Config:
    """The `config` of a Python file, given by its path or by the name of a shipped one."""
    return load_definition(source, Config)


def load_definition(source: str | Path, kind: type[T]) -> T:
    """Run a file and return its `config`, which must be a `kind`."""
    path = _find(source)
    try:
        config = runpy.run_path(str(path)).get("config")
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f", line {frame.lineno}" for frame in frames if frame.filename == str(path)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    if not isinstance(config, kind):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise InputError(f"{path} must set `config = {kind.__name__}(...)`, but sets it to {found}")
    return config


def _find(source: str | Path) -> Path:
    path, named = Path(source).expanduser(), named_configs()
    if path.is_file():
        return path
    if str(source) in named:
        return named[str(source)]
    nearest = difflib.get_close_matches(path.stem, named) or named
    raise InputError(f"there is no config file {source}. Shipped configs: {', '.join(nearest)}")
