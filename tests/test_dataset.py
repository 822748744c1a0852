import jax
import numpy as np
import pytest

from fcm_jax import Dataset
from fcm_jax.data import Preprocessing, Split, augment
from fcm_jax.errors import InputError

IMAGES, LABELS = np.zeros((10, 5, 5, 3), np.uint8), np.arange(10) % 2
KEY = jax.random.key(0)


def test_a_hold_out_is_stratified_seeded_and_disjoint():
    split = Split(np.arange(131).reshape(-1, 1, 1, 1), np.repeat([0, 1, 2], [100, 30, 1]))
    rest, held = split.hold_out(26, seed=0)
    assert np.bincount(held.labels).tolist() == [20, 6]
    assert sorted([*rest.images.flat, *held.images.flat]) == list(range(131))
    assert held.checksum() == split.hold_out(26, seed=0)[1].checksum()
    assert held.checksum() != split.hold_out(26, seed=1)[1].checksum()


@pytest.mark.parametrize(
    ("train", "test", "message"),
    [
        ((IMAGES / 255, LABELS), None, "must be uint8"),
        ((IMAGES.transpose(0, 3, 1, 2), LABELS), None, "channels-first"),
        ((IMAGES, LABELS - 1), None, "one integer from 0"),
        ((IMAGES, np.eye(2)[LABELS]), None, "one integer from 0"),
        ((IMAGES, LABELS * 10**9), None, "class numbers"),
        ((IMAGES, LABELS + 1), None, "must start at 0, but the lowest is 1"),
        ((IMAGES, LABELS), None, "no class has two different images"),
        ((IMAGES, LABELS[:9]), None, "10 images but 9 labels"),
        ((IMAGES, LABELS * 0), None, "two classes"),
        ((IMAGES, LABELS), (IMAGES, LABELS * 2), "example 1 of the test split has label 2"),
        ((IMAGES, LABELS), (IMAGES[:0], LABELS[:0]), "test split is empty"),
        ((IMAGES, LABELS), (IMAGES[:, :4], LABELS), "test images have shape"),
    ],
)
def test_bad_arrays_are_explained(train, test, message):
    with pytest.raises(InputError, match=message):
        Dataset.from_arrays(train, test)


def test_shift_reaches_every_offset_up_to_four_pixels():
    images = np.zeros((2000, 32, 32, 1), np.uint8)
    images[:, 16, 16] = 1
    _, rows, columns, _ = np.nonzero(np.asarray(augment.shift(KEY, images)))
    assert set(zip(rows - 16, columns - 16, strict=True)) == {
        (y, x) for y in range(-4, 5) for x in range(-4, 5)
    }


def test_flips():
    images = np.tile(np.array([0, 255], np.uint8).reshape(1, 1, 2, 1), (400, 1, 1, 1))
    preprocessing, bits = Preprocessing((1, 2, 1), (1, 2), (0.0,), (1.0,)), np.arange(400) < 10

    def flipped(kind):
        return (
            np.asarray(augment.Augmentation(preprocessing, "none", kind)(KEY, images, bits))[
                :, 0, 0, 0
            ]
            > 0
        )

    assert not flipped("none").any()
    assert 160 < flipped("random").sum() < 240
    np.testing.assert_array_equal(flipped("alternate"), bits)


def test_a_resized_crop_stays_inside_the_image():
    ramp = np.broadcast_to(
        np.arange(100, 164, dtype=np.uint8).reshape(1, 1, 64, 1), (200, 64, 64, 1)
    )
    crops = np.asarray(augment.resized_crop(KEY, ramp, (32, 32)))
    assert crops.min() > 99.9
    widths = np.ptp(crops, axis=(1, 2, 3)) / 63
    assert 0.4 < widths.min() < 0.55
    assert widths.max() > 0.95


def test_cutout_blanks_one_square():
    blanked = (np.asarray(augment.cut_out(KEY, np.ones((200, 16, 16, 1)), 6)) == 0).sum((1, 2, 3))
    assert blanked.max() == 36
    assert blanked.min() >= 9
