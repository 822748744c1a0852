"""Fetch an official file, or say where to put it by hand."""

from pathlib import Path
from typing import NamedTuple

from fcm_jax._io.console import Progress
from fcm_jax.errors import FcmError


class Remote(NamedTuple):
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]


def download(remote: Remote, folder: Path) -> Path:
    """The file appears in `folder` only once it is complete and its checksum is right."""
    import pooch

    try:
        with _PoochProgress(f"Downloading {remote.name}", remote.size) as bar:
            downloader = pooch.HTTPDownloader(progressbar=bar, chunk_size=2**16, timeout=30)
            pooch.get_logger().setLevel("WARNING")
            return Path(
                pooch.retrieve(remote.url, remote.sha256, remote.name, folder, None, downloader)
            )
    except (OSError, ValueError) as error:
        cause = "its checksum is wrong" if isinstance(error, ValueError) else str(error)[:160]
        raise FcmError(
            f"could not download {remote.name}: {cause}\n"
            f"Get {remote.url} ({remote.size:,} bytes) some other way, "
            f"and save it as {folder / remote.name}"
        ) from error


class _PoochProgress(Progress):
    """The part of tqdm's interface that pooch calls."""

    def update(self, count: int) -> None:
        # Pooch counts whole chunks, and then the whole file once more.
        if count := min(count, self.total - self.done):
            self.advance(count, "bytes")

    def reset(self) -> None:
        pass

    def close(self) -> None:
        pass
