"""How the library treats the program that it runs in."""

import logging
import signal

import jax
import pytest
from helpers import tiny_config

from fcm_jax import train


@pytest.fixture
def printing():
    """In place of the suite's own, so that pytest's handlers get the messages."""


def test_a_level_on_the_logger_silences_a_run(tmp_path, capsys, caplog):
    with caplog.at_level(logging.WARNING, "fcm_jax"):
        train(tiny_config(tmp_path))
    assert (*capsys.readouterr(), caplog.text) == ("", "", "")


def test_a_program_that_logs_gets_the_messages_instead_of_prints(tmp_path, capsys, caplog):
    with caplog.at_level(logging.INFO):
        train(tiny_config(tmp_path))
    assert "step 120/120" in caplog.text
    assert capsys.readouterr().out == ""


def test_the_library_takes_no_signal_and_joins_no_cluster_unasked(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "4")
    monkeypatch.setattr(jax.distributed, "initialize", lambda **_: pytest.fail("joined"))
    monkeypatch.setattr(signal, "signal", lambda *_: pytest.fail("took a signal"))
    assert train(tiny_config(tmp_path)).summary["steps"] == 120
