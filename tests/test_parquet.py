import fnmatch
import io
import json
import shutil
from unittest import mock

import huggingface_hub
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fcm_jax import load_dataset
from fcm_jax.config import DataConfig
from fcm_jax.errors import FcmError, InputError

NAMES = ["zebra", "ant"]


def png(level):
    Image.new("RGB", (4, 4), (level, 0, 0)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def shard(path, levels, names=NAMES, **columns):
    """As the `datasets` library writes it."""
    images = [{"bytes": png(level), "path": None} for level in levels]
    features = {name: {"names": names, "_type": "ClassLabel"} for name in columns if names}
    described = {"info": {"features": {"image": {"_type": "Image"}, **features}}}
    table = pa.table({"image": images, **columns}, metadata={"huggingface": json.dumps(described)})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path)


def load(folder, **settings):
    return load_dataset(DataConfig("folder", folder, **settings))


@pytest.mark.parametrize(
    "names",
    [
        (
            "data/train-00000-of-00002-ab12",
            "data/train-00001-of-00002-cd34",
            "data/test-00000-of-00001",
        ),
        ("default/train/0000", "default/train/0001", "default/test/0000"),
    ],
)
def test_shards_keep_their_order_labels_and_names(names, tmp_path):
    for name, levels, labels in zip(names, ([1, 2], [3], [4]), ([1, 0], [1], [0]), strict=True):
        shard(tmp_path / f"{name}.parquet", levels, label=labels)
    dataset = load(tmp_path)
    assert dataset.class_names == ("zebra", "ant")
    assert dataset.train.images[:][:, 0, 0, 0].tolist() == [1, 2, 3]
    assert (dataset.train.labels.tolist(), dataset.test.labels.tolist()) == ([1, 0, 1], [0])
    assert dataset.test.paths[0] == f"{tmp_path / names[2]}.parquet#0"


def test_labels_as_text_and_a_test_split_without_any(tmp_path, capsys):
    shard(tmp_path / "train.parquet", [1, 2], None, label=["dog", "cat"], caption=["a", "b"])
    shard(tmp_path / "validation.parquet", [3], None, label=["dog"])
    shard(tmp_path / "test.parquet", [4], None)
    dataset = load(tmp_path)
    assert (dataset.class_names, dataset.test.labels.tolist()) == (("cat", "dog"), [1])
    assert "test images" in capsys.readouterr().err


def test_what_is_ambiguous_or_damaged_is_named(tmp_path):
    train = tmp_path / "a" / "train-00000-of-00001.parquet"
    shard(train, range(8), fine=[0, 1] * 4, coarse=[0] * 8)
    with pytest.raises(InputError, match=r"'fine', 'coarse'.*--data\.label-column"):
        load(tmp_path)
    assert np.unique(load(tmp_path, label_column="fine").train.labels).tolist() == [0, 1]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with pytest.raises(InputError, match="subsets a, b"):
        load(tmp_path)
    pq.write_table(pa.table({"image": [{"bytes": None, "path": "a.jpg"}], "label": [0]}), train)
    with pytest.raises(InputError, match=r"only paths such as 'a\.jpg'"):
        load(tmp_path / "a")
    train.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(InputError, match="git lfs pull"):
        load(tmp_path / "a")
    train.rename(train.with_name("train-00000-of-00003.parquet"))
    with pytest.raises(InputError, match="1 of the 3 shards"):
        load(tmp_path / "a")


def test_a_set_by_name_fetches_only_its_subset_and_then_needs_no_network(tmp_path):
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    for subset in ("small", "large"):
        shard(remote / subset / "train" / "0000.parquet", range(8), label=[0, 1] * 4)
    converted = [path.relative_to(remote).as_posix() for path in remote.rglob("*.parquet")]

    def snapshot(repository, *, revision, allow_patterns=(), **_):
        for name in (name for p in allow_patterns for name in fnmatch.filter(converted, p)):
            shutil.copytree((remote / name).parent, (cache / revision / name).parent)
        if not (cache / revision).exists():
            raise FileNotFoundError
        return str(cache / revision)

    with (
        mock.patch.object(huggingface_hub, "list_repo_files", autospec=True) as listing,
        mock.patch.object(
            huggingface_hub, "snapshot_download", autospec=True, side_effect=snapshot
        ),
    ):
        listing.side_effect = ConnectionError("no route")
        with pytest.raises(FcmError, match="could not download hf:me/set: no route"):
            load_dataset("hf:me/set")
        listing.side_effect = lambda _, revision, **__: converted if "parquet" in revision else []
        with pytest.raises(InputError, match="subsets large, small"):
            load_dataset("hf:me/set")
        checksums = load_dataset("hf:me/set:small").checksums()
        assert [path.parts[-3] for path in cache.rglob("*.parquet")] == ["small"]
        listing.side_effect = ConnectionError("no route")
        assert load_dataset("hf:me/set:small").checksums() == checksums
