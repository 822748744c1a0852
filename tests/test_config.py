import json
import subprocess
import sys

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from fcm_jax import Config, load_config
from fcm_jax.cli import main
from fcm_jax.config import Study, load_definition
from fcm_jax.config.files import named_configs
from fcm_jax.errors import InputError
from fcm_jax.models import list_models
from fcm_jax.runs.folder import default_workdir
from fcm_jax.studies.arms import collect
from fcm_jax.studies.paper import RESULTS


@pytest.mark.parametrize("name", named_configs())
def test_shipped_configs_load_and_start_with_their_command(name):
    study = name.startswith("study_")
    configs = load_definition(name, Study).arms.values() if study else [load_config(name)]
    assert all(c.model.weights or c.model.name in list_models() for c in configs)
    assert f"--config configs/{name}.py" in named_configs()[name].read_text().splitlines()[0]


def test_the_paper_study_covers_every_cell_with_the_papers_settings():
    arms = load_definition("study_paper", Study).arms
    cells = {(c.data.name, c.model.name, "fcm" in name) for name, c in arms.items()}
    assert cells == RESULTS.keys()
    for name, config in arms.items():
        assert (config.batch_size, config.steps) == (128, 2_000 if "mnist" in name else 50_000)
        assert (config.model.head == "last") == name.endswith(("resnet56", "resnet110"))


def test_the_cifar100_study_has_the_rates_that_won_their_search():
    search = collect([ROOT / "results" / "study_cifar100_rates"])
    for name, config in load_definition("study_cifar100", Study).arms.items():
        scores = {
            float(rate): arm.scores("validation_top1")[0]
            for full_name, arm in search.items()
            for prefix, _, rate in [full_name.rpartition("-")]
            if prefix == name
        }
        assert min(scores) < config.optimizer.learning_rate < max(scores)
        assert scores[config.optimizer.learning_rate] == max(scores.values())


values = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.lists(st.integers())
)


@given(st.sampled_from(sorted(Config().flatten())), values)
def test_any_value_is_either_refused_by_name_or_stored_faithfully(name, value):
    try:
        config = Config().override({name: value})
    except InputError as error:
        assert name.rpartition(".")[2] in str(error)
    else:
        assert (
            Config().override(json.loads(json.dumps(config.flatten(), allow_nan=False))) == config
        )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("config = Config(stpes=5)", "line 2: TypeError.*stpes"),
        ("config = Config(steps='5')", "steps must be an integer"),
        ("config = Config(steps=True)", "steps must be an integer"),
        ("config = Config(model='resnet20')", "model must be a ModelConfig"),
        ("config = Config(", "SyntaxError"),
        ("settings = Config()", "must set `config"),
    ],
)
def test_a_broken_file_is_named(source, message, tmp_path):
    (tmp_path / "mine.py").write_text(f"from fcm_jax import Config\n{source}")
    with pytest.raises(InputError, match=f"mine.py.*{message}"):
        load_config(tmp_path / "mine.py")


def test_a_file_saved_on_windows(tmp_path):
    text = "from fcm_jax import Config\r\nconfig = Config(workdir='é')\r\n"
    (tmp_path / "mine.py").write_bytes(text.encode("utf-8-sig"))
    assert load_config(tmp_path / "mine.py").workdir == "é"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--setps 5", "--setps"),
        ("--steps many", "--steps"),
        ("--steps 0", "steps must be between 1"),
        ("--batch-size 1", "BatchNorm"),
        ("--batch-size 2000", "larger than the 1438"),
        ("--optimizer.learning-rate nan", "learning_rate must be a finite"),
        ("--data.name cifar11", "data.name must be"),
        ("--data.dir photos", "--data.name folder"),
        ("--model.name resnet65", "Did you mean resnet56"),
        ("--model.name inception_v3", "--data.image-size 75"),
        ("--model.units 1000000 1 1", "at most 2,000"),
        ("--config cifar10_fcm65", "cifar10_fcm56"),
    ],
)
def test_command_line_mistakes(arguments, message, tmp_path, capsys):
    try:
        status = main(["train", "--workdir", str(tmp_path / "run"), *arguments.split()])
    except SystemExit as stop:
        status = stop.code
    assert status == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_help_does_not_wait_for_jax():
    script = """
import contextlib, sys
from fcm_jax.cli import COMMANDS, main
for command in COMMANDS:
    with contextlib.suppress(SystemExit):
        main([command, "--help"])
assert "jax" not in sys.modules and "numpy" not in sys.modules
"""
    output = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert "--optimizer.learning-rate" in output


def test_different_settings_never_share_a_default_folder():
    changes = [
        {},
        {"seed": 1},
        {"model.head": "last"},
        {"optimizer.name": "adam"},
        {"data.dir": "a"},
    ]
    folders = {default_workdir(Config().override(change), "net") for change in changes * 2}
    assert len(folders) == len(changes)
