import contextlib
import csv
import shutil

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from helpers import (
    assert_close,
    assert_identical,
    flags,
    normal,
    random_variables,
    tiny_config,
    tiny_model,
)

import fcm_jax
from fcm_jax import analysis
from fcm_jax.cli import main
from fcm_jax.errors import InputError
from fcm_jax.models import create_model
from fcm_jax.models.layers import ConvLayer
from fcm_jax.models.probing import intercept
from fcm_jax.models.watching import Watch

IMAGES, LABELS = normal(6, 8, 8, 2), np.arange(6)
MODEL = tiny_model(units=(2, 1), widths=(4, 6))
VARIABLES = random_variables(MODEL, IMAGES)


def loss_with(context, variables=VARIABLES):
    with context:
        logits, _ = MODEL.apply(variables, IMAGES, train=True, mutable=True)
    return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()


def test_gradients_match_finite_differences():
    layers = analysis.probe(MODEL, VARIABLES, IMAGES, LABELS).layers
    with jax.enable_x64():
        model_variables = jax.tree.map(np.float64, VARIABLES)
        model = MODEL.clone(dtype="float64")

        @jax.jit
        def loss(nudges):
            with Watch(change=lambda name, x: x + nudges[name]).running():
                logits, _ = model.apply(model_variables, IMAGES, train=True, mutable=True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()

        zeros = {name: np.zeros(layer.activation.shape) for name, layer in layers.items()}
        for name, layer in layers.items():
            step = 1e-7 * np.float64(normal(*layer.activation.shape))
            difference = (loss(zeros | {name: step}) - loss(zeros | {name: -step})) / 2
            assert float(difference) == pytest.approx(
                (np.asarray(layer.gradient) * step).sum(), rel=1e-3
            )


def test_the_direct_part_and_the_path_through_the_next_conv_add_up():
    """A first conv's activation goes to its tap and to the second conv, and nowhere else."""
    probed = analysis.probe(MODEL, VARIABLES, IMAGES, LABELS)
    first = probed.layers["stage1_unit2.layer1"]

    def loss(nudge):
        def at_input(layer, call, x):
            return call(x + nudge if layer.path == ("stage1_unit2", "layer2") else x)

        return loss_with(intercept(ConvLayer, at_input, "joined"))

    assert_close(first.direct + jax.jit(jax.grad(loss))(0 * first.activation), first.gradient)
    projection = VARIABLES["params"]["readout"]["project_stage1_unit2.layer1"]
    by_tap = np.zeros(first.direct.shape, np.float32)
    by_tap[:, ::2, ::2] = (probed.pooled_gradient @ projection.T)[:, None, None] / 16
    assert_close(first.direct, by_tap)


@pytest.mark.parametrize("tool", [analysis.probe, analysis.layer_gradients, analysis.lesions])
@pytest.mark.parametrize(
    "labels",
    [LABELS + 5, LABELS - 1, LABELS + 2**32, LABELS[:1], LABELS[:, None], LABELS / 2],
    ids=["past the end", "negative", "past 32 bits", "too few", "a column", "fractions"],
)
def test_impossible_labels_are_refused(tool, labels):
    with pytest.raises(InputError, match="labels must be"):
        tool(MODEL, VARIABLES, IMAGES, labels)


def test_impossible_labels_give_no_numbers_under_jit():
    pooled = jax.jit(lambda y: analysis.probe(MODEL, VARIABLES, IMAGES, y).pooled_gradient)
    assert np.isfinite(pooled(LABELS)).all()
    assert np.isnan(pooled(LABELS - 1)).all()


def test_the_papers_claim():
    """Every conv of FCM gets gradient directly. In the baseline, no unit's first conv does."""
    direct = {}
    for name, model in analysis.matched_networks(MODEL).items():
        table = pd.DataFrame(
            analysis.layer_gradients(model, random_variables(model, IMAGES), IMAGES, LABELS)
        )
        assert (table.activation_grad_rms > 0).all()
        direct[name] = (table.direct_grad_rms > 0).tolist()
    assert direct["fcm"] == [True] * 7
    assert direct["residual"] == [True, False, True, False, True, False, True]
    assert direct["plain"] == [False] * 6 + [True]


def test_compared_networks_start_from_the_same_kernels():
    images = jax.ShapeDtypeStruct(IMAGES.shape, "float32")
    kernels = []
    for model in analysis.matched_networks(MODEL).values():
        params = model.lazy_init(jax.random.key(0), images, train=False)["params"]
        kernels.append([leaf for leaf in jax.tree.leaves(params) if leaf.ndim == 4])
    assert_identical(kernels[1:], kernels[:2])


def test_the_table_describes_the_probe():
    variables = jax.tree.map(np.copy, VARIABLES)
    variables["params"]["stage1_unit1"]["layer1"]["conv"]["bias"][0] = -1e3
    probed = analysis.probe(MODEL, variables, IMAGES, LABELS)
    row = analysis.layer_gradients(MODEL, variables, IMAGES, LABELS)[1]
    assert_close(probed.logits, MODEL.apply(variables, IMAGES, train=True, mutable=True)[0], 1e-5)

    gradient = jax.jit(jax.grad(lambda v: loss_with(contextlib.nullcontext(), v)))(variables)
    kernel = gradient["params"]["stage1_unit1"]["layer1"]["conv"]["kernel"]
    layer = probed.layers[row["layer"]]
    direct, rest = np.ravel(layer.direct), np.ravel(layer.gradient - layer.direct)
    assert row["dead_channels"] == 1 / 4
    assert row["weight_grad_rms"] == pytest.approx(
        np.linalg.norm(kernel) / kernel.size**0.5, rel=1e-4
    )
    cosine = direct @ rest / np.linalg.norm(direct) / np.linalg.norm(rest)
    assert row["direct_cosine"] == pytest.approx(cosine, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "layers"),
    [("inception_v3", 94), ("densenet121", 120), ("resnet50", 49), ("wrn28_10", 25)],
)
def test_other_networks_can_be_probed(name, layers):
    model, images = create_model(name), jax.ShapeDtypeStruct((6, 75, 75, 3), "float32")
    variables = jax.eval_shape(lambda x: model.init(jax.random.key(0), x, train=False), images)
    probed = jax.eval_shape(
        lambda *arrays: analysis.probe(model, *arrays, LABELS), variables, images
    )
    assert len(probed.layers) == layers


def test_variance_grows_by_one_per_unit_at_initialisation():
    """Each branch ends in BatchNorm, and nearly independent variances add (Brock et al. 2021)."""
    model, images = tiny_model(units=(4,), widths=(32,)), normal(16, 8, 8, 3)
    variables = model.lazy_init(
        jax.random.key(0), jax.ShapeDtypeStruct(images.shape, "float32"), train=False
    )
    table = pd.DataFrame(analysis.signal_propagation(model, variables, images))
    np.testing.assert_allclose(table.branch_variance, 1, atol=1e-3)
    np.testing.assert_allclose(table.branch_squared_mean, 0, atol=1e-6)
    np.testing.assert_allclose(np.diff(table.output_variance), 1, atol=0.3)
    calibrated = analysis.calibrate(model, variables, images)
    assert_close(
        model.apply(calibrated, images, train=False),
        model.apply(variables, images, train=True, mutable=True)[0],
        1e-3,
    )


def test_lesions_match_editing_the_weights_and_compile_once(run):
    classifier, test = fcm_jax.load(run), fcm_jax.load_dataset("digits").test
    model, images = classifier.model, classifier.preprocessing(test.images)
    traces = []
    jax.clear_caches()
    with Watch(change=lambda name, x: traces.append(name) or x).running():
        table = analysis.lesions(model, classifier.variables, images, test.labels)
    assert [name for name in traces if "stem" in name] == ["stem", "stem#2"]  # One counts classes.
    accuracy = {row["name"]: row["accuracy"] for row in table if row["removed"] != "stage"}

    def accuracy_without(*parts):
        def edit(path, leaf):
            name = jax.tree_util.keystr(path, simple=True, separator="/")
            return 0 * leaf if name.startswith(parts) else leaf

        logits = model.apply(
            jax.tree.map_with_path(edit, classifier.variables), images, train=False
        )
        return pytest.approx((np.argmax(logits, 1) == test.labels).mean())

    assert accuracy[""] == accuracy_without("nothing")
    assert accuracy["stage1_unit1.layer2"] == accuracy_without(
        "params/readout/project_stage1_unit1.layer2"
    )
    assert accuracy["stage1_unit1"] == accuracy_without("params/stage1_unit1/")
    assert accuracy["stage1_unit1"] < accuracy[""]
    [stage] = [row["accuracy"] for row in table if row["name"] == "stage1"]
    assert stage == accuracy_without("params/readout/project_stage1")


def test_a_taps_share_is_the_slope_of_its_term_against_the_logits():
    def centred_logits(variables):
        logits = np.float64(MODEL.apply(variables, IMAGES, train=False))
        return (logits - logits.mean(0) - logits.mean(1, keepdims=True) + logits.mean()).ravel()

    shares = {row["tap"]: row["share"] for row in analysis.tap_shares(MODEL, VARIABLES, IMAGES)}
    intact = centred_logits(VARIABLES)
    for tap in ("stem", "stage1_unit2.layer1"):
        silenced = jax.tree.map(np.copy, VARIABLES)
        silenced["params"]["readout"][f"project_{tap}"] *= 0
        slope, _ = np.polyfit(intact, intact - centred_logits(silenced), 1)
        assert shares[tap] == pytest.approx(slope, rel=1e-3)


def test_the_gradflow_command(tmp_path):
    logged = fcm_jax.train(tiny_config(tmp_path / "run", log_gradients_every=50)).workdir
    hostile = shutil.move(logged, tmp_path / "=<img src=x> $\\bad$")
    settings = flags({"model.units": (1, 1), "model.widths": (8, 16), "out": tmp_path / "out"})
    assert main(["gradflow", str(hostile), *settings, "--format", "pdf"]) == 0
    assert {path.read_bytes()[:4] for path in tmp_path.glob("out/*.pdf")} == {b"%PDF"}
    page = (tmp_path / "out" / "index.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert page.count("<img") == page.count('src="data:image/png') == 6
    assert len(list(tmp_path.glob("out/*.png"))) == 6
    rows = list(csv.DictReader((tmp_path / "out" / "layers.csv").read_text().splitlines()))
    assert [row["network"] for row in rows[::5]] == ["plain", "residual", "fcm", f"'{hostile.name}"]
