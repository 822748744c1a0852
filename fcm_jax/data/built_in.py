"""The digits, MNIST, CIFAR-10 and CIFAR-100."""

import statistics
import tarfile
import zlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fcm_jax._io.console import warn
from fcm_jax._io.files import replacing
from fcm_jax.data import foreign
from fcm_jax.data.dataset import Dataset, Split
from fcm_jax.data.download import Remote, download
from fcm_jax.data.formats import damaged, read_cifar, read_idx

DIGIT_NAMES = tuple("0123456789")

_MNIST = "https://storage.googleapis.com/cvdf-datasets/mnist"
_KERAS_MNIST = "mnist.npz"
MNIST_FILES = (
    Remote(
        f"{_MNIST}/train-images-idx3-ubyte.gz",
        9912422,
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    ),
    Remote(
        f"{_MNIST}/train-labels-idx1-ubyte.gz",
        28881,
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    ),
    Remote(
        f"{_MNIST}/t10k-images-idx3-ubyte.gz",
        1648877,
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    ),
    Remote(
        f"{_MNIST}/t10k-labels-idx1-ubyte.gz",
        4542,
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
    ),
)


class Cifar(NamedTuple):
    name: str
    archive: Remote
    folder: str
    train_files: tuple[str, ...]
    test_file: str
    names_file: str
    label_bytes: int
    classes: int
    python: foreign.PythonCifar


CIFAR10 = Cifar(
    "cifar10",
    Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        170052171,
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar-10-batches-bin",
    tuple(f"data_batch_{number}.bin" for number in range(1, 6)),
    "test_batch.bin",
    "batches.meta.txt",
    label_bytes=1,
    classes=10,
    python=foreign.CIFAR10,
)
CIFAR100 = Cifar(
    "cifar100",
    Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        168513733,
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "cifar-100-binary",
    ("train.bin",),
    "test.bin",
    "fine_label_names.txt",
    label_bytes=2,
    classes=100,
    python=foreign.CIFAR100,
)


def load_digits() -> Dataset:
    """1,797 8x8 digits, with the same fifth held out every time. digits.txt credits them."""
    rows = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.int64, delimiter=",")
    images = np.round(rows[:, :-1].reshape(-1, 8, 8, 1) * (255 / 16)).astype(np.uint8)
    train, test = Split(images, rows[:, -1]).hold_out(359, seed=0)
    return Dataset(train, test, DIGIT_NAMES)


def load_mnist(root: Path, elsewhere: list[Path]) -> Dataset:
    """What is missing from `root` is looked for `elsewhere`, and then downloaded."""
    homes = [root / "mnist", root, *elsewhere]

    def read(remote: Remote, dimensions: int) -> np.ndarray:
        return read_idx(_mnist_file(remote, homes) or download(remote, homes[0]), dimensions)

    if (keras_file := _first_file(homes, _KERAS_MNIST)) and not _has_mnist_files(homes):
        train, test = foreign.read_keras_mnist(keras_file)
    else:
        train, test = (
            Split(read(images, 3)[..., None], read(labels, 1).astype(np.int64))
            for images, labels in (MNIST_FILES[:2], MNIST_FILES[2:])
        )
    return _noting_unofficial_size(Dataset(train, test, DIGIT_NAMES), root, 60_000)


def load_cifar(cifar: Cifar, root: Path, elsewhere: list[Path]) -> Dataset:
    """Like `load_mnist`."""
    homes = [root / cifar.name, root]
    folder, missing = _cifar_folder(cifar, homes)
    archive = _first_file(homes, cifar.archive.name)
    if missing and (theirs := foreign.find_cifar(cifar.python, homes + elsewhere)) and not archive:
        folder, ((*parts, test), names) = theirs, foreign.read_cifar(cifar.python, theirs)
    else:
        if missing:
            _unpack(archive or download(cifar.archive, homes[0]), missing, folder)
        (*parts, test), names = _read_binary_cifar(cifar, folder)
    images = np.concatenate([part.images for part in parts])
    train = Split(images, np.concatenate([part.labels for part in parts]))
    return _noting_unofficial_size(Dataset(train, test, names), folder, 50_000)


def has_mnist(root: Path, elsewhere: list[Path]) -> bool:
    """Whether `load_mnist` can do without a download."""
    homes = [root / "mnist", root, *elsewhere]
    return _has_mnist_files(homes) or bool(_first_file(homes, _KERAS_MNIST))


def has_cifar(cifar: Cifar, root: Path, elsewhere: list[Path]) -> bool:
    """Whether `load_cifar` can do without a download."""
    homes = [root / cifar.name, root]
    _, missing = _cifar_folder(cifar, homes)
    archive = _first_file(homes, cifar.archive.name)
    return not missing or bool(archive or foreign.find_cifar(cifar.python, homes + elsewhere))


def _first_file(folders: list[Path], *names: str) -> Path | None:
    return next(filter(Path.is_file, (folder / name for folder in folders for name in names)), None)


def _mnist_file(remote: Remote, homes: list[Path]) -> Path | None:
    folders = homes + [home / "MNIST" / "raw" for home in homes]  # torchvision's
    # Browsers often unzip what they download.
    return _first_file(folders, remote.name, remote.name.removesuffix(".gz"))


def _has_mnist_files(homes: list[Path]) -> bool:
    return all(_mnist_file(remote, homes) for remote in MNIST_FILES)


def _read_binary_cifar(cifar: Cifar, folder: Path) -> tuple[list[Split], tuple[str, ...]]:
    names = tuple((folder / cifar.names_file).read_text(encoding="utf-8-sig").split())
    if len(names) != cifar.classes:
        raise damaged(folder / cifar.names_file, f"it has {len(names)} names, not {cifar.classes}")
    paths = [folder / name for name in (*cifar.train_files, cifar.test_file)]
    sizes = {path: path.stat().st_size for path in paths}
    usual = statistics.mode(sizes.values())
    if len(cifar.train_files) > 1 and (odd := [path for path in paths if sizes[path] != usual]):
        raise damaged(odd[0], f"it has {sizes[odd[0]]:,} bytes, and the other batches {usual:,}")
    return [read_cifar(path, cifar.label_bytes, cifar.classes) for path in paths], names


def _cifar_folder(cifar: Cifar, homes: list[Path]) -> tuple[Path, set[str]]:
    """Where the unpacked files are, of the places that a person would put them, and which lack."""
    names = (*cifar.train_files, cifar.test_file, cifar.names_file)
    folders = [home / cifar.folder for home in homes] + homes
    missing = {f: {name for name in names if not (f / name).is_file()} for f in folders}
    return min(missing.items(), key=lambda pair: len(pair[1]))


def _unpack(archive: Path, names: set[str], folder: Path) -> None:
    try:
        with tarfile.open(archive) as tar:
            for member in tar:
                name = member.name.rpartition("/")[2]
                if name in names and (content := tar.extractfile(member)):
                    with replacing(folder / name) as temporary:
                        temporary.write_bytes(content.read())
                    names = names - {name}
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise damaged(archive, "it is not a complete tar archive") from error
    if names:
        raise damaged(archive, f"it lacks {', '.join(sorted(names))}")


def _noting_unofficial_size(dataset: Dataset, folder: Path, train_size: int) -> Dataset:
    if (len(dataset.train), len(dataset.test)) != (train_size, 10_000):
        warn(
            f"{folder} has {len(dataset.train):,} training and {len(dataset.test):,} test images. "
            f"The official files have {train_size:,} and 10,000."
        )
    return dataset
