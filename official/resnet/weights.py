"""Loads published ResNets: those of the transformers library, and those of timm."""

import re
from collections.abc import Iterable

import numpy as np

from official.training import Pretrained

__all__ = ["arrays", "name_in_torchvision", "name_in_transformers"]

# For example "layer1.0.conv2" or "layer3.0.shortcut". Stages and convolutions count from 1.
_LAYER_IN_BLOCK = re.compile(r"layer(?P<stage>\d)\.(?P<block>\d+)\.(?:conv(?P<conv>\d)|shortcut)")


def arrays(source: Pretrained, paths: Iterable[str], which: str = "last") -> dict[str, np.ndarray]:
    """Returns a pretrained ResNet's array for each of these variable paths that it has.

    Args:
        source: Published weights, or a run.
        paths: Keras's paths, such as "layer1.0.conv2/kernel".
        which: A run's "last" or "best" checkpoint.
    """
    their_name = name_in_torchvision if source.is_timm else name_in_transformers
    return source.arrays(paths, their_name, which)


def name_in_torchvision(layer: str) -> str:
    """Translates the path of a layer to the name that torchvision and timm have for it.

    Args:
        layer: A path such as "head", "stem", "layer1.0.conv2" or "layer1.0.conv2/norm".

    Returns:
        The module's name, such as "layer1.0.bn2".
    """
    if layer == "head":
        return "fc"
    name = layer.replace("stem", "conv1")
    name = name.replace("shortcut/norm", "downsample.1")
    name = name.replace("shortcut", "downsample.0")
    return re.sub(r"conv(\d)/norm", r"bn\1", name)


def name_in_transformers(layer: str) -> str:
    """Translates the path of a layer, for loading published weights.

    Args:
        layer: A path such as "head", "stem", "layer1.0.conv2" or "layer1.0.conv2/norm".

    Returns:
        The module's name, such as "resnet.encoder.stages.0.layers.0.layer.1.normalization".
    """
    if layer == "head":
        return "classifier.1"
    module = "normalization" if layer.endswith("/norm") else "convolution"
    match = _LAYER_IN_BLOCK.match(layer)
    if match is None:  # The stem is the only other layer outside the blocks.
        return f"resnet.embedder.embedder.{module}"

    stage_index = int(match["stage"]) - 1
    block = f"resnet.encoder.stages.{stage_index}.layers.{match['block']}"
    if match["conv"] is None:
        return f"{block}.shortcut.{module}"
    conv_index = int(match["conv"]) - 1
    return f"{block}.layer.{conv_index}.{module}"
