import numpy as np
import pytest
import tensorflow as tf

from official.datasets.order import example_keys
from official.layers import augment, context, keyed


def keys(ids):
    return context.using(context.Context(tf.constant(example_keys(0, 0, np.array(ids)))))


def test_numbers_depend_on_neither_neighbours_nor_padding():
    with keys([4, 7]):
        small = keyed.uniform([3, 5])
    with keys([1, 2, 7]):
        large = keyed.uniform([6, 9])
    assert np.array_equal(small[1], large[2, :3, :5])


def test_masks_keep_the_right_share_and_are_uncorrelated_along_every_axis():
    with keys(range(64)):
        masks = np.stack([keyed.Dropout(0.3)(tf.ones([64, 64, 64]), training=True) for _ in "ab"])
    assert masks.mean() == pytest.approx(1, abs=0.005)
    assert (masks == 0).mean() == pytest.approx(0.3, abs=0.003)
    for axis in range(4):
        assert abs(np.corrcoef(masks.ravel(), np.roll(masks, 1, axis).ravel())[0, 1]) < 0.006
    # Independent entries give each example's mask a full rank, with no large singular value.
    assert np.linalg.svd(masks[0] - 1, compute_uv=False).max() < 2.2 * 8 * masks.std()


def test_dropout_is_off_in_inference_and_explains_a_missing_step():
    assert np.array_equal(keyed.Dropout(0.5)(tf.ones([2, 3])), np.ones([2, 3]))
    with pytest.raises(RuntimeError, match="outside a training step"):
        keyed.Dropout(0.5)(tf.ones([2, 3]), training=True)


def test_every_shift_and_flip_occurs():
    image = np.arange(1, 17).reshape(4, 4)
    padded = np.pad(image, 1)
    crops = [padded[y : y + 4, x : x + 4] for y in range(3) for x in range(3)]
    with keys(range(400)):
        found = augment.shift_and_flip(
            tf.constant(np.tile(image[..., None], (400, 1, 1, 1))), 1, True
        )
    expected = {view.tobytes() for crop in crops for view in (crop, crop[:, ::-1])}
    assert {one.tobytes() for one in found.numpy()} == expected
