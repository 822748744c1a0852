import sys
import unicodedata

import numpy as np
import pytest
from helpers import save_image
from PIL import Image

from fcm_jax import load_dataset
from fcm_jax.config import DataConfig
from fcm_jax.data import decoded
from fcm_jax.errors import InputError


def fill(root, **shades):
    """Each folder gets five images of its one shade, which differ in their last pixel."""
    for folder, shade in shades.items():
        for number in range(5):
            pixels = np.full((6, 6, 3), shade, np.uint8)
            pixels[-1, -1] += number
            save_image(root / folder / f"{number}.png", pixels)


def load(root, **options):
    return load_dataset(DataConfig("folder", root, **options))


def shades(dataset, split):
    images = split.images[:]
    return {
        dataset.class_names[label]: int(image[0, 0, 0])
        for image, label in zip(images, split.labels, strict=True)
    }


def test_one_class_map_serves_every_split(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café, 猫")
    fill(tmp_path / "Train", **{"ant": 1, "bee": 2, "café, 猫": 3})
    fill(tmp_path / "valid", **{decomposed: 30})
    dataset = load(tmp_path)
    assert shades(dataset, dataset.train) == {"ant": 1, "bee": 2, "café, 猫": 3}
    assert (dataset.test.labels.tolist(), dataset.validation) == ([2] * 5, None)

    fill(tmp_path / "test", bee=20)
    dataset = load(tmp_path)
    assert shades(dataset, dataset.validation) == {"café, 猫": 30}
    assert shades(dataset, dataset.test) == {"bee": 20}

    fill(tmp_path / "test", dog=4)
    with pytest.raises(InputError, match="not in the training split: dog"):
        load(tmp_path)


def test_an_unsplit_folder_with_clutter_and_a_class_called_train(tmp_path):
    root = tmp_path / "vehicles"
    fill(
        root, **{"car": 1, "train": 2, ".ipynb_checkpoints": 9, "__MACOSX/car": 9, "car/.hidden": 9}
    )
    for name in ("Thumbs.db", "._0.png", "notes.txt"):
        (root / "car" / name).write_bytes(b"not an image")
    (root / "car" / "4.png").rename(root / "car" / "no extension")
    (root / "car" / "loop").symlink_to(root / "car")
    for dataset in (load(root), load(tmp_path)):
        assert len(dataset.train) + len(dataset.test) == 10
        assert shades(dataset, dataset.test) == {"car": 1, "train": 2}


def test_unreadable_files_are_all_listed_and_skipped_only_on_request(tmp_path):
    fill(tmp_path, a=1, b=2)
    (tmp_path / "a" / "0.png").write_bytes(b"")
    (tmp_path / "b" / "IMG_1.HEIC").write_bytes(b"\0\0\0\x18ftypheic")
    for _ in range(2):  # The second time from the cache.
        with pytest.raises(InputError, match=r"(?s)0\.png.*IMG_1\.HEIC.*--data.skip-unreadable"):
            load(tmp_path)
    dataset = load(tmp_path, skip_unreadable=True)
    assert len(dataset.train) + len(dataset.test) == 9
    assert dataset.train.images[:].min() == dataset.test.images[:].min() == 1


def test_decoding_is_reused_until_a_file_changes(tmp_path, monkeypatch):
    fill(tmp_path, a=1, b=2)
    checksums = load(tmp_path).checksums()
    with monkeypatch.context() as patch:
        patch.delattr(decoded, "open_picture")
        assert load(tmp_path).checksums() == checksums
    fill(tmp_path, a=7)
    dataset = load(tmp_path)
    assert shades(dataset, dataset.train) == {"a": 7, "b": 2}


@pytest.mark.parametrize(("size", "side", "crop"), [(None, 64, 1), (32, 32, 1), (112, 128, 0.875)])
def test_photos_of_mixed_shapes(tmp_path, size, side, crop):
    for number in range(6):
        save_image(
            tmp_path / "ab"[number % 2] / f"{number}.jpg", Image.new("RGB", (150 + number, 200))
        )
    dataset = load(tmp_path, image_size=size)
    assert (dataset.train.images.shape[1:], dataset.crop_fraction) == ((side, side, 3), crop)


def test_a_folder_without_classes_is_explained(tmp_path):
    fill(tmp_path, loose=1)
    with pytest.raises(InputError, match="no images in class folders"):
        load(tmp_path / "loose")


@pytest.mark.parametrize("file_format", ["array_record", "parquet"])
def test_a_locally_built_tfds_set(tmp_path, file_format, monkeypatch):
    tfds = pytest.importorskip("tensorflow_datasets")
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True

    class Shades(tfds.core.GeneratorBasedBuilder):
        name = f"shades_{file_format}"
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = {
                "photo": tfds.features.Image(shape=(None, None, 3)),
                "kind": tfds.features.ClassLabel(names=["dark", "light"]),
            }
            return tfds.core.DatasetInfo(
                builder=self, features=tfds.features.FeaturesDict(features)
            )

        def _split_generators(self, _):
            labels = {"train": [0, 1] * 4, "validation": [1, 1], "test": [-1] * 3}
            return {split: self._generate_examples(values) for split, values in labels.items()}

        def _generate_examples(self, labels):
            for key, label in enumerate(labels):
                yield (
                    key,
                    {"photo": Image.new("RGB", (6, 6), (200 * abs(label),) * 3), "kind": label},
                )

    if file_format == "parquet":  # As on Windows.
        monkeypatch.setitem(sys.modules, "array_record", None)
    dataset = load_dataset(DataConfig(f"tfds:{Shades.name}", tmp_path))
    assert shades(dataset, dataset.train) == {"dark": 0, "light": 200}
    assert dataset.test.labels.tolist() == [1, 1]
    assert any(tmp_path.rglob(f"*-train.{file_format}-*"))
    with pytest.raises(InputError, match="no data set no_such_set"):
        load_dataset(DataConfig("tfds:no_such_set", tmp_path))
