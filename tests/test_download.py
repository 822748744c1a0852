"""Downloads, from a server on loopback."""

import hashlib
import http.server
import io
import tarfile
import threading

import numpy as np
import pytest

from fcm_jax import load_dataset
from fcm_jax.config import DataConfig
from fcm_jax.data import built_in, download
from fcm_jax.errors import FcmError

NOISE = np.random.default_rng(0).bytes(3072 * 40)
RECORDS = [bytes([3, 42]) + NOISE[start : start + 3072] for start in range(0, len(NOISE), 3072)]


def cifar100_archive():
    names = "\n".join(f"class_{number}" for number in range(100)).encode()
    files = {
        "train.bin": b"".join(RECORDS[1:]),
        "test.bin": RECORDS[0],
        "fine_label_names.txt": names,
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return buffer.getvalue()


ARCHIVE = cifar100_archive()


NAME = "cifar-100-binary.tar.gz"


def whole(start):
    return 206 if start else 200, ARCHIVE[start:], len(ARCHIVE) - start


def cut(start):
    status, body, length = whole(start)
    return status, body[:20_000], length


def failing(status):
    return lambda start: (status, b"no", 2)


@pytest.fixture
def server(monkeypatch):
    """Its `replies` map a folder to a function from the first byte wanted to an answer."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("FCM_JAX_MIRROR", raising=False)
    monkeypatch.setattr(download, "PAUSES", (0, 0))

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            folder, start = self.path.split("/")[1], int(self.headers["Range"][6:-1])
            server.asked.append((folder, start))
            status, body, length = server.replies[folder](start)
            self.send_response(status)
            self.send_header("Content-Length", length)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.replies, server.asked = {}, []
        server.host = f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url, checksum = f"http://{server.host}/official/{NAME}", hashlib.sha256(ARCHIVE).hexdigest()
        remote = download.Remote(url, len(ARCHIVE), checksum)
        monkeypatch.setattr(built_in, "CIFAR100", built_in.CIFAR100._replace(archive=remote))
        yield server
        server.shutdown()


def load(folder):
    return load_dataset(DataConfig("cifar100", folder))


def test_download_unpack_and_reuse(server, tmp_path, capsys):
    server.replies["official"] = whole
    dataset = load(tmp_path)
    assert dataset.class_names[dataset.train.labels[0]] == "class_42"
    assert dataset.test.images[0, 0, 1].tolist() == [NOISE[1], NOISE[1025], NOISE[2049]]
    assert f"Downloading {NAME}" in capsys.readouterr().err
    for folder in (tmp_path, tmp_path / "cifar100", tmp_path / "cifar100" / "cifar-100-binary"):
        assert len(load(folder).train) == 39
    assert len(server.asked) == 1


def test_a_connection_that_keeps_breaking_is_resumed_for_as_long_as_it_advances(server, tmp_path):
    server.replies["official"] = cut
    assert len(load(tmp_path).train) == 39
    starts = [start for _, start in server.asked]
    assert len(starts) > 5
    assert starts == sorted(set(starts))


@pytest.mark.parametrize("resumes", [True, False], ids=["with ranges", "without"])
def test_the_next_command_goes_on_from_what_was_kept(server, tmp_path, resumes):
    server.replies["official"] = lambda start: failing(503)(start) if start else cut(start)
    with pytest.raises(FcmError, match=r"HTTP 503, 3 times.*\nThe first [\d,]+ bytes are kept"):
        load(tmp_path)
    server.replies["official"], server.asked = (lambda start: whole(start * resumes)), []
    assert len(load(tmp_path).train) == 39
    [(_, start)] = server.asked
    assert start > 0


@pytest.mark.parametrize(
    "reply",
    [(404, b"gone", 4), (200, b"<html>Log in</html>", 19), (200, ARCHIVE[::-1], len(ARCHIVE))],
    ids=["not found", "error page", "other content"],
)
def test_a_wrong_answer_leaves_nothing_and_says_what_to_do(server, tmp_path, reply):
    server.replies["official"] = lambda _: reply
    with pytest.raises(FcmError) as error:
        load(tmp_path)
    target = tmp_path / "cifar100" / NAME
    assert f"save it as {target}" in str(error.value)
    assert (list(tmp_path.rglob("cifar-*")), len(server.asked)) == ([], 1)
    target.write_bytes(ARCHIVE)
    assert len(load(tmp_path).test) == 1


def test_a_damaged_part_from_earlier_is_fetched_again(server, tmp_path):
    (tmp_path / "cifar100").mkdir()
    (tmp_path / "cifar100" / f"{NAME}.partial").write_bytes(bytes(500))
    server.replies["official"] = whole
    assert len(load(tmp_path).train) == 39
    assert server.asked == [("official", 500), ("official", 0)]


@pytest.mark.parametrize(
    ("mirror", "sources"),
    [
        (whole, {"mirror"}),
        (failing(500), {"mirror", "official"}),
        (lambda _: (200, ARCHIVE[::-1], len(ARCHIVE)), {"mirror", "official"}),
    ],
    ids=["good", "down", "other content"],
)
def test_a_mirror_comes_first_under_the_same_checksum(
    server, tmp_path, monkeypatch, capsys, mirror, sources
):
    monkeypatch.setenv("FCM_JAX_MIRROR", f"http://me:secret@{server.host}/mirror/")
    server.replies = {"mirror": mirror, "official": whole}
    assert len(load(tmp_path).train) == 39
    assert {folder for folder, _ in server.asked} == sources
    assert "secret" not in capsys.readouterr().err
