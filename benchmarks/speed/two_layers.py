"""A model so small that its speed is that of the loop around it."""

import dataclasses
from typing import Any

from official.training.settings import Settings

INPUTS, HIDDEN, CLASSES = 784, 128, 10
EXAMPLES = 12_800


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoLayerSettings(Settings):
    """Two dense layers"""

    model = "two_layers"


def build(keras: Any) -> Any:
    """Takes Keras 3 or tf_keras."""
    hidden = keras.layers.Dense(HIDDEN, activation="relu")
    return keras.Sequential([keras.Input([INPUTS]), hidden, keras.layers.Dense(CLASSES)])


def load_task() -> Any:
    import keras
    import numpy as np

    from official.datasets.source import ArraySource, Batch
    from official.training import classification
    from official.training.task import Data, Facts, Outputs, Task

    class TwoLayerTask(Task[TwoLayerSettings]):
        @classmethod
        def load_data(cls, settings: TwoLayerSettings, known: Facts | None) -> Data:
            features = np.random.default_rng(0).random([EXAMPLES, INPUTS], np.float32)
            source = ArraySource(features=features, label=np.arange(EXAMPLES) % CLASSES)
            return Data(source, description="noise")

        def build_model(self) -> keras.Model:
            return build(keras)

        def forward(self, batch: Batch, training: bool) -> Outputs:
            return classification.outputs(self.model(batch["features"]), batch["label"])

    return TwoLayerTask
