"""The head and the gradient lab on other people's modules, and our modules on several devices."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from foreign import Classifier, Convs, Mixer, MixerBlock
from helpers import assert_close, normal, random_variables, tiny_model
from jax.sharding import PartitionSpec as P

from fcm_jax import analysis
from fcm_jax.models import create_model, with_fcm_head
from fcm_jax.models.network import variable_shapes

IMAGES, LABELS = normal(6, 8, 8, 2), np.arange(6)
KEYS = {"params": jax.random.key(0), "dropout": jax.random.key(0)}
CONVS = ["stem", *(f"block{i}.Conv_{j}" for i in (0, 1) for j in (0, 1))]


@pytest.mark.parametrize("remat", [False, True])
def test_the_head_adds_up_every_conv_of_a_foreign_backbone(remat):
    model = with_fcm_head(Convs([4, 7], remat), 10, norm=False)
    variables = random_variables(model, IMAGES)
    assert variables.keys() == {"params", "batch_stats"}
    own = {name: tree["backbone"] for name, tree in variables.items()}
    features, seen = Convs([4, 7]).apply(own, IMAGES, False, capture_intermediates=True)
    head, pooled = variables["params"]["readout"], features.mean((1, 2))
    for name in CONVS:
        tree = seen["intermediates"]
        for part in name.split("."):
            tree = tree[part]
        pooled += tree["__call__"][0].mean((1, 2)) @ head.get(f"project_{name}", np.eye(6))
    expected = nn.Dense(10).apply({"params": head["classifier"]}, pooled)
    assert_close(jax.jit(lambda v: model.apply(v, IMAGES, train=False))(variables), expected)

    _, updated = model.apply(variables, IMAGES, train=True, mutable="batch_stats", rngs=KEYS)
    _, alone = Convs([4, 7]).apply(own, IMAGES, True, mutable="batch_stats", rngs=KEYS)
    assert_close(updated, {"batch_stats": {"backbone": alone["batch_stats"]}})


@pytest.mark.parametrize(
    "layers", [MixerBlock, "blocks_?", ["blocks_0", "blocks_1"], lambda m: "blocks" in m.name]
)
def test_other_layers_can_be_picked(layers):
    model = with_fcm_head(Mixer(), 3, layers=layers)
    taps = model.apply(random_variables(model, IMAGES), IMAGES, train=False, method="taps")
    assert [tap.name for tap in taps] == ["blocks_0", "blocks_1", "output"]


def test_a_shared_layer_is_tapped_at_each_call():
    conv = nn.Conv(2, (3, 3))
    model = with_fcm_head(nn.Sequential([conv, nn.relu, conv, nn.relu]), 3)
    taps = model.apply(random_variables(model, IMAGES), IMAGES, train=False, method="taps")
    assert [tap.name for tap in taps] == ["layers_0", "layers_0#2", "output"]


def test_finding_no_layer_says_why():
    with pytest.raises(ValueError, match=r"no conv layer.*`layers`.*blocks_0 \(MixerBlock\)"):
        random_variables(with_fcm_head(Mixer(), 3), IMAGES)
    model = with_fcm_head(Mixer(), 10, head="last")
    with pytest.raises(ValueError, match="no conv layer"):
        analysis.layer_gradients(model, random_variables(model, IMAGES), IMAGES, LABELS)
    with pytest.raises(ValueError, match="no FCMHead"):
        analysis.tap_shares(Classifier(), random_variables(Classifier(), IMAGES), IMAGES)


def test_a_layer_inside_a_scan_is_refused():
    class Step(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            return nn.Conv(2, (3, 3))(x), None

    class Scanned(nn.Module):
        @nn.compact
        def __call__(self, x):
            axes = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}}
            return nn.scan(Step, **axes, length=3)()(x, None)[0]

    with pytest.raises(ValueError, match=r"nn\.scan"):
        random_variables(with_fcm_head(Scanned(), 3), IMAGES)


@pytest.mark.parametrize(("name", "convs"), [("inception_v3", 94), ("densenet121", 120)])
def test_the_other_baselines_take_the_head(name, convs):
    head = variable_shapes(create_model(name, head="fcm"), (75, 75, 3))["params"]["readout"]
    assert sum(name.startswith("project_") for name in head) == convs


FOREIGN = {
    "convs": (Classifier(), None, ["Conv_0", "Conv_1"]),
    "head": (with_fcm_head(Convs([4, 7]), 10), None, [f"backbone.{name}" for name in CONVS]),
    "remat": (with_fcm_head(Convs([4, 7], True), 10), None, [f"backbone.{name}" for name in CONVS]),
    "blocks": (
        with_fcm_head(Mixer(), 10, layers=MixerBlock),
        None,
        ["backbone.blocks_0", "backbone.blocks_1"],
    ),
    "dense": (
        nn.Sequential([lambda x: x.reshape(len(x), -1), nn.Dense(9), nn.tanh, nn.Dense(10)]),
        nn.Dense,
        ["layers_1", "layers_3"],
    ),
}


@pytest.mark.parametrize(("model", "layers", "names"), FOREIGN.values(), ids=FOREIGN)
def test_gradients_of_foreign_modules_match_finite_differences(model, layers, names):
    """A layer's bias is added to its output, so nudging the parameters tests both gradients."""
    mode = {} if isinstance(model, nn.Sequential) else {"train": True}
    variables = model.init(KEYS, IMAGES, **mode)
    probed = analysis.probe(model, variables, IMAGES, LABELS, layers=layers).layers
    assert list(probed) == names

    @jax.jit
    def loss(params):
        given = {**variables, "params": params}
        logits, _ = model.apply(given, IMAGES, **mode, rngs=KEYS, mutable=["batch_stats"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()

    def slope(name, direction):
        def moved(distance):
            def move(path, leaf):
                here = jax.tree_util.keystr(path, simple=True, separator=".") == name
                return leaf + distance * direction if here else leaf

            return float(loss(jax.tree.map_with_path(move, variables["params"])))

        return pytest.approx((moved(2e-3) - moved(-2e-3)) / 4e-3, rel=0.02, abs=1e-3)

    for name, layer in probed.items():
        last = f"{name}.Dense_1" if "blocks_" in name else name
        direction = normal(layer.gradient.shape[-1])
        assert float((layer.gradient @ direction).sum()) == slope(f"{last}.bias", direction)
        if last == name:
            direction = normal(*layer.kernel.shape)
            assert float((layer.kernel_gradient * direction).sum()) == slope(
                f"{name}.kernel", direction
            )


def test_the_direct_part_in_a_foreign_backbone_is_its_taps():
    model = with_fcm_head(Convs([4, 7]), 10)
    variables = random_variables(model, IMAGES)
    probed = analysis.probe(model, variables, IMAGES, LABELS)
    layer = probed.layers["backbone.block0.Conv_0"]
    by_tap = probed.pooled_gradient @ variables["params"]["readout"]["project_block0.Conv_0"].T / 16
    assert_close(layer.direct, jnp.broadcast_to(by_tap[:, None, None], layer.direct.shape))
    stem = probed.layers["backbone.stem"].activation
    _, pull_back = jax.vjp(
        lambda k: nn.Conv(4, (3, 3), use_bias=False).apply({"params": {"kernel": k}}, stem),
        layer.kernel,
    )
    assert_close(layer.direct_kernel_gradient, pull_back(layer.direct)[0])
    shares = analysis.tap_shares(model, analysis.calibrate(model, variables, IMAGES), IMAGES)
    assert [row["tap"] for row in shares] == [*CONVS, "output"]


def loss_of(model):
    def loss(params, statistics, images, labels):
        variables = {"params": params, "batch_stats": statistics}
        logits, new = model.apply(variables, images, train=True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), new

    return jax.grad(loss, has_aux=True)


@pytest.mark.parametrize("way", ["pmap", "shard_map", "explicit mesh", "automatic mesh"])
@pytest.mark.parametrize(
    "fields", [{}, {"unit": "preact", "shortcut": "projection", "stem": "imagenet", "remat": True}]
)
def test_batchnorm_uses_the_whole_batch_on_several_devices(way, fields):
    model, images = tiny_model(**fields), normal(6, 20, 20, 2)
    variables = random_variables(model, images)
    arguments = variables["params"], variables["batch_stats"]
    expected = jax.jit(loss_of(model))(*arguments, images, LABELS)
    mesh = jax.make_mesh((2,), ("batch",))
    if way == "automatic mesh":
        mesh = jax.sharding.Mesh(mesh.devices[:, None], ("batch", "model"))

    def on_each(images, labels):
        named = tiny_model(**fields, axis_name="batch")
        return jax.lax.pmean(loss_of(named)(*arguments, images, labels), "batch")

    if way == "pmap":
        halves = images.reshape(2, 3, 20, 20, 2), LABELS.reshape(2, 3)
        actual = jax.tree.map(lambda x: np.asarray(x)[1], jax.pmap(on_each, "batch")(*halves))
    else:
        with jax.set_mesh(mesh):
            batch = jax.device_put((images, LABELS), P("batch"))
            if way == "shard_map":
                actual = jax.jit(jax.shard_map(on_each, out_specs=P(), check_vma=False))(*batch)
            else:
                actual = jax.jit(loss_of(model))(*arguments, *batch)
    assert_close(jax.device_get(actual), expected, 1e-3, noise=1e-6)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_nnx_bridge_trains_our_models():
    from flax import nnx

    model = nnx.bridge.ToNNX(tiny_model(), rngs=nnx.Rngs(0)).lazy_init(IMAGES, train=False)
    optimizer = nnx.Optimizer(model, optax.adam(0.02), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        def loss(model):
            logits = model(IMAGES, train=True, mutable=["batch_stats"])
            return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean()

        value, gradient = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradient)
        return value

    losses = [step(model, optimizer) for _ in range(60)]
    assert losses[-1] < losses[0] / 10
    assert (model(IMAGES, train=False).argmax(1) == LABELS).all()  # So the statistics moved too.
