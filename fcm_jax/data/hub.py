"""An image set from the Hugging Face hub, by its name."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import huggingface_hub

from fcm_jax._io.hub import limit_timeouts
from fcm_jax.config import DataConfig
from fcm_jax.data import parquet
from fcm_jax.data.dataset import Dataset
from fcm_jax.data.images import Decoding
from fcm_jax.errors import FcmError, InputError

# On the second, the hub keeps a Parquet copy of a set that was published in another form.
BRANCHES = ("main", "refs/convert/parquet")


def load_from_hub(config: DataConfig, decoding: Decoding) -> Dataset:
    """`config.name` is hf:OWNER/NAME or hf:OWNER/NAME:SUBSET."""
    parquet.import_pyarrow()  # Before a download that would be in vain.
    limit_timeouts()
    repository, _, subset = config.name.removeprefix("hf:").partition(":")
    cache = config.dir and Path(config.dir).expanduser()

    def wanted(names: Iterable[str]) -> list[str]:
        shards = (name for name in names if name.endswith(".parquet"))
        return [name for name in shards if not subset or name.startswith(f"{subset}/")]

    def shards(branch: str, **options: Any) -> tuple[Path, list[Path]]:
        folder = huggingface_hub.snapshot_download(
            repository, repo_type="dataset", revision=branch, cache_dir=cache, **options
        )
        names = (path.relative_to(folder).as_posix() for path in parquet.find_parquet(Path(folder)))
        return Path(folder), [Path(folder, name) for name in wanted(names)]

    def download() -> tuple[Path, list[Path]]:
        for branch in BRANCHES:
            listed = huggingface_hub.list_repo_files(
                repository, repo_type="dataset", revision=branch
            )
            if splits := parquet.shards_by_split(wanted(listed), config.name):
                return shards(
                    branch, allow_patterns=[x for split in splits.values() for x in split]
                )
        raise InputError(f"{config.name} has no Parquet files")

    def downloaded_before(failure: Exception) -> tuple[Path, list[Path]]:
        for branch in BRANCHES:
            try:
                if (found := shards(branch, local_files_only=True))[1]:
                    return found
            except OSError, ValueError:
                continue
        cause = str(failure).partition("\n")[0]
        raise FcmError(
            f"could not download {config.name}: {cause}\n"
            "Check the name, or give a folder with its Parquet files to --data.name folder."
        ) from failure

    try:
        root, files = download()
    except InputError:
        raise
    except Exception as error:  # The errors of the hub's HTTP library share no base with its own.
        root, files = downloaded_before(error)
    return parquet.load_parquet(root, files, config, decoding)
