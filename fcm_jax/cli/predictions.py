"""Predictions for files, in each output format."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from fcm_jax._io.console import track, warn
from fcm_jax._io.tables import Row, aligned, write_csv
from fcm_jax.data.listing import find_images
from fcm_jax.errors import InputError
from fcm_jax.inference.classifier import Classifier


def print_predictions(
    classifier: Classifier, sources: Sequence[Path], format: str, top_k: int
) -> None:
    """Unreadable files are named as they come, and make the command fail once the rest is done."""
    paths = image_paths(sources)
    unreadable = 0

    def rows() -> Iterator[Row]:
        nonlocal unreadable
        results = track(classifier.predict_files(paths), "Predicting", len(paths))
        for path, result in zip(paths, results, strict=True):
            if isinstance(result, InputError):
                unreadable += 1
                warn(str(result))
            else:
                yield _row(path, result, classifier.card.class_names, top_k)

    _print(rows(), format)
    refuse_unreadable(unreadable, len(paths))


def image_paths(sources: Sequence[Path]) -> list[str]:
    return [path for source in sources for path in _expand(source)]


def refuse_unreadable(unreadable: int, total: int) -> None:
    if unreadable:
        raise InputError(f"{unreadable} of {total} images could not be read")


def _expand(source: Path) -> list[str]:
    if not source.exists():
        raise InputError(f"there is no file or folder {source}")
    if paths := list(find_images(source)) if source.is_dir() else [str(source)]:
        return paths
    raise InputError(f"{source} has no images")


def _row(path: str, probabilities: np.ndarray, class_names: Sequence[str], top_k: int) -> Row:
    row: Row = {"path": path}
    for rank, index in enumerate(np.argsort(-probabilities, kind="stable")[:top_k], 1):
        suffix = f"_{rank}" if rank > 1 else ""
        row |= {
            f"label{suffix}": class_names[index],
            f"probability{suffix}": float(str(probabilities[index])),
        }
    return row


def _print(rows: Iterable[Row], format: str) -> None:
    if format == "csv":
        write_csv(sys.stdout, rows)
    elif format == "jsonl":
        for row in rows:
            print(json.dumps(row))
    elif table := [
        {k: f"{v:.1%}" if isinstance(v, float) else v for k, v in row.items()} for row in rows
    ]:
        print(aligned(table))
