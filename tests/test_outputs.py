import io
import shutil

import pytest
from helpers import contents

from fcm_jax._io.tables import write_csv
from fcm_jax.cli import main
from fcm_jax.errors import InputError
from fcm_jax.runs.outputs import writing_outputs


def write(out, kind="report", **texts):
    with writing_outputs(out, ["a", "b"], kind) as folder:
        for name, text in texts.items():
            (folder / name).write_text(text)


def visible(folder):
    return {path.name: path.read_text() for path in folder.glob("[!.]*")}


def test_earlier_output_is_replaced_whole_even_after_a_move(tmp_path):
    write(tmp_path / "first", a="1", b="1")
    out = (tmp_path / "first").rename(tmp_path / "second")
    (out / "notes").write_text("mine")
    write(out, a="2")
    assert visible(out) == {"a": "2", "notes": "mine"}


@pytest.mark.parametrize(
    "take",
    [
        lambda out: (out / "a").write_text("edited"),
        lambda out: (out / "b").write_text("mine"),
        lambda out: (out / "b").mkdir(),
        lambda out: (out / "b").symlink_to("nowhere"),
        lambda out: (out / ".fcm-jax-outputs.json").write_text("[torn"),
        lambda out: (out / "a").unlink() or write(out, "evaluation", a="1"),
    ],
    ids=["edited", "foreign", "folder", "link", "no record", "another kind"],
)
def test_anything_else_is_refused_before_the_work(tmp_path, take):
    write(tmp_path, a="1")
    take(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="would overwrite"):
        writing_outputs(tmp_path, ["a", "b"], "report").__enter__()
    assert contents(tmp_path) == before


def test_a_file_that_appears_during_the_work_is_kept(tmp_path):
    with pytest.raises(InputError), writing_outputs(tmp_path, ["a"], "report") as folder:
        (folder / "a").write_text("ours")
        (tmp_path / "a").write_text("mine")
    assert contents(tmp_path) == {tmp_path / "a": b"mine"}


def test_commands_leave_a_run_and_other_files_alone(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(run, "run", ignore=shutil.ignore_patterns("summary.json"))
    (tmp_path / "link").symlink_to("run/checkpoints")
    (tmp_path / "report.md").write_text("mine")
    before = contents(tmp_path)
    for out in ("run/weights.safetensors", "run/summary.json", "link/999", "report.md"):
        assert main(["export", "run", "--out", out]) == 2
    for out in (".", "report.md", "run/checkpoints/999"):
        assert main(["report", "run", "--out", out]) == 2
    assert contents(tmp_path) == before
    for _ in range(2):
        assert main(["export", "run", "--out", "run/model"]) == 0
    assert main(["export", "run/model", "--format", "stablehlo", "--out", "run/model"]) == 2


def test_csv_lines_end_once_on_a_stream_that_translates_as_windows_does():
    stream = io.TextIOWrapper(io.BytesIO(), newline="\r\n", write_through=True)
    write_csv(stream, [{"name": "a\nb"}])
    assert stream.buffer.getvalue() == b'name\r\n"a\nb"\r\n'
