"""Labels from a CSV file give the data set that class folders would."""

import csv
import io

import numpy as np
import pytest
from helpers import save_image
from hypothesis import given
from hypothesis import strategies as st

from fcm_jax import load_dataset
from fcm_jax.config import DataConfig
from fcm_jax.data.labels import find_labelled
from fcm_jax.errors import InputError

LABELS = {"001.png": "café", "002.png": "dog, big", "Müller 3.PNG": "café", "x.y.png": "dog, big"}


def write_images(folder, names):
    for number, name in enumerate(names):
        save_image(folder / name, np.full((4, 4, 3), number, np.uint8), format="PNG")
    return folder


def read(folder, text, encoding="utf-8", **settings):
    (table := folder.parent / "labels.csv").write_bytes(text.encode(encoding))
    splits = find_labelled(folder, DataConfig("folder", folder, labels=table, **settings))
    return {
        path.removeprefix(f"{folder}/"): label if split == "train" else (label, split)
        for split, classes in splits.items()
        for label, paths in classes.items()
        for path in paths
    }


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_images(tmp_path_factory.mktemp("labels") / "photos", LABELS)


@given(
    separator=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    title=st.sampled_from([[], [["My photos; 2024, March"]], [["Exported", "today"], ["", ""]]]),
    header=st.sampled_from([["file_name", "label"], ["Image ID", " CLASS "], ["Datei", "Tier"]]),
    spell=st.sampled_from(
        [
            str,
            str.upper,
            lambda name: name.replace(" ", "\N{NO-BREAK SPACE}"),
            lambda name: name.rpartition(".")[0],
            lambda name: name.rpartition(".")[0].lstrip("0"),
            lambda name: f".\\photos\\{name} ",
        ]
    ),
    swapped=st.booleans(),
    padded=st.booleans(),
)
def test_a_table_as_spreadsheets_save_it(
    photos, separator, encoding, line_end, title, header, spell, swapped, padded
):
    rows = [header, *([spell(name), label] for name, label in LABELS.items())]
    rows = [*title, *(row[::-1] if swapped else row for row in rows)]
    if padded:
        rows = [[*row, ""] for row in (*rows[:-1], ["", ""], [], rows[-1])]
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_end).writerows(rows)
    assert read(photos, text.getvalue(), encoding) == LABELS


@pytest.mark.parametrize(
    "text",
    [
        "0.png,cat\n1.png,dog\n",
        "sep=;\nid;label\n0;cat\n1;dog\n1;dog\n",
        ",id,breed\n0,1,dog\n1,0,cat\n",
        "file,width,class_id,class_name\n0,4,7,cat\n1,4,3,dog\n",
        'name, "label"\n0, "cat"\n1, dog\n1.png,Dog\n0,cat\n',
    ],
    ids=["no header", "Excel's hint", "pandas' index", "numbers beside names", "Dog"],
)
def test_columns_are_found(text, tmp_path):
    folder = write_images(tmp_path / "photos", ["0.png", "1.png"])
    assert read(folder, text) == {"0.png": "cat", "1.png": "dog"}


def test_numbered_classes_and_single_letters_stay_what_they_are(tmp_path):
    folder = write_images(tmp_path / "photos", ["0.png", "1.png"])
    assert read(folder, "id,label\n0,1\n1,0\n") == {"0.png": "1", "1.png": "0"}
    assert read(folder, "id,label\n0,A\n1,a\n") == {"0.png": "A", "1.png": "a"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("id,colour,shape\n0,red,round\n1,red,flat\n", "'colour', 'shape'.*--data.label-column"),
        ("id,label,class\n0,a,c\n1,b,c\n", "'label', 'class'"),
        ("id,label\n0,cat\n0.png,dog\n", "'cat'.* line 2 .*'dog'.* line 3"),
        ("id,label\n0,cat\n2,dog\n", r"'2' in line 3.*2\.jpg or .*2\.png"),
        ("id,label\n9,cat\n0,cat\n", "'9' in line 2.*--data.skip-unreadable"),
        ("9,cat\n0,cat\n", "'9' in line 1"),
        ("9.png,cat\n0.png,cat\n", "'9.png' in line 1"),
        ("id,label\n7,cat\n", "no cell .* names an image"),
        ("id\n0\n1\n", "no column of labels"),
        ("id,label\n0,cat\n1,dog, big\n", "line 3 .* more cells"),
        ('id,label\n0,"cat\n1,dog\n', "not a CSV file"),
        ("a,b\n0,1\n1,0\n", "columns 1 and 2 .* both name images"),
        ("id,label,split\n0,cat,train\n1,dog,trian\n", "'trian'"),
        ("PK\x03\x04\0\0\0", "save it as CSV"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        read(write_images(tmp_path / "photos", ["0.png", "1.png", "2.png", "2.jpg"]), text)


def test_options_settle_what_is_ambiguous_or_missing(tmp_path, capsys):
    folder = write_images(tmp_path / "photos", ["0.png", "1.png", "2.png"])
    text = "id,colour,Shape\n0,red,round\n1,red,flat\n2,red,\n3,red,flat\n"
    found = read(folder, text, label_column="shape", skip_unreadable=True)
    assert found == {"0.png": "round", "1.png": "flat"}
    warnings = capsys.readouterr().err
    assert "'3' in line 5" in warnings
    assert "1 images have no label" in warnings


def test_splits_come_from_a_column_or_from_folders(tmp_path):
    folder = write_images(tmp_path / "photos", ["train/a.png", "test/b.png", "lab_test/c.png"])
    found = read(folder, "id,label\na,cat\nb,cat\nc,dog\n")
    assert found == {"train/a.png": "cat", "test/b.png": ("cat", "test"), "lab_test/c.png": "dog"}
    found = read(folder, "id,animal,Set\na,cat,Val\nb,cat,training\nTotal: 2,,\n")
    assert found == {"train/a.png": ("cat", "validation"), "test/b.png": "cat"}


def test_metadata_files_give_the_data_set_of_class_folders(tmp_path):
    for split, names in (("train", "abcd"), ("test", "ef")):
        labels = {f"{name}.png": ("dog", "cat")[ord(name) % 2] for name in names}
        write_images(tmp_path / "folders" / split, [f"{y}/{x}" for x, y in labels.items()])
        write_images(tmp_path / "flat" / split, labels)
        rows = "".join(f"{name},{label}\n" for name, label in reversed(labels.items()))
        (tmp_path / "flat" / split / "metadata.csv").write_text(f"file_name,label\n{rows}")
    (tmp_path / "folders" / "metadata.csv").write_text("file_name,caption\na.png,one\nb.png,two\n")
    flat, folders = (load_dataset(DataConfig("folder", tmp_path / x)) for x in ("flat", "folders"))
    assert (flat.class_names, flat.checksums()) == (("cat", "dog"), folders.checksums())


def test_a_table_with_another_name_is_pointed_out(tmp_path):
    (write_images(tmp_path, ["a.png"]) / "train.csv").write_text("id,label\na,cat\n")
    with pytest.raises(InputError, match=r"train\.csv has the labels, give it as --data\.labels"):
        load_dataset(DataConfig("folder", tmp_path))
