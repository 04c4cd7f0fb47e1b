"""Loads pretrained weights: a whole DETR, or a ResNet for the backbone."""

import logging

import numpy as np

from official.errors import UserError
from official.resnet import weights as resnet_weights
from official.training import Facts, Pretrained

from .model import Detr
from .settings import DetrSettings

log = logging.getLogger(__name__)

CLASS_FACTS = ("category_ids", "class_names")


def find(settings: DetrSettings) -> Pretrained:
    """Finds the pretrained weights, and downloads them if need be.

    Args:
        settings: Settings in which `pretrained` is set.

    Returns:
        The weights of a DETR or of a ResNet.
    """
    return Pretrained.find(str(settings.pretrained), settings.model, "resnet")


def classes_of(source: Pretrained) -> Facts | None:
    """Reads the classes that pretrained weights detect.

    Args:
        source: From `find`.

    Returns:
        Their "category_ids" and "class_names", or None for a ResNet, which detects nothing.
    """
    if source.model == "resnet":
        return None
    if source.run:
        return source.run.data.facts
    # In the published models, the label of a class is its COCO category id.
    class_names = source.labels()
    return {"category_ids": list(range(len(class_names))), "class_names": class_names}


def load(settings: DetrSettings, network: Detr, facts: Facts) -> None:
    """Assigns the pretrained weights. Parts that they do not cover keep their random weights.

    Args:
        settings: Settings in which `pretrained` is set.
        network: The model to assign to.
        facts: The model's classes. The pretrained class head is loaded only if it has the same.
    """
    source = find(settings)
    if source.model == "resnet":
        _load_backbone(source, network)
    else:
        _load_detector(source, network, facts, settings)


def _load_backbone(source: Pretrained, network: Detr) -> None:
    variables = network.backbone.weights
    paths = [variable.path for variable in variables]
    source.assign(variables, resnet_weights.arrays(source, paths))


def _load_detector(source: Pretrained, network: Detr, facts: Facts, settings: DetrSettings) -> None:
    paths = [variable.path for variable in network.weights]
    arrays = source.arrays(paths, _name_in_transformers, which=settings.checkpoint)

    new_variables = []
    source_facts = classes_of(source) or {}
    if any(source_facts[name] != facts[name] for name in CLASS_FACTS):
        log.warning(f"{source.name} has other categories, so a new class head learns these.")
        new_variables += network.class_head.weights
        # A random head would send random gradients into the pretrained decoder.
        network.class_head.kernel.assign(np.zeros(network.class_head.kernel.shape))

    mask_head = network.mask_head
    if mask_head is not None and mask_head.weights[0].path not in arrays:
        if settings.mode != "train":
            raise UserError(
                f"{source.name} has no mask head that can be read.",
                advice="Train one, or drop --masks.",
            )
        log.warning(f"{source.name} has no mask head that can be read, so a new one is learned.")
        new_variables += mask_head.weights

    new_paths = {variable.path for variable in new_variables}
    loaded_variables = [variable for variable in network.weights if variable.path not in new_paths]
    source.assign(loaded_variables, arrays)


def _name_in_transformers(layer_path: str) -> str:
    """Returns the name that a layer has in the DETR of the transformers library."""
    if layer_path.startswith("detr/"):
        # The transformer and the heads have the same names there.
        name = layer_path.removeprefix("detr/").replace("/", ".")
        is_head = name.startswith(("class_", "bbox_"))
        return name if is_head else f"model.{name}"

    return f"model.backbone.conv_encoder.model.{resnet_weights.name_in_torchvision(layer_path)}"
