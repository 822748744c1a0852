import gzip
import os
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcm_jax import load_dataset
from fcm_jax.config import DataConfig
from fcm_jax.data import built_in, foreign
from fcm_jax.data.formats import read_cifar, read_idx
from fcm_jax.data.preprocessing import channel_statistics
from fcm_jax.data.sources import is_on_disk
from fcm_jax.errors import InputError

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
IDX = struct.pack(">4I", 0x803, 2, 3, 4) + PIXELS.tobytes()
RECORD = bytes([3, 42]) + bytes([10] * 1024 + [20] * 1024 + [30] * 1023 + [99])


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    def write(name, content):
        path = tmp_path_factory.getbasetemp() / name
        path.write_bytes(content)
        return path

    return write


def test_idx_zipped_or_not(scratch):
    for path in (scratch("images", IDX), scratch("images.gz", gzip.compress(IDX))):
        np.testing.assert_array_equal(read_idx(path, 3), PIXELS)


@given(st.data(), st.booleans())
def test_a_truncated_idx_file_is_named(scratch, data, zipped):
    content = gzip.compress(IDX, mtime=0) if zipped else IDX
    path = scratch(
        "cut.gz" if zipped else "cut", content[: data.draw(st.integers(0, len(content) - 1))]
    )
    with pytest.raises(InputError, match=r"cut.* is damaged"):
        read_idx(path, 3)


@given(st.integers(0, 3), st.integers(0, 2**32 - 1))
def test_a_wrong_idx_header_is_refused(scratch, field, value):
    header = list(struct.unpack(">4I", IDX[:16]))
    header[field] = value + (value == header[field])
    with pytest.raises(InputError, match="is damaged"):
        read_idx(scratch("header", struct.pack(">4I", *header) + IDX[16:]), 3)


@given(st.integers(0, 2), st.integers(1, len(RECORD) - 1))
def test_a_truncated_cifar_file_is_refused(scratch, whole, extra):
    with pytest.raises(InputError, match="byte records"):
        read_cifar(scratch("cut.bin", RECORD * whole + RECORD[:extra]), 2, 100)


@given(st.integers(100, 255))
def test_an_impossible_cifar_label_is_refused(scratch, label):
    with pytest.raises(InputError, match=f"label {label}"):
        read_cifar(scratch("label.bin", bytes([0, label]) + RECORD[2:]), 2, 100)


def test_a_cifar10_batch_cut_between_records_is_refused(tmp_path):
    for name in (*built_in.CIFAR10.train_files, "test_batch.bin"):
        (tmp_path / name).write_bytes(bytes(3073) * (1 if "3" in name else 2))
    (tmp_path / "batches.meta.txt").write_text("\n".join("abcdefghij"))
    with pytest.raises(InputError, match=r"data_batch_3\.bin is damaged"):
        load_dataset(DataConfig("cifar10", tmp_path))


def zeroed(content, start, length):
    return content[:start] + bytes(length) + content[start + length :]


@pytest.mark.parametrize(("label_bytes", "classes"), [(1, 10), (2, 100)])
@given(st.integers(0, 20_000), st.integers(4096, 10_000))
def test_zeros_in_a_cifar_file_are_refused(scratch, label_bytes, classes, start, length):
    content = (bytes([7] * label_bytes) + RECORD[2:]) * 10
    with pytest.raises(InputError, match=r"zeroed\.bin is damaged: part of it is all zeros"):
        read_cifar(scratch("zeroed.bin", zeroed(content, start, length)), label_bytes, classes)


@pytest.mark.parametrize("shape", [(20, 28, 28), (10_000,)], ids=["images", "labels"])
def test_zeros_in_an_idx_file_are_refused_but_sorted_labels_are_not(scratch, shape):
    header = struct.pack(f">{1 + len(shape)}I", 0x800 + len(shape), *shape)
    values = (np.arange(np.prod(shape)) // 1000).astype(np.uint8)
    assert read_idx(scratch("whole", header + values.tobytes()), len(shape)).shape == shape
    for start, length in ((5000, 4096), (0, values.size)):
        with pytest.raises(InputError, match="all zeros"):
            read_idx(
                scratch("zeroed", header + zeroed(values.tobytes(), start, length)), len(shape)
            )


@pytest.mark.parametrize(
    ("name", "examples", "mean", "std"),
    [
        ("mnist", 60_000, [0.1307], [0.3081]),
        ("cifar10", 50_000, [0.4914, 0.4822, 0.4465], [0.2470, 0.2435, 0.2616]),
    ],
)
def test_real_data_has_its_well_known_statistics(real_data, name, examples, mean, std):
    dataset = load_dataset(DataConfig(name, real_data))
    assert (len(dataset.train), len(dataset.test)) == (examples, 10_000)
    np.testing.assert_allclose(channel_statistics(dataset.train), [mean, std], atol=6e-5)


def python_2_pickle(planes, labels):
    """As the official files are written: text as bytes, and NumPy 1's names."""

    def text(content):
        return b"T" + struct.pack("<i", len(content)) + content

    dtype = (
        b"cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R(K\x03U\x01|NNN"
        + b"J\xff\xff\xff\xff" * 2
        + b"K\x00tb"
    )
    array = b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
    array += (
        b"(K\x01K%cM\x00\x0c\x86" % len(planes) + dtype + b"\x89" + text(planes.tobytes()) + b"tb"
    )
    numbers = b"](" + b"".join(b"K%c" % label for label in labels) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(b"labels") + numbers + b"u."


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr(built_in, "download", lambda *_: pytest.fail("it began a download"))


@pytest.fixture
def planes():
    return np.random.default_rng(0).integers(0, 256, (6, 2, 3072), np.uint8)


def write_python_cifar10(folder, planes):
    folder.mkdir(parents=True)
    for number, name in enumerate(foreign.CIFAR10.batches):
        (folder / name).write_bytes(python_2_pickle(planes[number], [number, 9]))
    (folder / "batches.meta").write_bytes(
        pickle.dumps({b"label_names": [b"%d!" % n for n in range(10)]})
    )
    return folder


@pytest.mark.parametrize(
    "place",
    [
        "data/cifar-10-batches-py",
        "keras/datasets/cifar-10-batches-py",
        "keras/datasets/cifar-10-batches-py-target/cifar-10-batches-py",
    ],
)
def test_cifar10_from_torchvision_or_keras(place, planes, tmp_path, monkeypatch, offline):
    folder = write_python_cifar10(tmp_path / place, planes)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path / "keras"))
    monkeypatch.setenv("FCM_JAX_CACHE", str(tmp_path / "cache"))
    for given_folder in (None, folder.parent, folder):
        assert is_on_disk(DataConfig("cifar10", given_folder))
        dataset = load_dataset(DataConfig("cifar10", given_folder))
        assert dataset.train.labels.tolist() == [0, 9, 1, 9, 2, 9, 3, 9, 4, 9]
        np.testing.assert_array_equal(
            dataset.test.images.transpose(0, 3, 1, 2).ravel(), planes[5].ravel()
        )
        assert dataset.class_names[9] == "9!"


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_cifar100_as_python_3_pickles_it(protocol, planes, tmp_path, offline):
    batch = {"data": planes[0], "coarse_labels": [0, 1], "fine_labels": [99, 7]}
    files = {
        "train": batch,
        "test": batch,
        "meta": {"fine_label_names": list(map(str, range(100)))},
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(pickle.dumps(content, protocol))
    train = load_dataset(DataConfig("cifar100", tmp_path)).train
    assert train.labels.tolist() == [99, 7]
    assert train.images[1, 0, 0].tolist() == planes[0, 1, ::1024].tolist()


def test_a_pickle_runs_no_code_and_a_cut_one_is_named(planes, tmp_path, offline):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    path = write_python_cifar10(tmp_path / "cifar-10-batches-py", planes) / "data_batch_2"
    for content in (path.read_bytes()[:-99], pickle.dumps({"data": Trap()}), pickle.dumps([1])):
        path.write_bytes(content)
        with pytest.raises(InputError, match="data_batch_2 is damaged"):
            load_dataset(DataConfig("cifar10", tmp_path))
    assert not (tmp_path / "sprung").exists()


def test_mnist_from_torchvision_or_keras(tmp_path, offline):
    raw = tmp_path / "torch" / "MNIST" / "raw"
    raw.mkdir(parents=True)
    for split in ("train", "t10k"):
        (raw / f"{split}-images-idx3-ubyte").write_bytes(IDX)
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2I2B", 0x801, 2, 7, 3))
    labels = np.uint8([7, 3])
    np.savez(tmp_path / "mnist.npz", x_train=PIXELS, y_train=labels, x_test=PIXELS, y_test=labels)
    for folder in (tmp_path / "torch", tmp_path):
        assert is_on_disk(DataConfig("mnist", folder))
        test = load_dataset(DataConfig("mnist", folder)).test
        assert (test.images[..., 0].tolist(), test.labels.tolist()) == (PIXELS.tolist(), [7, 3])
    np.savez(tmp_path / "mnist.npz", x_train=np.array([print], object))
    with pytest.raises(InputError, match=r"mnist\.npz is damaged"):
        load_dataset(DataConfig("mnist", tmp_path))


@pytest.mark.parametrize(
    ("name", "leftover"),
    [("mnist", "t10k-labels-idx1-ubyte"), ("cifar10", "test_batch.bin"), ("cifar100", "test.bin")],
)
def test_part_of_a_benchmark_does_not_count_as_on_disk(name, leftover, tmp_path):
    (tmp_path / name).mkdir()
    (tmp_path / name / leftover).touch()
    assert not is_on_disk(DataConfig(name, tmp_path))
