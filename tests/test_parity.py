"""Our networks against other people's implementations and weights."""

import itertools
import os

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict
from helpers import assert_close, normal, random_variables
from safetensors.numpy import load_file

import fcm_jax
from fcm_jax.config import DataConfig
from fcm_jax.errors import FcmError
from fcm_jax.models import create_model, from_torch
from fcm_jax.models.layers import BatchNorm, Conv
from fcm_jax.models.probing import intercept

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("ours", "theirs", "size"),
    [
        ("inception_v3", "InceptionV3", 107),
        ("inception_resnet_v2", "InceptionResNetV2", 107),
        ("densenet121", "DenseNet121", 70),
    ],
)
def test_baselines_match_keras(ours, theirs, size, monkeypatch):
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")
    model, images = create_model(ours), normal(2, size, size, 3)
    modules = []

    def note(module, call, x):
        modules.append(module.path)
        return call(x)

    with intercept(Conv, note), intercept(BatchNorm, note, "state"):
        variables = random_variables(model, images)

    # Keras lists layers in graph order, so note the order in which it builds them instead.
    layers = []

    def recording(original):
        def build(layer, input_shape):
            layer.kernel_initializer = keras.initializers.Zeros()
            layers.append(layer)
            original(layer, input_shape)

        return build

    for kind in (keras.layers.Conv2D, keras.layers.BatchNormalization, keras.layers.Dense):
        monkeypatch.setattr(kind, "build", recording(kind.build))
    with jax.numpy_rank_promotion("allow"):
        network = getattr(keras.applications, theirs)(
            weights=None, input_shape=images.shape[1:], classes=10, classifier_activation=None
        )
        for layer, path in zip(layers, [*modules, ("readout", "classifier")], strict=True):
            arrays = {}
            for tree in variables.values():
                for part in path:
                    tree = tree.get(part, {})
                arrays |= tree
            layer.set_weights(
                [arrays[k] for k in ("kernel", "scale", "bias", "mean", "var") if k in arrays]
            )
        expected = network.predict(images, verbose=0)
    actual = np.asarray(jax.jit(lambda v: model.apply(v, images, train=False))(variables))
    assert_close(actual, expected)
    assert_close(actual[0] - actual[1], expected[0] - expected[1], 1e-2)  # The image matters.


def torchvision_logits(state, images):
    """A ResNet or a ResNeXt, from the names and shapes in its state dict alone."""
    import torch
    from torch.nn import functional as f

    def conv_norm(x, conv, norm, stride=1):
        kernel = state[f"{conv}.weight"]
        parts = (state[f"{norm}.{k}"] for k in ("running_mean", "running_var", "weight", "bias"))
        margin, groups = kernel.shape[-1] // 2, x.shape[1] // kernel.shape[1]
        return f.batch_norm(f.conv2d(x, kernel, None, stride, margin, 1, groups), *parts)

    x = conv_norm(torch.tensor(images).permute(0, 3, 1, 2), "conv1", "bn1", 2)
    x = f.max_pool2d(x.relu(), 3, 2, 1)
    for unit in sorted({key[:8] for key in state if key.startswith("layer")}):
        stride = 2 if unit.endswith(".0") and unit != "layer1.0" else 1
        y, strides = x, (1, stride, 1) if f"{unit}.conv3.weight" in state else (stride, 1)
        for n, step in enumerate(strides, 1):
            y = conv_norm(y.relu(), f"{unit}.conv{n}", f"{unit}.bn{n}", step)
        if f"{unit}.downsample.0.weight" in state:
            x = conv_norm(x, f"{unit}.downsample.0", f"{unit}.downsample.1", stride)
        x = (x + y).relu()
    return f.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"]).numpy()


def test_resnext_matches_pytorch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    state = {"fc.weight": torch.randn(10, 2048) / 45, "fc.bias": torch.randn(10)}

    def add(conv, norm, *shape):
        state[f"{conv}.weight"] = torch.randn(shape) / np.prod(shape[1:]) ** 0.5
        for name in ("weight", "bias", "running_mean", "running_var"):
            state[f"{norm}.{name}"] = torch.rand(shape[0]) + (0.5 if name[-1] in "tr" else -0.5)

    add("conv1", "bn1", channels := 64, 3, 7, 7)
    for stage, units in enumerate((3, 4, 6, 3)):  # Table 1 of Xie et al. (2017).
        inner, width = 128 * 2**stage, 256 * 2**stage
        add(*(f"layer{stage + 1}.0.downsample.{n}" for n in (0, 1)), width, channels, 1, 1)
        for unit in (f"layer{stage + 1}.{index}" for index in range(units)):
            add(f"{unit}.conv1", f"{unit}.bn1", inner, channels, 1, 1)
            add(f"{unit}.conv2", f"{unit}.bn2", inner, inner // 32, 3, 3)
            add(f"{unit}.conv3", f"{unit}.bn3", channels := width, inner, 1, 1)
    model, images = create_model("resnext50_32x4d"), normal(2, 65, 64, 3)
    actual = jax.jit(lambda v: model.apply(v, images, train=False))(from_torch(model, state))
    expected = torchvision_logits(state, images)
    assert_close(actual, expected)
    assert_close(actual[0] - actual[1], expected[0] - expected[1], 1e-2)


def test_the_wide_resnet_matches_pytorch():
    """Written from Zagoruyko and Komodakis (2016), Table 1 and Figure 1."""
    torch = pytest.importorskip("torch")
    from torch.nn import functional as f

    model, images = create_model("wrn28_10"), normal(2, 16, 16, 3)
    variables = random_variables(model, images)
    arrays = flatten_dict(variables["params"], sep=".") | flatten_dict(
        variables["batch_stats"], sep="."
    )
    arrays = {name: torch.tensor(array) for name, array in arrays.items()}

    def conv(x, name, stride=1):
        kernel = arrays.pop(f"{name}.kernel").permute(3, 2, 0, 1)
        return f.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)

    def norm_relu(x, name):
        parts = (arrays.pop(f"{name}.{part}") for part in ("mean", "var", "scale", "bias"))
        return f.batch_norm(x, *parts).relu()

    x = conv(torch.tensor(images).permute(0, 3, 1, 2), "stem.conv")
    for stage, index in itertools.product((1, 2, 3), (1, 2, 3, 4)):
        unit, stride = f"stage{stage}_unit{index}", 2 if stage > 1 and index == 1 else 1
        start = norm_relu(x, f"{unit}.norm")
        y = norm_relu(conv(start, f"{unit}.layer1.conv", stride), f"{unit}.layer1.norm")
        x = conv(start, f"{unit}.shortcut_conv", stride) if index == 1 else x
        x = x + conv(y, f"{unit}.layer2.conv")
    pooled = norm_relu(x, "final_norm").mean((2, 3))
    kernel, bias = (arrays.pop(f"readout.classifier.{part}") for part in ("kernel", "bias"))
    expected = (pooled @ kernel + bias).numpy()
    assert not arrays
    actual = jax.jit(lambda v: model.apply(v, images, train=False))(variables)
    assert_close(actual, expected)
    assert_close(actual[0] - actual[1], expected[0] - expected[1], 1e-2)


@pytest.mark.parametrize("name", ["timm/resnet18.a1_in1k", "timm/resnet50.a1_in1k"])
def test_hub_resnets_match_pytorch(name):
    torch = pytest.importorskip("torch")
    from huggingface_hub import hf_hub_download

    try:
        classifier = fcm_jax.load(name)
    except FcmError as error:
        pytest.skip(str(error))
    state = {
        k: torch.tensor(v) for k, v in load_file(hf_hub_download(name, "model.safetensors")).items()
    }

    images = normal(2, 224, 224, 3)
    expected = torchvision_logits(state, images)
    variables = from_torch(classifier.model, state)
    assert_close(variables, classifier.variables, 0)
    assert_close(
        jax.jit(lambda v: classifier.model.apply(v, images, train=False))(variables), expected
    )
    assert classifier.preprocessing.image_shape == (235, 235, 3)


def test_a_published_resnet20_gets_its_published_score(real_data):
    test = fcm_jax.load_dataset(DataConfig("cifar10", real_data)).test
    classifier = fcm_jax.load(real_data / "resnet20_cifar10.safetensors", "resnet20")
    assert (classifier.predict(test.images).argmax(1) == test.labels).sum() == 9_173
