import csv

import flax.linen as nn
import numpy as np
import pytest
from helpers import assert_close, random_variables, save_image, tiny_model

import fcm_jax
from fcm_jax import Classifier
from fcm_jax.cli import main
from fcm_jax.data import Preprocessing
from fcm_jax.errors import InputError
from fcm_jax.models import FCMHead, Tap, create_model, with_fcm_head
from fcm_jax.runs.card import Card

NAMES = tuple("abcdefghij")


def classifier_of(model, size=13, own=False):
    preprocessing = Preprocessing((size, size, 3), (size, size), (0.5,) * 3, (0.25,) * 3)
    image = np.random.default_rng(0).integers(0, 256, (size, size, 3), np.uint8)
    card = Card("fcm_resnet20", model, preprocessing, NAMES, own=own)
    return Classifier(card, random_variables(model, preprocessing(image[None]))), image


class Mine(nn.Module):
    temperature: float = 1

    @nn.compact
    def __call__(self, x, train):
        tokens = nn.Dense(4)(x).reshape(len(x), -1, 4)
        return (
            FCMHead(10)([Tap("pixels", x), Tap("tokens", tokens)], train=train) * self.temperature
        )


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (tiny_model(), 13),
        (tiny_model(head="lean", tap="unit"), 13),
        (tiny_model("resnet20", head="fcm", head_gates=True), 13),
        (create_model("densenet121", units=(1, 1), head="lean"), 32),
        (
            with_fcm_head(nn.Sequential([nn.Conv(4, (3, 3)), nn.relu, nn.Conv(6, (3, 3), 2)]), 10),
            13,
        ),
        (Mine(), 13),
    ],
    ids=["fcm", "lean", "gated", "densenet", "wrapped", "own head"],
)
def test_the_parts_add_up_to_the_logit(model, size):
    classifier, image = classifier_of(model, size)
    logits = classifier.logits(image)
    for label, number in ((None, logits.argmax()), ("c", 2), (7, 7)):
        why = fcm_jax.explain(classifier, image, label)
        assert why.class_name == NAMES[number]
        total = why.constant + sum(shares.sum() for shares in why.shares.values())
        assert total == pytest.approx(logits[number], abs=1e-4 * float(np.abs(logits).max()))
        assert sum(shares.any() for shares in why.shares.values()) == len(why.shares) > 1
    assert why.probability == pytest.approx(classifier.predict(image)[7], abs=1e-4)


def test_without_taps_it_is_the_class_activation_map():
    classifier, image = classifier_of(tiny_model("resnet20"))
    inputs, variables = classifier.preprocessing(image[None]), classifier.variables
    features = classifier.model.apply(variables, inputs, train=False, method="features")["stage3"]
    dense = variables["params"]["readout"]["classifier"]
    why = fcm_jax.explain(classifier, image, 3)
    [(layers, heat)] = why.stages().items()
    assert_close(heat * 16, features[0] @ dense["kernel"][:, 3])
    assert (layers, why.constant) == (("output",), pytest.approx(dense["bias"][3]))


def test_each_resolution_gets_a_map_with_shares_only_where_the_head_reads():
    why = fcm_jax.explain(*classifier_of(tiny_model()))
    maps = list(why.stages().values())
    assert [heat.shape for heat in maps] == [(13, 13), (7, 7), (4, 4)]
    assert [np.count_nonzero(heat) for heat in maps] == [16] * 3
    assert np.all(maps[0][::4, ::4])


def test_logits_that_are_no_sum_are_refused():
    class Headless(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return nn.Dense(10)(x.mean((1, 2)))

    for model in (Headless(), Mine(temperature=5)):
        with pytest.raises(InputError, match="no sum over"):
            fcm_jax.explain(*classifier_of(model, own=True))


def test_the_command_writes_a_page_and_goes_on_past_a_bad_file(run, tmp_path, capsys):
    digits = fcm_jax.load_dataset("digits").test.images[:2, ..., 0]
    for folder, image in zip("ab", digits, strict=True):
        save_image(tmp_path / "in" / folder / "<b>$x$.png", image)
    (tmp_path / "in" / "bad.png").write_text("oops")
    out, command = tmp_path / "out", ["explain", str(run), str(tmp_path / "in")]
    assert main([*command, "--out", str(out), "--label", "3"]) == 2
    assert "bad.png: not a JPEG" in capsys.readouterr().err
    page = (out / "index.html").read_text()
    assert (page.count("<img"), page.count("&lt;b&gt;$x$.png"), page.count("<b>")) == (2, 4, 0)
    last = list(csv.DictReader((out / "layers.csv").read_text().splitlines()))[-1]
    assert float(last["sum"]) == pytest.approx(fcm_jax.load(run).logits(digits[1])[3], abs=1e-3)
    with np.load(max(out.glob("*.npz"))) as shares:
        assert shares["output"].sum() == pytest.approx(float(last["share"]), abs=1e-5)
    assert main([*command, "--out", str(out), "--label", "cat"]) == 2
    assert "no class 'cat'" in capsys.readouterr().err
