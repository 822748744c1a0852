"""Short names for the runs that a report compares."""

import itertools
from collections.abc import Sequence
from pathlib import Path


def short_names(paths: Sequence[str | Path]) -> dict[str, Path]:
    """Each path by as little of it as tells it from the others."""
    parts = {Path(path).expanduser().resolve().parts: Path(path).expanduser() for path in paths}
    length = next(n for n in itertools.count(1) if len({p[-n:] for p in parts}) == len(parts))
    return {str(Path(*part[-length:])): path for part, path in parts.items()}
