"""Loads pretrained weights: a whole DETR, or a ResNet for the backbone."""

import logging
import re

from official.errors import UserError
from official.resnet.task import name_in_transformers as name_in_resnet
from official.training.pretrained import Pretrained
from official.training.task import Facts

from .model import Detr
from .settings import DetrSettings

log = logging.getLogger("official.detr")


def find(settings: DetrSettings) -> Pretrained:
    return Pretrained.find(str(settings.pretrained), settings.model, "resnet")


def classes_of(source: Pretrained) -> Facts | None:
    if source.model == "resnet":
        return None
    if source.is_run:
        return source.config["data"]["facts"]
    names = source.labels()  # A class's index is its COCO category id.
    return {"category_ids": list(range(len(names))), "class_names": names}


def load(settings: DetrSettings, network: Detr, facts: Facts) -> None:
    source = find(settings)
    if source.model == "resnet":
        weights = network.backbone.weights
        source.assign(weights, source.arrays([w.path for w in weights], name_in_resnet))
        return
    arrays = source.arrays(
        [weight.path for weight in network.weights], _name_in_transformers, settings.checkpoint
    )
    new = []
    if classes_of(source) != facts:
        log.warning(f"{source.name} has other categories, so a new class head learns these.")
        new += network.class_head.weights
    if network.mask_head is not None and network.mask_head.weights[0].path not in arrays:
        if settings.mode != "train":
            raise UserError(
                f"{source.name} has no mask head that can be read. Train one, or drop --masks."
            )
        log.warning(f"{source.name} has no mask head that can be read, so a new one is learned.")
        new += network.mask_head.weights
    fresh = {weight.path for weight in new}
    source.assign([weight for weight in network.weights if weight.path not in fresh], arrays)


def _name_in_transformers(layer: str) -> str:
    """Our layers have their names, but for the backbone's, where a convolution holds its norm."""
    if layer.startswith("detr/"):
        name = layer.removeprefix("detr/").replace("/", ".")
        return name if name.startswith(("class_", "bbox_")) else f"model.{name}"
    name = layer.replace("stem", "conv1").replace("shortcut/norm", "downsample.1")
    name = re.sub(r"conv(\d)/norm", r"bn\1", name.replace("shortcut", "downsample.0"))
    return f"model.backbone.conv_encoder.model.{name}"
