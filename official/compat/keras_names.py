"""The names under which `.keras` files of 0.2.0 hold the models' own layers."""

import importlib
from typing import Any

import keras


def register() -> None:
    """Lets Keras load such a file. It imports the model's layers only then."""
    for name in ("official>ConvNorm", "official>_DepthToSpace"):
        keras.saving.get_custom_objects().setdefault(name, _layer_by_config(name))


def _layer_by_config(registered_name: str) -> type:
    class_name = registered_name.partition(">")[2]

    class StoredLayer(keras.layers.Layer):
        @classmethod
        def from_config(cls, config: dict[str, Any]) -> keras.Layer:
            # ResNet and the U-Net both had a `ConvNorm`, and only ResNet's has a size.
            model = "resnet" if "size" in config else "unet"
            module = importlib.import_module(f"official.{model}.model")
            return getattr(module, class_name).from_config(config)

    return StoredLayer
