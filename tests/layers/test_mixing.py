"""Mixup, CutMix and RandAugment."""

import numpy as np
import pytest
import scipy.stats
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageEnhance, ImageOps

from official.datasets.order import example_keys
from official.layers import context, mixing, rand_augment


def in_micro_batch(ids, group_size=2, max_examples=None):
    keys = tf.constant(example_keys(0, 0, np.array(ids)))
    return context.using(context.Context(keys, group_size, max_examples or len(ids)))


def mix(ids, count, group_size, max_examples, mixup, cutmix):
    """Example i is an image of the value i, of class i."""
    images = np.broadcast_to(np.float32(ids)[:, None, None, None], [len(ids), 12, 9, 1])
    with in_micro_batch(ids, group_size, max_examples):
        mixed = mixing.mix(tf.constant(images), tf.one_hot(ids, count), mixup, cutmix)
    return [part.numpy() for part in mixed]


@settings(max_examples=25)
@given(
    st.integers(1, 14),
    st.integers(2, 5),
    st.integers(1, 3),
    st.sampled_from([(1, 0), (0, 1), (0.3, 2)]),
)
def test_mixing_is_the_same_however_the_batch_is_cut(count, group_size, groups, alphas):
    ids, size = list(range(count)), groups * group_size
    images, targets = mix(ids, count, group_size, count, *alphas)
    pieces = [
        mix(ids[start : start + size], count, group_size, size, *alphas) for start in ids[::size]
    ]
    np.testing.assert_array_equal(np.concatenate([piece[0] for piece in pieces]), images)
    np.testing.assert_array_equal(np.concatenate([piece[1] for piece in pieces]), targets)

    # The targets say what the image is made of, and at least half is its own.
    np.testing.assert_allclose(images.mean(axis=(1, 2, 3)), targets @ ids, atol=1e-4)
    np.testing.assert_allclose(targets.sum(axis=1), 1, atol=1e-6)
    assert (targets.diagonal() >= 0.5).all()


def test_blends_follow_the_beta_distribution_and_boxes_are_whole():
    ids = list(range(2000))
    _, targets = mix(ids, 2000, 2, 2000, mixup=0.7, cutmix=0)
    shares = targets[ids, np.array(ids) ^ 1]
    assert scipy.stats.kstest(shares, lambda x: 2 * scipy.stats.beta.cdf(x, 0.7, 0.7)).pvalue > 0.01

    images, _ = mix(ids[:50], 50, 2, 50, mixup=0, cutmix=1)
    pasted = images[..., 0] != np.arange(50)[:, None, None]
    assert pasted.mean() > 0.1
    np.testing.assert_array_equal(
        pasted, pasted.any(1, keepdims=True) & pasted.any(2, keepdims=True)
    )


PHOTO = Image.fromarray(np.random.RandomState(0).randint(40, 200, (4, 5, 3), np.uint8)).resize(
    (41, 33)
)


@pytest.mark.parametrize(
    ("change", "in_pillow"),
    [
        ("none", lambda image: image),
        ("rotate", lambda image: image.rotate(15, fillcolor=(128,) * 3)),
        ("move_x", lambda image: image.rotate(0, translate=(-9, 0), fillcolor=(128,) * 3)),
        ("move_y", lambda image: image.rotate(0, translate=(0, -7), fillcolor=(128,) * 3)),
        ("autocontrast", ImageOps.autocontrast),
        ("brightness", lambda image: ImageEnhance.Brightness(image).enhance(1.45)),
        ("contrast", lambda image: ImageEnhance.Contrast(image).enhance(1.45)),
        ("saturation", lambda image: ImageEnhance.Color(image).enhance(1.45)),
        ("posterize", lambda image: ImageOps.posterize(image, 6)),
        ("solarize", lambda image: ImageOps.solarize(image, 128)),
    ],
)
def test_each_change_is_pillows(change, in_pillow):
    strengths = {
        name: tf.fill([1, 1, 1, 1], 0.5 * (name == change)) for name in rand_augment._CHANGES
    }
    pixels = tf.constant(np.float32(PHOTO)[None])
    changed = rand_augment._warp(rand_augment._recolour(pixels, strengths), strengths)
    assert np.abs(changed[0] - np.float32(in_pillow(PHOTO))).mean() < 0.7


def test_an_examples_changes_do_not_depend_on_its_neighbours():
    def changed(ids):
        with in_micro_batch(ids):
            pixels = tf.constant(np.float32([PHOTO] * len(ids)))
            return rand_augment.rand_augment(pixels, 0.3).numpy()

    together = changed(range(20))
    np.testing.assert_array_equal(changed([7, 3]), together[[7, 3]])
    assert len(np.unique(together, axis=0)) >= 15
