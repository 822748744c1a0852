import itertools
import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from helpers import ROOT, assert_close, normal, random_variables, tiny_model

from fcm_jax import Config
from fcm_jax.models import Network, ResNet, create_model, initializers, list_models
from fcm_jax.models.layers import BatchNorm
from fcm_jax.models.network import count_parameters
from fcm_jax.models.probing import intercept
from fcm_jax.models.sizes import measure_size
from fcm_jax.runtime.compiler_options import options_for

# From He et al., torchvision, Keras and Zagoruyko's code: the class count, and the parameters.
PUBLISHED = {
    "resnet20": (10, 269_722),
    "resnet32": (10, 464_154),
    "resnet44": (10, 658_586),
    "resnet56": (10, 853_018),
    "resnet110": (10, 1_727_962),
    "resnet1202": (10, 19_421_274),
    "plain20": (10, 269_722),
    "plain32": (10, 464_154),
    "plain44": (10, 658_586),
    "plain56": (10, 853_018),
    "plain110": (10, 1_727_962),
    "plain18": (1000, 11_689_512 - 173_824),  # Less the three projections and their BatchNorms.
    "plain34": (1000, 21_797_672 - 173_824),
    "wrn28_10": (10, 36_479_194),
    "resnet18": (1000, 11_689_512),
    "resnet34": (1000, 21_797_672),
    "resnet50": (1000, 25_557_032),
    "resnet101": (1000, 44_549_160),
    "resnet152": (1000, 60_192_808),
    "resnext50_32x4d": (1000, 25_028_904),
    "densenet121": (1000, 7_978_856),
    "inception_v3": (1000, 23_817_352),
    "inception_resnet_v2": (1000, 55_813_192),
}


def table_1_parameters(units, a, b, c):
    """Counted by hand from the paper's Table 1, for stages of those widths and 10 classes."""
    taps = [a] * (2 * units + 1) + [b] * 2 * units + [c] * 2 * units
    kernels = sum(9 * before * after for before, after in itertools.pairwise([3, *taps]))
    biases_and_scales = a + 3 * units * (a + b + c)
    projections = c * sum(taps[:-2])
    return kernels + biases_and_scales + projections + 2 * c + 10 * (c + 1)


EXPECTED = PUBLISHED | {
    **{f"fcm_resnet{6 * n + 2}": (10, table_1_parameters(n, 16, 32, 64)) for n in (3, 5, 7, 9)},
    "fcm_resnet110": (10, table_1_parameters(18, 64, 128, 256)),
}


def traced(model, size=32, method=None):
    images = jax.ShapeDtypeStruct((2, size, size, 3), jnp.float32)
    return jax.eval_shape(
        lambda x: model.init_with_output(jax.random.key(0), x, train=True, method=method), images
    )


@pytest.mark.parametrize("name", list_models())
def test_every_model(name):
    classes, parameters = EXPECTED[name]
    model = create_model(name, num_classes=classes)

    seen = []

    def note(network, call, images):
        seen.append(jax.tree.map(jax.typeof, activations := call(images)))
        return activations

    with intercept(Network, note, "activations"):
        logits, variables = traced(model, max(model.min_size, 33))
    activations = seen[-1]
    assert logits.shape == (2, classes)
    assert count_parameters(variables) == parameters
    sizes = [stage.shape[1] for stage in activations.stages.values()]
    assert sizes == sorted(sizes, reverse=True)
    grids = {-(-tap.value.shape[1] // tap.stride) for tap in activations.taps}
    assert grids == {sizes[-1]} if isinstance(model, ResNet) else len(grids) > 3


def test_fcm_resnet56_follows_table_1():
    taps, _ = traced(create_model("fcm_resnet56"), method="taps")
    shapes = [(tap.value.shape[1], tap.value.shape[3], tap.stride) for tap in taps]
    assert shapes == (
        [(32, 16, 4)] * 19
        + [(32, 32, 4)] * 16
        + [(16, 32, 2)] * 2
        + [(16, 64, 2)] * 16
        + [(8, 64, 1)] * 2
    )
    taps, _ = traced(create_model("fcm_resnet110"), method="taps")
    assert (len(taps), taps[-1].value.shape[-1]) == (109, 256)


def test_what_each_head_adds():
    fcm, lean, last = (
        count_parameters(traced(create_model("fcm_resnet56", head=head))[1])
        for head in ("fcm", "lean", "last")
    )
    assert (fcm - last, lean - last) == (121_856, 3_072)


@pytest.mark.parametrize("name", ["resnet20", "plain18", "resnet50", "wrn28_10", "resnext50_32x4d"])
def test_the_fcm_head_fits_other_backbones(name):
    assert traced(create_model(name, head="fcm"), 35)[0].shape == (2, 10)


def test_flops_match_torchvisions_figure():
    _, flops = measure_size(create_model("resnet18", num_classes=1000), 224)
    assert flops / 2e9 == pytest.approx(1.814, abs=0.001)


def test_the_fcm_unit_is_conv_relu_conv_batchnorm_add():
    model, images = tiny_model(units=(1,), widths=(4,)), normal(2, 5, 5, 1)
    variables = random_variables(model, images)
    params = variables["params"]

    def conv(layer, x):
        return nn.Conv(4, (3, 3), use_bias="bias" in layer["conv"]).apply(
            {"params": layer["conv"]}, x
        )

    stem = conv(params["stem"], images)
    first = nn.relu(conv(params["stage1_unit1"]["layer1"], stem))
    norm = {kind: tree["stage1_unit1"]["layer2"]["norm"] for kind, tree in variables.items()}
    second = nn.BatchNorm(True).apply(norm, conv(params["stage1_unit1"]["layer2"], first))
    activations = model.apply(variables, images, train=False, method="activations")
    assert_close([tap.value for tap in activations.taps], [stem, first, second])
    assert_close(activations.output, stem + second)


def test_batchnorm_matches_flax():
    x = 3 + 2 * normal(4, 5, 5, 3)
    variables = random_variables(BatchNorm(), x)

    def results(norm, **mode):
        def loss(variables, x):
            y, statistics = norm.apply(variables, x, mutable="batch_stats", **mode)
            return jnp.sin(y).sum(), (y, statistics)

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, x)

    assert_close(results(BatchNorm(), train=True), results(nn.BatchNorm(False, momentum=0.9)), 1e-5)


@pytest.mark.parametrize(
    ("fields", "tolerance"), [({"remat": True}, 1e-5), ({"dtype": "bfloat16"}, 0.15)]
)
def test_execution_options_keep_the_function(fields, tolerance):
    images = normal(16, 8, 8, 3)
    variables = random_variables(tiny_model(), images)

    def gradient(model):
        def loss(variables):
            return model.apply(variables, images, train=True, mutable=True)[0].var()

        return jax.jit(jax.grad(loss))(variables)

    changed = gradient(tiny_model(**fields))
    assert {leaf.dtype for leaf in jax.tree.leaves(changed)} == {jnp.dtype("float32")}
    assert_close(changed, gradient(tiny_model()), tolerance, noise=tolerance / 5)


def test_remat_saves_memory():
    images, results = normal(128, 32, 32, 3), {}
    for remat in (False, True):
        model = tiny_model(units=(8,), widths=(8,), remat=remat)
        variables = random_variables(model, images)

        def loss(variables, model=model):
            return model.apply(variables, images, train=True, mutable=True)[0].var()

        options = options_for(Config().override({"model.remat": remat}), jax.devices())
        program = jax.jit(jax.grad(loss)).lower(variables).compile(options)
        results[remat] = program.memory_analysis().temp_size_in_bytes, program(variables)
    assert results[True][0] < 0.6 * results[False][0]
    assert_close(results[True][1], results[False][1])


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("fcm_resnet65", {}, "Did you mean fcm_resnet56"),
        ("resnet20", {"haed": "fcm"}, "no option haed"),
        ("resnet20", {"head": "first"}, "head must be one of 'fcm', 'lean', 'last'"),
        ("resnet20", {"widths": (16, 32)}, "for each stage"),
    ],
)
def test_bad_arguments_are_named(name, fields, message):
    with pytest.raises(ValueError, match=message):
        create_model(name, **fields)


@pytest.mark.parametrize(("name", "minimum"), [("inception_v3", 75), ("densenet121", 29)])
def test_too_small_an_image_gets_the_minimum(name, minimum):
    with pytest.raises(ValueError, match=f"at least {minimum}x{minimum}"):
        traced(create_model(name), minimum - 1)


def test_importing_is_light_and_changes_no_setting():
    script = """
import os, sys, jax, flax.linen
before = dict(jax.config.values), dict(os.environ), set(sys.modules)
import fcm_jax.models
added = {name.partition(".")[0] for name in set(sys.modules) - before[2]}
assert added - sys.stdlib_module_names <= {"fcm_jax", "jax", "flax"}, added
import fcm_jax.training, fcm_jax.analysis, fcm_jax.inference.classifier
assert before[0].items() <= jax.config.values.items() and before[1] == dict(os.environ)
assert not jax._src.xla_bridge.backends_are_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)


@pytest.mark.parametrize("shape", [(3, 3, 3, 16), (16, 64), (3, 3, 100, 90)])
@pytest.mark.parametrize("name", ["he_normal", "lecun_normal"])
def test_initial_weights_are_those_of_flax(name, shape):
    key = jax.random.key(3)
    expected = getattr(nn.initializers, name)()(key, shape)
    assert_close(getattr(initializers, name)(key, shape), expected, 1e-6)


@pytest.mark.parametrize("head", ["fcm", "lean"])
def test_a_head_with_taps_is_normalised_on_any_backbone(head):
    def is_normalised(**fields):
        return "pool_norm" in traced(create_model("resnet20", **fields))[1]["params"]["readout"]

    assert is_normalised(head=head)
    assert not is_normalised(head=head, head_norm=False)
    assert not is_normalised()


def test_training_on_one_image_is_refused_where_it_would_be_ignored():
    image = normal(1, 8, 8, 3)
    variables = tiny_model().init(jax.random.key(0), image, train=True)
    with pytest.raises(ValueError, match=r"readout\.pool_norm gets one value for each channel"):
        tiny_model().apply(variables, image, train=True, mutable="batch_stats")
    logits, _ = tiny_model(head_norm=False).apply(variables, image, train=True, mutable=True)
    assert logits.std() > 0
