"""The work of a step is really shared: its products are split, and no activations travel."""

import keras
import numpy as np
import pytest
from keras import layers

from official import api
from tests.fitting import own_steps
from tests.splitting.support import counting

pytestmark = pytest.mark.slow
BATCH, WORKERS = 24, 2
RNG = np.random.default_rng(0)


def classifier(inputs, features):
    model = keras.Model(inputs, layers.Dense(3, "softmax")(features))
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def convolutional():
    inputs = keras.Input([16, 16, 3])
    x = layers.RandomFlip()(layers.RandomZoom(0.1)(inputs))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same")(x))
    x = layers.MaxPooling2D()(x + layers.SeparableConv2D(4, 3, padding="same")(x))
    features = layers.Dropout(0.1)(layers.GlobalAveragePooling2D()(x))
    data = RNG.random([BATCH, 16, 16, 3]), np.zeros(BATCH)
    return classifier(inputs, features), [data], 4 * 3 * 3 * 3


def sentences(model):
    """Of two lengths, so that the second graph knows neither. Only the embedding's rows travel."""
    batches = [(RNG.integers(9, size=[BATCH, length]), np.zeros(BATCH)) for length in (10, 11)]
    return model, batches, BATCH * 11 * 2


def transformer():
    inputs = keras.Input([None], dtype="int64")
    x = layers.Dense(16)(layers.Embedding(9, 2, mask_zero=True)(inputs))
    x = x + layers.MultiHeadAttention(2, 8, dropout=0.1)(x, x, use_causal_mask=True)
    x = layers.Dense(16, "gelu")(layers.LayerNormalization()(x))
    return sentences(classifier(inputs, layers.GlobalAveragePooling1D()(x)))


def recurrent():
    inputs = keras.Input([None], dtype="int64")
    x = layers.LSTM(4, return_sequences=True)(layers.Embedding(9, 2, mask_zero=True)(inputs))
    return sentences(classifier(inputs, layers.GRU(4, recurrent_dropout=0.1)(x)))


def gan():
    return own_steps.make_gan(side=8), [(np.float32(RNG.random([BATCH, 8, 8, 1])),)], 4 * 32


@pytest.mark.parametrize("make", [convolutional, transformer, recurrent, gan])
def test_each_worker_does_its_share_of_the_multiplications(make, two):
    model, batches, most_values = make()
    with counting() as found:
        api.fit(model, (batch for batch in batches), verbose=0, **two)
    assert len(found) == len(batches)
    for counts in found:
        whole = counts.shared_multiplications + counts.repeated_multiplications
        each = counts.shared_multiplications / WORKERS + counts.repeated_multiplications
        assert 0 < each <= 1.15 * whole / WORKERS, counts
        assert counts.largest_sent <= most_values, counts
