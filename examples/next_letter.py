"""Predicts the next letter of a line of text: `python -m examples.next_letter --num_gpus 2`."""

import dataclasses
from collections.abc import Mapping
from pydoc_data.topics import topics
from typing import Any

from official import api  # Before Keras, it loads TensorFlow without its banners.

# isort: split
import keras
import numpy as np
import tensorflow as tf

from official.datasets import ArraySource, folders, text
from official.layers import Dropout
from official.training import Batch, Data, Facts, Outputs, Settings, Task, fixed_flag, flag

LENGTH = 80  # Longer lines are cut, and shorter ones padded with zeros.


@dataclasses.dataclass(frozen=True, kw_only=True)
class LetterSettings(Settings):
    """Next letter (--data_dir is a text file)"""

    model = "next_letter"

    width: int = fixed_flag(128, "The size of the embedding and of the hidden layer.", least=1)
    dropout: float = flag(0.1, "The rate of dropout before the last layer.", least=0, below=1)

    batch_size: int = 64
    train_epochs: int = 5
    learning_rate: float = 5e-3


class LetterTask(Task[LetterSettings]):
    monitor = "accuracy"

    @classmethod
    def load_data(cls, settings: LetterSettings, known: Facts | None) -> Data:
        path = settings.data_dir
        content = text.read_text(folders.existing(path)) if path else "\n".join(topics.values())
        lines = dict.fromkeys(line.strip().encode() for line in content.splitlines())
        letters = np.array([line for line in lines if len(line) > 1], f"S{LENGTH}")
        source = ArraySource(letters=letters.view(np.uint8).reshape(-1, LENGTH))
        data = Data(source, source, path or "Python's language reference")
        return data.hold_out(np.arange(0, len(source), 10), "every tenth of the lines")

    def build_model(self) -> keras.Model:
        width = self.settings.width
        return keras.Sequential(
            [
                keras.Input([None], dtype="int32"),
                keras.layers.Embedding(256, width),
                keras.layers.Conv1D(width, 5, padding="causal", activation="relu"),
                Dropout(self.settings.dropout),  # Its mask follows the example, not the replica.
                keras.layers.Dense(256, dtype="float32"),
            ]
        )

    def forward(self, batch: Batch, training: bool) -> Outputs:
        letters = tf.cast(batch["letters"], tf.int32)
        logits, following = self.model(letters[:, :-1], training=training), letters[:, 1:]
        is_real = following != 0
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(following, logits)
        is_right = is_real & (tf.argmax(logits, -1, tf.int32) == following)
        return Outputs(  # Sums, never means.
            losses={"letter": tf.where(is_real, losses, 0)},
            metrics={
                "right": tf.math.count_nonzero(is_right),
                "all": tf.math.count_nonzero(is_real),
            },
        )

    def normalizers(self, batch: Batch) -> Mapping[str, tf.Tensor]:
        """The loss is divided by the real letters of the whole global batch."""
        return {"letter": tf.math.count_nonzero(batch["letters"][:, 1:], axis=1)}

    def summarize(
        self, metrics: Mapping[str, np.ndarray], examples: int, records: Mapping[str, np.ndarray]
    ) -> dict[str, Any]:
        return {"accuracy": float(metrics["right"] / metrics["all"])}


if __name__ == "__main__":
    api.main(LetterTask)
