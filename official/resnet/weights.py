"""Maps this model's layer names to those of ResNet in the transformers library."""

import re

__all__ = ["name_in_transformers"]

# For example "layer1.0.conv2" or "layer3.0.shortcut". Stages and convolutions count from 1.
_LAYER_IN_BLOCK = re.compile(r"layer(?P<stage>\d)\.(?P<block>\d+)\.(?:conv(?P<conv>\d)|shortcut)")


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
