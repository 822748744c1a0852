import csv
import dataclasses
import io
import itertools
import json
import shutil
import tracemalloc
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import (
    ROOT,
    TINY,
    assert_identical,
    flags,
    linear_profile,
    random_variables,
    save_image,
)
from PIL import Image
from sklearn import metrics

import fcm_jax
from fcm_jax import Classifier
from fcm_jax.cli import main
from fcm_jax.config import DataConfig
from fcm_jax.data import Preprocessing, Split
from fcm_jax.data.framing import Framing
from fcm_jax.data.images import Decoding
from fcm_jax.errors import InputError
from fcm_jax.inference.evaluation import Evaluation
from fcm_jax.inference.export import export
from fcm_jax.inference.scoring import judge
from fcm_jax.models import create_model
from fcm_jax.runs.card import Card
from fcm_jax.runs.folder import RunFolder
from fcm_jax.runs.weights import Trained, read_weights, write_weights

NAMES = ["=1+1", "b, $\\x$", "<b>"]


def command(capsys, *arguments, status=0):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == status
    return capsys.readouterr()


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    """Three classes of digits as files, with a run that was trained on them."""
    root = tmp_path_factory.mktemp("photos")
    digits = fcm_jax.load_dataset("digits")
    for name, split in digits.splits().items():
        for row in np.flatnonzero(split.labels < 3):
            save_image(
                root / "data" / name / NAMES[split.labels[row]] / f"{row}.png",
                split.images[row, ..., 0],
            )
    settings = TINY | {
        "steps": 6,
        "data.name": "folder",
        "data.dir": root / "data",
        "workdir": root / "run",
    }
    assert main(["train", *flags(settings)]) == 0
    return root


def test_train_evaluate_and_predict_agree(photos, capsys):
    output = command(capsys, "evaluate", photos / "run").out
    assert "top-5" not in output
    out = photos / "run" / "evaluation"
    accuracy = json.loads((out / "evaluation.json").read_text())["top1"]
    assert 0.4 < accuracy == RunFolder(photos / "run").summary()["test_top1"] < 1
    for name in ("confusion.png", "mistakes.png"):
        assert np.asarray(Image.open(out / name)).shape[1] > 500

    output = command(
        capsys, "predict", photos / "run", photos / "data" / "test", "--format", "jsonl"
    ).out
    rows = [json.loads(line) for line in output.splitlines()]
    for line in csv.DictReader((out / "per_class.csv").read_text().splitlines()):
        name = line["class"].removeprefix("'")
        right = [row["label"] == name for row in rows if f"/{name}/" in row["path"]]
        assert (len(right), np.mean(right)) == (int(line["examples"]), float(line["accuracy"]))
    images = np.stack([Image.open(row["path"]) for row in rows])
    expected = fcm_jax.load(photos / "run").predict(images).max(1)
    np.testing.assert_allclose([row["probability"] for row in rows], expected, atol=1e-6)


def test_the_evaluations_tables_agree_with_scikit_learn(photos, tmp_path, capsys):
    command(capsys, "evaluate", photos / "run", "--out", tmp_path)

    def table(name):
        rows = csv.DictReader((tmp_path / name).read_text().splitlines())
        return [{key: cell.removeprefix("'") for key, cell in row.items()} for row in rows]

    images, names = table("images.csv"), sorted(NAMES)
    assert all(Path(row["path"]).parent.name == row["label"] for row in images)
    assert len({row["path"] for row in images}) == len(list(photos.glob("data/test/*/*")))
    pair = [row["label"] for row in images], [row["predicted"] for row in images]
    columns = [
        [float(row[key] or 0) for row in table("per_class.csv")]
        for key in ("precision", "recall", "f1", "examples")
    ]
    np.testing.assert_allclose(
        columns, metrics.precision_recall_fscore_support(*pair, average=None, zero_division=0)
    )
    counts = np.zeros((3, 3), int)
    for row in table("confusion.csv"):
        counts[names.index(row["label"]), names.index(row["predicted"])] = int(row["count"])
    np.testing.assert_array_equal(counts, metrics.confusion_matrix(*pair))
    summary = json.loads((tmp_path / "evaluation.json").read_text())
    assert summary["balanced_top1"] == pytest.approx(metrics.balanced_accuracy_score(*pair))

    page = (tmp_path / "index.html").read_text()
    assert (page.count("<img"), "<b>" in page, "top-5" in page.lower()) == (2, False, False)
    wrong = [row for row in images if row["correct"] == "False"]
    worst = Path(max(wrong, key=lambda row: float(row["probability"]))["path"]).name
    test = fcm_jax.load_dataset(DataConfig("folder", photos / "data")).test
    gallery = fcm_jax.evaluate(fcm_jax.load(photos / "run"), test).mistakes_figure()
    assert gallery.axes[0].get_xlabel() == worst


def test_the_manuals_snippet_prepares_a_photo_as_we_do(photos, tmp_path):
    blocks = (ROOT / "docs" / "using-a-model.md").read_text().split("```")
    exec(next(b for b in blocks if "def prepare" in b).removeprefix("python"), names := {})
    pixels = np.random.default_rng(0).integers(0, 256, (30, 47, 4), np.uint8)
    colour, turned = Image.fromarray(pixels[..., :3]), Image.Exif()
    turned[0x0112] = 6
    paths = [
        save_image(tmp_path / "turned.jpg", colour, exif=turned),
        save_image(tmp_path / "profile.jpg", colour, icc_profile=linear_profile(b"RGB ")),
        save_image(tmp_path / "clear.png", pixels, icc_profile=linear_profile(b"RGB ")),
        save_image(tmp_path / "palette.gif", colour),
        save_image(tmp_path / "cmyk.jpg", colour.convert("CMYK")),
    ]
    ours = fcm_jax.load(photos / "run")
    torch = Preprocessing(
        (11, 11, 3), (8, 8), (0,), (1,), 8 / 11, Decoding(framing=Framing("bilinear", 8))
    )
    grey = Preprocessing((8, 12, 1), (8, 12), (0,), (1,))
    for preprocessing, path in itertools.product((ours.preprocessing, torch, grey), paths):
        classifier = Classifier(dataclasses.replace(ours.card, preprocessing=preprocessing), {})
        actual = names["prepare"](path, json.loads(classifier.card.as_metadata()))
        np.testing.assert_array_equal(actual, classifier.prepare(path), path.name)


def test_evaluate_notices_changed_data_and_takes_any_folder(photos, tmp_path, capsys):
    data = shutil.copytree(photos / "data", tmp_path / "data")
    shutil.rmtree(data / "test" / "<b>")
    assert (
        "--images" in command(capsys, "evaluate", photos / "run", "--data.dir", data, status=2).err
    )
    command(capsys, "evaluate", photos / "run", "--images", data / "test", "--out", tmp_path)
    rows = list(csv.DictReader((tmp_path / "per_class.csv").read_text().splitlines()))
    assert [row["examples"] == "0" for row in rows] == [True, False, False]


def test_predict_keeps_formulas_as_text_and_goes_on_past_a_bad_file(
    photos, tmp_path, capsys, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    save_image(tmp_path / "=cmd.jpg", Image.new("RGB", (300, 200)))
    (tmp_path / "bad.png").write_text("oops")
    arguments = ("predict", photos / "run", "bad.png", "=cmd.jpg")
    output = command(capsys, *arguments, "--format", "csv", status=2)
    [row] = csv.DictReader(io.StringIO(output.out))
    assert row["path"] == "'=cmd.jpg"
    assert {row["label"], row["label_2"], row["label_3"]} == {"'=1+1", *NAMES[1:]}
    assert "bad.png: not a JPEG" in output.err
    assert "=cmd.jpg" in command(capsys, *arguments, status=2).out


def test_predict_checks_its_input(run):
    classifier = fcm_jax.load(run)
    assert classifier.predict(np.zeros((0, 8, 8), np.uint8)).shape == (0, 10)
    with pytest.raises(InputError, match="uint8"):
        classifier.predict(np.zeros((1, 8, 8, 1)))
    with pytest.raises(InputError, match=r"missing\.png"):
        classifier.predict(["missing.png"])
    with pytest.raises(InputError, match="uint8"):
        classifier.predict([np.zeros((8, 8), np.uint16)])


def test_predict_takes_one_image_or_many_in_any_form(run, tmp_path):
    classifier, digits = fcm_jax.load(run), fcm_jax.load_dataset("digits").test.images[:2]
    expected, grey = classifier.predict(digits), digits[0, ..., 0]
    path = save_image(tmp_path / "a.png", grey)
    wide = np.pad(grey, [(0, 0), (3, 3)], constant_values=200)
    forms = [path, str(path), Image.open(path), grey, digits[0], wide, np.dstack([wide] * 3)]
    forms.append(np.dstack([grey] * 3 + [grey * 0 + 255]))
    for form in forms:
        assert classifier.predict(form).shape == (10,)
        np.testing.assert_allclose(classifier.predict(form), expected[0], atol=1e-5)
    together = classifier.predict([*forms, digits[1]])
    np.testing.assert_allclose(together, expected[[0] * len(forms) + [1]], atol=1e-5)
    for many in (digits[..., 0], iter(digits), np.array([str(path)] * 2)):
        assert classifier.predict(many).shape == (2, 10)
    assert classifier.predict([]).shape == (0, 10)


@pytest.mark.parametrize("stored", ["format1", "format2"])
def test_weights_with_a_zeroed_block_are_refused(stored, tmp_path):
    content = (ROOT / "tests" / "stored" / stored / "exported.safetensors").read_bytes()
    for start in range(0, len(content), 2048):
        damaged = content[:start] + bytes(4096) + content[start + 4096 :]
        (tmp_path / "model").write_bytes(damaged[: len(content)])
        with pytest.raises(InputError, match=r"damaged|not a whole"):
            fcm_jax.load(tmp_path / "model")


def test_the_checksum_covers_single_bits_and_the_card(run, tmp_path):
    content = (run / "weights.safetensors").read_bytes()
    flipped = content[:-4] + bytes([content[-4] ^ 1]) + content[-3:]
    for damaged in (flipped, content.replace(b'\\"7\\"', b'\\"1\\"')):
        (tmp_path / "model").write_bytes(damaged)
        with pytest.raises(InputError, match="checksum"):
            fcm_jax.load(tmp_path / "model")


def test_evaluate_and_gradflow_leave_other_files_alone(run, tmp_path, capsys):
    for name, file in (("evaluate", "per_class.csv"), ("gradflow", "index.html")):
        (tmp_path / file).write_text("mine")
        assert file in command(capsys, name, run, "--out", tmp_path, status=2).err
        assert (tmp_path / file).read_text() == "mine"


def test_thousands_of_classes_take_no_table_of_all_logits_or_all_confusions():
    classes, random = 6000, np.random.default_rng(0)
    labels = np.arange(classes)
    batches = (
        np.eye(100, classes, start, np.float32) * random.choice([-1, 1], (100, 1))
        for start in range(0, classes, 100)
    )
    tracemalloc.start()
    split = Split(np.zeros((classes, 1, 1, 1), np.uint8), labels)
    evaluation = Evaluation(list(map(str, labels)), split, judge(batches, labels))
    accuracy = np.mean([row["accuracy"] for row in evaluation.per_class()])
    evaluation.confusion_figure()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert 0.45 < accuracy == evaluation.score.top1 < 0.55
    assert peak < classes * classes * 4 / 3


def test_safetensors_export_is_the_whole_classifier(run, tmp_path, capsys):
    command(capsys, "export", run, "--format", "safetensors", "--out", tmp_path / "model")
    exported, original = fcm_jax.load(tmp_path / "model"), fcm_jax.load(run)
    assert exported.card == original.card
    assert_identical(exported.variables, original.variables)
    (tmp_path / "model").write_bytes((tmp_path / "model").read_bytes()[:-9])
    with pytest.raises(InputError, match="not a whole safetensors file"):
        fcm_jax.load(tmp_path / "model")


def test_a_half_export_has_half_the_size_and_loads_as_float32(tmp_path, capsys):
    command(capsys, "export", "mnist_fcm56", "--half", "--out", tmp_path / "half")
    original, halved = fcm_jax.load("mnist_fcm56"), fcm_jax.load(tmp_path / "half")
    before, after = jax.tree.leaves(original.variables), jax.tree.leaves(halved.variables)
    assert (tmp_path / "half").stat().st_size < 0.65 * sum(leaf.nbytes for leaf in before)
    for exact, rounded in zip(before, after, strict=True):
        assert rounded.dtype == np.float32
        np.testing.assert_allclose(rounded, exact, rtol=2**-11 * (exact.ndim > 1), atol=2**-25)
    with pytest.raises(InputError, match="safetensors only"):
        export(original, "stablehlo", tmp_path / "program", half=True)


def test_stored_weights_keep_their_shapes_and_types_and_what_float16_cannot_hold(run, tmp_path):
    params = {
        "scalar": np.array(0.1, np.float32),
        "large": np.full((2, 2), 1e5, np.float32),
        "narrow": np.ones((2, 2), np.float16),
        "transposed": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    }
    write_weights(tmp_path / "half", Trained(fcm_jax.load(run).card, {"params": params}), half=True)
    for name, array in read_weights(tmp_path / "half").variables["params"].items():
        np.testing.assert_array_equal(array, params[name], strict=True)


@pytest.mark.parametrize("format", ["stablehlo", "onnx"])
def test_programs_take_uint8_at_any_batch_size(run, tmp_path, capsys, format):
    if format == "onnx":
        pytest.importorskip("jax2onnx", reason="needs the onnx extra")
    command(capsys, "export", run, "--format", format, "--out", tmp_path / "model")
    content = (tmp_path / "model").read_bytes()
    images = fcm_jax.load_dataset("digits").test.images
    expected = fcm_jax.load(run).predict(images)
    for count in (1, 359):
        if format == "onnx":
            import onnxruntime

            session = onnxruntime.InferenceSession(content)
            [actual] = session.run(None, {"images": images[:count]})
            card = session.get_modelmeta().custom_metadata_map["fcm_jax"]
        else:
            exported = jax.export.deserialize(bytearray(content))
            actual, card = exported.call(images[:count]), exported.fun_name
        assert json.loads(card)["class_names"] == list("0123456789")
        np.testing.assert_allclose(actual, expected[:count], atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "fields", "size"),
    [
        ("fcm_resnet20", {"head": "lean", "head_gates": True}, 13),
        ("resnext50_32x4d", {"units": (1, 1, 1, 1), "head": "fcm"}, 40),
        ("wrn28_10", {"units": (1, 1, 1), "widths": (4, 8, 8)}, 20),
        ("densenet121", {"units": (1, 1)}, 32),
        ("inception_v3", {}, 75),
    ],
)
def test_onnx_covers_every_kind_of_layer_with_cropping_and_resizing(name, fields, size, tmp_path):
    pytest.importorskip("jax2onnx", reason="needs the onnx extra")
    import onnxruntime

    preprocessing = Preprocessing((32, 32, 1), (size, size), (0.4, 0.5, 0.6), (0.2,) * 3, 0.875)
    card = Card(name, create_model(name, **fields), preprocessing, tuple("0123456789"))
    images = np.random.default_rng(0).integers(0, 256, (3, 32, 32, 1), np.uint8)
    classifier = Classifier(card, random_variables(card.model, preprocessing(images)))
    export(classifier, "onnx", tmp_path / "model")
    [actual] = onnxruntime.InferenceSession(tmp_path / "model").run(None, {"images": images})
    np.testing.assert_allclose(actual, classifier.predict(images), atol=1e-4)
