"""Tell our own folders from other people's, without trusting what is in them."""

from pathlib import Path

from fcm_jax._io.files import read_json
from fcm_jax.errors import InputError


def is_run_folder(folder: Path) -> bool:
    return {"format_version", "card"} <= read_object(folder / "config.json").keys()


def read_object(path: Path) -> dict[str, object]:
    """Empty unless the file holds a JSON object."""
    try:
        content = read_json(path)
    except OSError, InputError:
        return {}
    return content if isinstance(content, dict) else {}
