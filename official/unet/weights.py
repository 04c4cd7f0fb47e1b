"""Loads pretrained weights: a ResNet for the encoder, or a whole U-Net from another run."""

import logging

import keras
import numpy as np

from official.resnet import weights as resnet_weights
from official.training import Facts, Pretrained

from . import model
from .settings import UNetSettings

log = logging.getLogger(__name__)

_FIRST_KERNELS = ("stem/kernel", "down0.conv1/kernel")  # Of either encoder.


def find(settings: UNetSettings) -> Pretrained:
    """Finds --pretrained, which is a U-Net or a ResNet, and downloads it if need be."""
    return Pretrained.find(str(settings.pretrained), settings.model, "resnet")


def load(settings: UNetSettings, network: keras.Model, facts: Facts) -> None:
    """Assigns the pretrained weights. Parts that they do not cover keep their random weights.

    Args:
        settings: Settings in which `pretrained` is set.
        network: The model to assign to.
        facts: The model's classes and channels. A U-Net's head is loaded only for the same classes.
    """
    source = find(settings)
    variables = network.weights
    if source.model == "resnet":
        variables = [variable for variable in variables if model.is_in_encoder(variable.path)]
    elif source.run and source.run.data.facts["class_names"] != facts["class_names"]:
        log.warning(f"{source.name} has other classes, so a new head learns these.")
        variables = [variable for variable in variables if not variable.path.startswith("head/")]

    paths = [variable.path for variable in variables]
    arrays = resnet_weights.arrays(source, paths, which=settings.checkpoint)
    for path in arrays.keys() & _FIRST_KERNELS:
        arrays[path] = for_channels(arrays[path], facts["channels"])
    source.assign(variables, arrays)


def for_channels(kernel: np.ndarray, channels: int) -> np.ndarray:
    """Adapts a first kernel, so that an image whose channels are all alike gives the same features.

    Args:
        kernel: [height, width, its channels, filters].
        channels: Those of the images. If there are more, the kernel's own take turns.
    """
    own_channels = kernel.shape[2]
    if channels < own_channels:
        mean = kernel.sum(axis=2, keepdims=True) / channels
        return np.repeat(mean, channels, axis=2)
    origins = np.arange(channels) % own_channels
    copies = np.bincount(origins)[origins].astype(kernel.dtype)
    return kernel[:, :, origins] / copies[:, None]
