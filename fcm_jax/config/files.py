"""Find and run the Python files that describe an experiment."""

import difflib
import runpy
import traceback
from pathlib import Path
from typing import cast

from fcm_jax.config.experiment import Experiment
from fcm_jax.config.settings import Config
from fcm_jax.errors import InputError

_PACKAGE = Path(__file__).parents[1]


def named_configs() -> dict[str, Path]:
    """The shipped files: inside the package when it is installed, beside it in a checkout."""
    folder = (
        _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
    )
    return {path.stem: path for path in sorted(folder.glob("*.py"))}


def load_config(source: str | Path) -> Config | Experiment:
    """Run a config file, and give its `config`.

    Args:
        source: The path of a Python file, or the name of a shipped config.

    Returns:
        A `Config`, or an `Experiment` if the file sets one.

    Raises:
        InputError: If there is no such file, it fails, or it sets no config.

    Examples:
        >>> load_config("cifar10_fcm56").steps
        50000
    """
    return load_definition(source, Config, Experiment)


def load_definition[T](source: str | Path, kind: type[T], *others: type) -> T:
    """Run a file and return its `config`, which must be a `kind` or one of the `others`."""
    path = _find(source)
    try:
        config = runpy.run_path(str(path)).get("config")
    except Exception as error:
        frames = traceback.walk_tb(error.__traceback__)
        lines = [f", line {n}" for frame, n in frames if frame.f_code.co_filename == str(path)]
        raise InputError(f"{path}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error
    if not isinstance(config, (kind, *others)):
        found = "nothing" if config is None else f"a {type(config).__name__}"
        raise InputError(f"{path} must set `config = {kind.__name__}(...)`, but sets it to {found}")
    return cast(T, config)


def _find(source: str | Path) -> Path:
    path, named = Path(source).expanduser(), named_configs()
    if path.is_file():
        return path
    if str(source) in named:
        return named[str(source)]
    nearest = difflib.get_close_matches(path.stem, named) or named
    raise InputError(f"there is no config file {source}. Shipped configs: {', '.join(nearest)}")
