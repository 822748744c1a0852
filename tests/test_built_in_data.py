import gzip
import hashlib
import http.server
import io
import struct
import tarfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fcm_jax import load_dataset
from fcm_jax.config import DataConfig
from fcm_jax.data import built_in
from fcm_jax.data.download import Remote
from fcm_jax.data.formats import read_cifar, read_idx
from fcm_jax.data.preprocessing import channel_statistics
from fcm_jax.errors import FcmError, InputError

PIXELS = np.arange(24, dtype=np.uint8).reshape(2, 3, 4)
IDX = struct.pack(">4I", 0x803, 2, 3, 4) + PIXELS.tobytes()
RECORD = bytes([3, 42]) + bytes([10] * 1024 + [20] * 1024 + [30] * 1023 + [99])


def cifar100_archive():
    names = "\n".join(f"class_{number}" for number in range(100)).encode()
    files = {"train.bin": RECORD * 5, "test.bin": RECORD, "fine_label_names.txt": names}
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


ARCHIVE = cifar100_archive()


@pytest.fixture
def serve(monkeypatch):
    """Points CIFAR-100 at a loopback server that answers with the given status and body."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    reply = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(reply["status"])
            self.send_header("Content-Length", reply["length"])
            self.end_headers()
            self.wfile.write(reply["body"])

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/cifar-100-binary.tar.gz"
        remote = Remote(url, len(ARCHIVE), hashlib.sha256(ARCHIVE).hexdigest())
        monkeypatch.setattr(built_in, "CIFAR100", built_in.CIFAR100._replace(archive=remote))
        yield lambda status, body, length: reply.update(status=status, body=body, length=length)
        server.shutdown()


def test_download_unpack_and_reuse(serve, tmp_path, capsys):
    serve(200, ARCHIVE, len(ARCHIVE))
    dataset = load_dataset(DataConfig("cifar100", tmp_path))
    assert dataset.class_names[dataset.train.labels[0]] == "class_42"
    assert dataset.test.images[0, 0, 0].tolist() == [10, 20, 30]
    assert dataset.test.images[0, 31, 31].tolist() == [10, 20, 99]
    assert "Downloading cifar-100-binary.tar.gz" in capsys.readouterr().err
    serve(500, b"", 0)
    for folder in (tmp_path, tmp_path / "cifar100", tmp_path / "cifar100" / "cifar-100-binary"):
        assert len(load_dataset(DataConfig("cifar100", folder)).train) == 5


@pytest.mark.parametrize(
    "reply",
    [(404, b"gone", 4), (200, b"<html>Log in</html>", 19), (200, ARCHIVE[:99], len(ARCHIVE))],
    ids=["not found", "error page", "truncated"],
)
def test_a_failed_download_leaves_nothing_and_says_what_to_do(serve, tmp_path, reply):
    serve(*reply)
    with pytest.raises(FcmError) as error:
        load_dataset(DataConfig("cifar100", tmp_path))
    target = tmp_path / "cifar100" / "cifar-100-binary.tar.gz"
    assert f"save it as {target}" in str(error.value)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []
    target.write_bytes(ARCHIVE)
    assert len(load_dataset(DataConfig("cifar100", tmp_path)).test) == 1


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
