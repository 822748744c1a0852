import csv
import shutil
from dataclasses import asdict

import jax
import pytest
from helpers import ROOT, TINY, contents, tiny_config
from scipy import stats

from fcm_jax._io.files import write_json
from fcm_jax._io.tables import markdown
from fcm_jax.cli import main
from fcm_jax.config import Study
from fcm_jax.errors import InputError
from fcm_jax.runs.folder import RunFolder
from fcm_jax.studies.arms import collect
from fcm_jax.studies.report import results_table
from fcm_jax.studies.statistics import paired_difference
from fcm_jax.studies.study import run_study
from fcm_jax.training import steps

STUDY = f"""
from fcm_jax.config import Config, Study
base = Config().override({TINY})
wild = base.override({{"model.head_norm": False, "optimizer.learning_rate": 100.0}})
config = Study({{"base": base, "wild": wild}}, {{"wild": "base"}}, seeds=(0, 1, 2))
"""


def test_the_interval_of_students_sleep_data():
    """Student (1908): the difference is 1.58 hours, with a 95% interval from 0.70 to 2.46."""
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    difference = paired_difference(dict(enumerate([*second, 99])), dict(enumerate(first)))
    assert difference == pytest.approx((1.58, 0.70, 2.46), abs=0.005)


def test_a_sharded_study_resumes_counts_divergence_and_reports(tmp_path, capsys, monkeypatch):
    (tmp_path / "study.py").write_text(STUDY)
    workdir, traces, step = tmp_path / "study", [], steps.updated
    monkeypatch.setattr(steps, "updated", lambda *args: traces.append(1) or step(*args))
    command = ["study", "--config", str(tmp_path / "study.py"), "--workdir", str(workdir)]
    jax.clear_caches()
    assert main([*command, "--shard", "0", "--shards", "2"]) == 0
    assert not (workdir / "wild").exists()
    assert len(traces) == 1
    capsys.readouterr()
    assert main(command) == 0
    assert capsys.readouterr().out.count("already finished") == 3
    assert main([*command, "--shard", "1", "--shards", "2", "--steps", "9"]) == 2

    assert main(["report", str(workdir), "--out", str(tmp_path / "out")]) == 0
    base, wild = csv.DictReader((tmp_path / "out" / "results.csv").read_text().splitlines())
    scores = [
        100 * RunFolder(path).summary()["test_top1"] for path in sorted(workdir.glob("base/*"))
    ]
    assert len(set(scores)) > 1
    assert (float(base["top1"]), float(base["sd"])) == pytest.approx(
        (stats.tmean(scores), stats.tstd(scores))
    )
    assert (wild["n"], wild["diverged"], float(wild["top1"])) == ("3", "3", 10)
    interval = stats.ttest_rel([10] * 3, scores).confidence_interval()
    assert (float(wild["low"]), float(wild["high"])) == pytest.approx(interval)
    assert f"| {stats.tmean(scores):.2f} |" in (tmp_path / "out" / "report.md").read_text()


def rows_of(*paths):
    return {row["name"]: row for row in results_table(collect(paths))}


def store(source, target, settings=None, **entries):
    """A copy of a finished run, as if it had run with other settings."""
    shutil.copytree(source, target, ignore=shutil.ignore_patterns("checkpoints"))
    config = RunFolder(target).config().override(settings or {})
    write_json(target / "config.json", RunFolder(target).record() | asdict(config) | entries)
    return target


def test_a_study_grows_but_never_mixes_settings(run, tmp_path):
    arm = tiny_config(None)
    for name in ("a", "b"):
        store(run, tmp_path / name / "seed0")
    run_study(Study({"a": arm, "b": arm}, {"b": "a"}, seeds=(0,)), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(InputError, match="steps: 120 there, 9 now"):
        run_study(Study({"new": arm, "a": arm}, seeds=(1,)), tmp_path, {"steps": 9})
    assert contents(tmp_path) == before

    run_study(Study({"a": arm}, seeds=(1,)), tmp_path, {"checkpoint_every": 60})
    rows = rows_of(tmp_path)
    assert (rows["a"]["n"], rows["b"]["n"], rows["b"]["difference"]) == (2, 1, 0)

    store(run, tmp_path / "a" / "seed2", {"seed": 2, "steps": 9})
    checksums = RunFolder(run).record()["checksums"] | {"test": "other"}
    store(run, tmp_path / "a" / "seed3", {"seed": 3}, checksums=checksums)
    rows = rows_of(tmp_path)
    assert [row["n"] for row in rows.values()] == [2, 1, 1, 1]
    assert rows["a (steps 120, test data other)"]["top1"] == rows["b"]["top1"]
    assert rows[rows["b"]["baseline"]]["n"] == 2


@pytest.mark.parametrize("content", ["my notes", '{"format_version": 1}', "[]"])
def test_a_study_keeps_a_file_with_its_manifests_name(tmp_path, content):
    (tmp_path / "study.json").write_text(content)
    with pytest.raises(InputError, match=r"study\.json"):
        run_study(Study({"a": tiny_config(None)}), tmp_path)
    assert contents(tmp_path) == {tmp_path / "study.json": content.encode()}


@pytest.mark.parametrize(
    ("settings", "part", "fields", "figure"),
    [
        ({}, "architecture", {}, "99.57"),
        ({"optimizer.name": "adam"}, "architecture", {"head_norm": False}, "99.57"),
        ({}, "architecture", {"head": "last"}, "99.54"),
        ({}, "architecture", {"head": "lean"}, None),
        ({}, "architecture", {"units": [1, 1, 1]}, None),
        ({}, "architecture", {"downsample": "first"}, None),
        ({}, "preprocessing", {"input_size": [14, 14]}, None),
        ({}, "preprocessing", {"mean": [0.286]}, None),  # Fashion-MNIST's.
        ({"data.train_examples": 500}, "architecture", {}, None),
        ({"model.weights": "other"}, "architecture", {}, None),
    ],
)
def test_the_papers_figure_needs_its_network_and_data(tmp_path, settings, part, fields, figure):
    source = ROOT / "results" / "mnist_fcm56"
    card = RunFolder(source).record()["card"]
    card[part] |= fields
    assert (
        rows_of(store(source, tmp_path / "run", settings, card=card))["run"].get("paper") == figure
    )


def test_scores_that_may_have_leaked_are_marked(run, tmp_path):
    leaky = store(run, tmp_path / "leaky")
    write_json(leaky / "summary.json", RunFolder(run).summary() | {"test_trusted": False})
    assert [row["untrusted"] for row in rows_of(run, leaky).values()] == [None, 1]


def test_names_stay_text_in_markdown():
    assert markdown([{"name": "a|<b>\n _c_ d_e"}]).splitlines()[2] == r"| a\|\<b\>\\n \_c\_ d_e |"


def test_an_archived_study_reports_the_same_and_goes_on(tmp_path, capsys):
    (tmp_path / "study.py").write_text(STUDY)
    command = ["study", "--config", str(tmp_path / "study.py"), "--workdir"]
    whole, small = str(tmp_path / "whole"), str(tmp_path / "small")

    def table(folder):
        assert main(["report", folder, "--out", str(tmp_path / "out")]) == 0
        return (tmp_path / "out" / "results.csv").read_text()

    assert main([*command, whole, "--seeds", "0", "1"]) == 0
    assert main(["archive", whole, "--out", small]) == 0
    assert table(small) == table(whole)
    assert str(tmp_path) not in (tmp_path / "small" / "runs.csv").read_text()

    assert main([*command, small]) == main([*command, whole]) == 0
    assert {path.name for path in (tmp_path / "small").glob("*/seed*")} == {"seed2"}
    assert main(["archive", small, "--out", str(tmp_path / "again")]) == 0
    assert table(str(tmp_path / "again")) == table(whole)


def test_an_archived_run_keeps_its_summary_and_the_means_of_its_curve(run, tmp_path):
    assert main(["archive", str(run), "--out", str(tmp_path)]) == 0
    kept, losses = RunFolder(tmp_path), [row["loss"] for row in RunFolder(run).metrics()]
    assert kept.summary() == RunFolder(run).summary()
    assert [row["step"] for row in kept.metrics()] == list(range(3, 121, 3))
    assert kept.metrics()[1]["loss"] == pytest.approx(sum(losses[3:6]) / 3, rel=1e-3)
    assert main(["archive", str(run), "--out", str(run)]) == 2


def test_the_stored_results_can_be_reported(tmp_path):
    assert main(["report", *map(str, (ROOT / "results").iterdir()), "--out", str(tmp_path)]) == 0
    assert "99.57" in (tmp_path / "report.md").read_text()
