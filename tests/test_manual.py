"""Run the code blocks of the README and the manual, page by page.

Commands train for two steps, on a few made-up images in place of CIFAR. Lines that install, test or
benchmark are left to `.ci/run`, and those that need other hosts or ONNX are only parsed.
"""

import logging
import re
import shlex
import shutil

import numpy as np
import pytest
from helpers import ROOT, save_image

import fcm_jax
from fcm_jax.cli import commands, main
from fcm_jax.data import Dataset, built_in
from fcm_jax.errors import FcmError

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORTER = {"train": ["--steps", "2"], "study": ["--steps", "2", "--seeds", "0"]}
SHORTER["gradflow"] = ["--seeds", "1", "--batches", "1", "--examples", "4", "--test-examples", "8"]
ONLY_PARSED = ("--cluster.", "srun", "onnx", "--help", "--data.train-examples")


class Parsed(Exception):
    pass


@pytest.fixture
def home(run, tmp_path, monkeypatch):
    """What the pages take for granted."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(logging.getLogger("fcm_jax"), "level", logging.NOTSET)
    images = np.random.default_rng(0).integers(0, 256, (400, 8, 8, 3), np.uint8)
    stand_in = Dataset.from_arrays((images, np.arange(400) % 10))
    monkeypatch.setattr(built_in, "load_cifar", lambda *_: stand_in)
    for name in ("runs/a", "runs/b", "RUN"):
        shutil.copytree(run, name)
    for number, image in enumerate(images[:200]):
        save_image(tmp_path / "photos" / str(number % 2) / f"{number}.png", image)
    shutil.copytree("photos/0", "more-photos")
    save_image(tmp_path / "cat.jpg", images[0])


def run_command(line, monkeypatch):
    words = shlex.split(line.partition(" > ")[0].replace("python main.py", "fcm-jax train"), True)
    if "fcm-jax" not in words:
        return
    arguments = words[words.index("fcm-jax") + 1 :]
    if not any(mark in line for mark in ONLY_PARSED):
        assert main(arguments + SHORTER.get(arguments[0], [])) == 0, line
        return

    def parse_and_stop(*given, parse=commands.parse, **options):
        raise Parsed(parse(*given, **options))

    with monkeypatch.context() as patch, pytest.raises((Parsed, SystemExit)) as stop:
        patch.setattr(commands, "parse", parse_and_stop)
        main(arguments)
    assert getattr(stop.value, "code", 0) == 0, line


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text()], ids=lambda p: p.name)
def test_code_blocks_run(page, home, tmp_path, monkeypatch):
    text, names = page.read_text().replace("configs/", f"{ROOT}/configs/"), {"__name__": __name__}
    if re.search("timm/|--config photos", "".join(text.split("```")[1::2])):
        try:
            fcm_jax.load("timm/resnet18.a1_in1k")
        except FcmError as error:
            pytest.skip(str(error))
    for language, code in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            (tmp_path / "mine.py").write_text(code)
            exec(compile(code, page.name, "exec"), names)
        else:
            for line in code.replace("\\\n", " ").splitlines():
                for command in line.split(" && "):
                    run_command(command, monkeypatch)
