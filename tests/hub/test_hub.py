"""keras-hub's tasks train as under Keras. `make test-hub` installs what they need."""

import keras
import numpy as np
import pytest

from official import api
from tests.fitting.conftest import staying  # noqa: F401
from tests.fitting.test_against_keras import assert_close, outcome

keras_hub = pytest.importorskip("keras_hub")
models = keras_hub.models
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("staying")]

TEXTS = ["the cat sat", "a dog", "the dog sat a cat", "cat", "a cat sat", "dog sat", "the cat"]
LABELS = np.array([0, 1, 1, 0, 0, 1, 0])


def text_classifier():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "a", "dog"]
    preprocessor = models.BertTextClassifierPreprocessor(models.BertTokenizer(words), 8)
    backbone = models.BertBackbone(len(words), 1, 2, 8, 16, max_sequence_length=8)
    model = models.BertTextClassifier(backbone, 2, preprocessor)
    return model, {"x": TEXTS, "y": LABELS, "validation_data": (TEXTS[:3], LABELS[:3])}


def language_model_with_lora():
    pieces = ["!", "<|endoftext|>", "Ġ", *"acdeghost", "at"]
    tokenizer = models.GPT2Tokenizer({piece: n for n, piece in enumerate(pieces)}, ["a t"])
    backbone = models.GPT2Backbone(len(pieces), 1, 2, 8, 16, max_sequence_length=8)
    backbone.enable_lora(2)
    return models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, 8)), {
        "x": TEXTS
    }


def image_classifier():
    backbone = models.ResNetBackbone(
        [64], [3], [64], [1], [1], "basic_block", image_shape=(8, 8, 3)
    )
    converter = keras_hub.layers.ResNetImageConverter(image_size=(8, 8), scale=1 / 255)
    preprocessor = models.ResNetImageClassifierPreprocessor(converter)
    model = models.ResNetImageClassifier(backbone, 2, preprocessor)
    return model, {"x": np.random.default_rng(0).uniform(0, 255, [7, 20, 20, 3]), "y": LABELS}


@pytest.mark.parametrize("make", [text_classifier, language_model_with_lora, image_classifier])
def test_a_task_with_its_preprocessor_trains_and_predicts_as_under_keras(make):
    def train(fit):
        keras.utils.set_random_seed(0)
        model, data = make()
        model.compile(optimizer=keras.optimizers.SGD(0.01))
        history = fit(model, **data, batch_size=4, epochs=2, verbose=0)
        return model, data["x"], outcome(model, history)

    model, x, ours = train(lambda model, **given: api.fit(model, **given, num_workers=2))
    assert_close(ours, train(lambda model, **given: model.fit(**given))[2])
    predictions = api.predict(model, x, verbose=0, num_workers=2)
    np.testing.assert_allclose(predictions, model.predict(x, verbose=0), atol=1e-4)
