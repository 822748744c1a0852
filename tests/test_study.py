import csv

import pytest
from helpers import TINY
from scipy import stats

from fcm_jax.analysis.statistics import paired_difference
from fcm_jax.cli import main
from fcm_jax.tables import markdown
from fcm_jax.training import RunFolder, steps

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
    workdir, traces, step = tmp_path / "study", [], steps.train_step
    monkeypatch.setattr(steps, "train_step", lambda *args: traces.append(1) or step(*args))
    command = ["study", "--config", str(tmp_path / "study.py"), "--workdir", str(workdir)]
    assert main([*command, "--shard", "0", "--shards", "2"]) == 0
    assert not (workdir / "wild").exists()
    assert len(traces) <= 1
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


def test_names_stay_text_in_markdown():
    assert markdown([{"name": "a|<b>\n _c_ d_e"}]).splitlines()[2] == r"| a\|\<b\>\\n \_c\_ d_e |"
