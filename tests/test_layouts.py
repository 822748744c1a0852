"""Which folders are splits and which are classes. Listing goes by name, so the files are empty."""

from pathlib import Path

import pytest

from fcm_jax.data.listing import find_splits
from fcm_jax.errors import InputError

PETS = ["cats", "dogs"]


def make(root, *folders):
    """A trailing "/*" stands for a folder of cats and one of dogs."""
    for folder in folders:
        for name in [folder.replace("*", pet) for pet in PETS]:
            (root / name).mkdir(parents=True, exist_ok=True)
            (root / name / "1.png").touch()
    return root


def sources(root):
    """For each split, the folder that its classes are in."""
    splits = find_splits(root)
    assert all(list(classes) == PETS for classes in splits.values())
    return [
        (split, Path(classes["cats"][0]).parents[1].relative_to(root).as_posix())
        for split, classes in splits.items()
    ]


@pytest.mark.parametrize(
    ("train", "split", "other"),
    [
        ("training_set", "test", "test_set"),
        ("seg_train", "test", "seg_test"),
        ("seg_train/seg_train", "test", "seg_test/seg_test"),
        ("archive/Training Data", "validation", "archive/Validation Data"),
        ("TrainImages", "test", "TESTIMAGES"),
        ("trainset", "validation", "valset"),
        ("train2017", "validation", "val2017"),
        ("01-train", "validation", "02-dev"),
        ("training", "test", "evaluation"),
        ("train", "test", "hold_out"),
        ("train", "test", "public_test"),
        ("Train/images", "test", "Test/images"),
        ("train_set/train", "test", "test_set/test"),
    ],
)
def test_spellings_of_splits(tmp_path, train, split, other):
    make(tmp_path, f"{train}/*", f"{other}/*")
    assert sources(tmp_path) == [("train", train), (split, other)]


@pytest.mark.parametrize(
    ("splits", "left_out"),
    [
        ({"train": "seg_train/seg_train", "test": "seg_test/seg_test"}, "seg_pred/seg_pred"),
        ({"train": "seg_train"}, "seg_pred"),
        ({"train": "train"}, "test"),
        ({"train": "train"}, "test1/test1"),
        ({"train": "train", "validation": "val"}, "test/images"),
        ({"train": "train", "test": "test"}, "train_augmented/*"),
        ({"test": "test_set"}, "single_prediction"),
    ],
)
def test_what_lies_beside_the_splits_is_named_and_left_out(tmp_path, splits, left_out, capsys):
    make(tmp_path, left_out, *(f"{folder}/*" for folder in splits.values()))
    assert sources(tmp_path) == list(splits.items())
    assert str(tmp_path / left_out.partition("/")[0]) in capsys.readouterr().err


@pytest.mark.parametrize(
    "folders",
    [
        "car train",
        "car train train/steam train/diesel",
        "car/red train/steam",
        "bus car train/steam train/diesel",
        "bus/* car/* ship/* train/*",
        "bullet_train freight_train test_tube train_station",
        "car freight_train/2019 freight_train/2020",
        "invalid valid",
        "contest strain",
    ],
)
def test_classes_with_the_names_of_splits(tmp_path, folders):
    classes = sorted({folder.partition("/")[0] for folder in folders.split()})
    make(tmp_path / "flat", *folders.split())
    make(tmp_path / "split", *(f"{s}/{f}" for s in ("train", "test") for f in folders.split()))
    for layout, splits in (("flat", ["train"]), ("split", ["train", "test"])):
        found = {split: list(names) for split, names in find_splits(tmp_path / layout).items()}
        assert found == dict.fromkeys(splits, classes)


@pytest.mark.parametrize(
    ("folders", "cause"),
    [
        ("train test", "train is named like a split, but its images have no labels"),
        ("train/train test1/test1", "no labels"),
        ("train_images test_images sample", "train_images is named like a split"),
        ("seg_train seg_test/*", "seg_train is named like a split"),
        ("train/* training/* test/*", "both the train split"),
        ("train/* test_a/* test_b/*", "both the test split"),
        ("train/* unseen/*", "may be the train split, or a class beside unseen"),
        ("trainval/* test/*", "may be the test split, or a class beside trainval"),
    ],
)
def test_unlabelled_or_ambiguous_layouts_are_refused(tmp_path, folders, cause):
    with pytest.raises(InputError, match=cause):
        find_splits(make(tmp_path, *folders.split()))


@pytest.mark.parametrize("link", ["test", "train/St. Bernard", "val/birds"])
@pytest.mark.parametrize("loop", [False, True])
def test_a_broken_link_to_a_split_or_class_is_refused(tmp_path, link, loop):
    make(tmp_path, "train/*", "val/*")
    (tmp_path / link).symlink_to(tmp_path / (link if loop else "unmounted"))
    with pytest.raises(InputError, match=f"{link} is a broken link"):
        find_splits(tmp_path)


def test_a_broken_link_within_a_class_is_listed_to_be_reported(tmp_path):
    (make(tmp_path, "*") / "cats" / "more").symlink_to("unmounted")
    (tmp_path / "notes.txt").symlink_to("gone.txt")
    assert str(tmp_path / "cats" / "more") in find_splits(tmp_path)["train"]["cats"]


def test_an_empty_class_or_split_is_refused(tmp_path):
    (make(tmp_path, "train/*") / "train" / "birds").mkdir()
    (tmp_path / "train" / "birds" / "clip.mp4").touch()
    with pytest.raises(InputError, match="empty of images: birds"):
        find_splits(tmp_path)
    (make(tmp_path, "train/birds") / "test").mkdir()
    with pytest.raises(InputError, match="test has no images"):
        find_splits(tmp_path)


def test_runs_among_the_classes_are_no_class(tmp_path):
    make(tmp_path, "*", "runs/first/evaluation", "second/evaluation")
    for name in ("runs/first", "second"):
        (tmp_path / name / "config.json").write_text('{"format_version": 1, "card": {}}')
    assert sources(tmp_path) == [("train", ".")]
