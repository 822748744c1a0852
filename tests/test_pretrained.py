import json
from pathlib import PureWindowsPath

import jax
import numpy as np
import pytest
from helpers import ROOT, assert_close, assert_identical, normal, tiny_config
from PIL import Image
from safetensors.numpy import save_file

import fcm_jax
from fcm_jax import Config, Dataset
from fcm_jax.config import DataConfig
from fcm_jax.errors import FcmError, InputError
from fcm_jax.inference.loading import SHIPPED, find_trained
from fcm_jax.models import create_model, from_torch
from fcm_jax.runs.weights import Trained, write_weights
from fcm_jax.training.plan import make_plan

MODEL = create_model("resnet20", num_classes=3, units=(1,), widths=(4,))


def state_dict(classifier="fc", prefix="", units=("layer1.0",), widths=(4,)):
    entries, before = {}, widths[0]

    def add(conv, norm, inputs, outputs):
        entries[f"{conv}.weight"] = normal(outputs, inputs, 3, 3, seed=len(entries))
        for name in ("weight", "bias", "running_mean", "running_var"):
            entries[f"{norm}.{name}"] = np.abs(normal(outputs, seed=len(entries)))
        entries[f"{norm}.num_batches_tracked"] = np.array(7)

    add("conv1", "bn1", 3, before)
    for unit, width in zip(units, widths, strict=True):
        add(f"{unit}.conv1", f"{unit}.bn1", before, width)
        add(f"{unit}.conv2", f"{unit}.bn2", before := width, width)
    entries |= {f"{classifier}.weight": normal(3, before), f"{classifier}.bias": normal(3)}
    return {prefix + name: array for name, array in entries.items()}


def test_from_torch_reorders_axes_and_reads_each_naming():
    state = state_dict()
    variables = from_torch(MODEL, state)
    kernel = variables["params"]["stage1_unit1"]["layer2"]["conv"]["kernel"]
    assert kernel[0, 2, 1, 3] == state["layer1.0.conv2.weight"][3, 1, 0, 2]
    assert_identical(variables["batch_stats"]["stem"]["norm"]["var"], state["bn1.running_var"])
    assert_identical(from_torch(MODEL, {"state_dict": state_dict("linear", "module.")}), variables)


def test_from_torch_names_every_problem_at_once():
    state = state_dict() | {"fc.weight": normal(5, 4), "extra.weight": normal(1)}
    del state["bn1.bias"]
    with pytest.raises(ValueError, match="do not fit") as error:
        from_torch(MODEL, state)
    for part in (
        "missing: bn1.bias",
        "fc.weight is (5, 4), not (3, 4)",
        "unexpected: extra.weight",
    ):
        assert part in str(error.value)


def test_a_local_timm_file_brings_its_preprocessing(tmp_path):
    path = timm_file(tmp_path, input_size=[3, 20, 20], crop_pct=0.8, mean=[0.5] * 3, std=[0.1] * 3)
    preprocessing = fcm_jax.load(path).preprocessing
    assert preprocessing.image_shape == (25, 25, 3)
    assert_close(
        preprocessing(np.full((1, 25, 25, 3), 255, np.uint8)), np.full((1, 20, 20, 3), 5.0)
    )
    (tmp_path / "config.json").unlink()
    with pytest.raises(InputError, match=r"--model\.name"):
        fcm_jax.load(path)


def timm_file(folder, config=None, **settings):
    units = [f"layer{stage}.{unit}" for stage in (1, 2, 3) for unit in range(3)]
    save_file(state_dict(units=units, widths=np.repeat([16, 32, 64], 3)), folder / "weights")
    config = {"architecture": "resnet20", "pretrained_cfg": settings, **(config or {})}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "weights"


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_pictures_are_framed_as_torchvision_frames_them(interpolation, tmp_path):
    path = timm_file(tmp_path, input_size=[3, 20, 20], crop_pct=0.85, interpolation=interpolation)
    fcm_jax.export(fcm_jax.load(path), "safetensors", tmp_path / "ours")
    classifier, random = fcm_jax.load(tmp_path / "ours"), np.random.default_rng(0)
    for height, width in ((23, 23), (50, 50), (40, 67), (91, 30), (10, 12), (23, 24)):
        image = Image.fromarray(random.integers(0, 256, (height, width, 3), np.uint8))
        size = [int(23 * side / min(height, width)) for side in image.size]
        left, top = (round((side - 20) / 2) for side in size)
        scaled = np.asarray(image.resize(size, getattr(Image, interpolation.upper())), int)
        ours = classifier.preprocessing.center_crop(classifier.prepare(image)[None])[0]
        assert np.abs(ours - scaled[top : top + 20, left : left + 20]).max() <= 2


def test_label_names_may_be_a_dict_with_gaps(tmp_path):
    path = timm_file(tmp_path, {"label_names": {"2": "cat", "0": "dog"}})
    assert fcm_jax.load(path).class_names == ["dog", "class 1", "cat"]
    with pytest.raises(InputError, match="names class 3"):
        fcm_jax.load(timm_file(tmp_path, {"label_names": list("abcd")}))


@pytest.mark.slow
def test_imagenet_weights_have_readable_names():
    try:
        names = fcm_jax.load("timm/resnet18.a1_in1k").class_names
    except FcmError as error:
        pytest.skip(str(error))
    assert (names[0], names[388], names[999]) == ("tench", "giant panda", "toilet tissue")
    assert len(set(names)) == 1000


def test_a_hub_name_survives_being_a_windows_path(monkeypatch):
    monkeypatch.setattr("fcm_jax.inference.hub.download_weights", lambda name: name)
    assert find_trained(PureWindowsPath("timm/resnet18.a1_in1k")) == "timm/resnet18.a1_in1k"


def test_freezing_leaves_the_backbone_bit_identical(run, tmp_path):
    digits = fcm_jax.load_dataset("digits")
    parity = Dataset.from_arrays(*[(s.images, s.labels % 2) for s in (digits.train, digits.test)])
    changes = {"model.weights": run, "model.freeze_backbone": True, "steps": 40}
    result = fcm_jax.train(tiny_config(tmp_path, **changes), parity)
    before, after = fcm_jax.load(run), fcm_jax.load(tmp_path)
    for kind in ("params", "batch_stats"):
        del before.variables[kind]["readout"], after.variables[kind]["readout"]
    assert_identical(after.variables, before.variables)
    assert after.class_names == ["0", "1"]
    assert result.summary["test_top1"] > 0.8


@pytest.mark.parametrize("head", ["lean", "fcm"])
def test_a_new_fcm_head_starts_from_the_pretrained_features(head, tmp_path):
    source = make_plan(tiny_config(None, **{"model.name": "resnet20"}))
    trained = Trained(source.card, source.card.initialize(seed=5))
    write_weights(tmp_path / "source", trained)
    plan = make_plan(Config().override({"model.weights": tmp_path / "source", "model.head": head}))
    variables, images = plan.initial_variables(), normal(4, 8, 8, 1)

    def logits(variables):
        return plan.card.model.apply(variables, images, train=False)

    assert_close(
        logits(variables), source.card.model.apply(trained.variables, images, train=False), 1e-6
    )
    gradient = jax.jit(jax.grad(lambda v: logits(v).var()))(variables)
    assert np.all(gradient["params"]["readout"]["gates"] != 0)


def test_weights_for_another_backbone_are_refused(run):
    with pytest.raises(InputError, match="do not fit resnet20"):
        make_plan(Config().override({"model.weights": run, "model.name": "resnet20"}))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(SHIPPED.glob("*.safetensors")), ids=lambda path: path.stem)
def test_shipped_weights_get_their_published_score(path, real_data):
    name = path.stem.partition("_")[0]
    if name == "cifar100" and not (real_data / name).is_dir():
        pytest.skip("FCM_JAX_TEST_DATA has no cifar100/")
    test = fcm_jax.load_dataset(DataConfig(name, real_data)).test
    accuracy = (fcm_jax.load(path.stem).predict(test.images).argmax(1) == test.labels).mean()
    published = json.loads((ROOT / "results" / path.stem / "summary.json").read_text())["test_top1"]
    assert accuracy == pytest.approx(published, abs=2e-4)
