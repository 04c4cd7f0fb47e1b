"""Loads a folder as each model does, and returns what the model would get."""

from official.datasets import folder_flags
from official.detr import data as detr_data
from official.detr.settings import DetrSettings
from official.resnet import data as resnet_data
from official.resnet.settings import ResNetSettings
from official.unet import data as unet_data
from official.unet.settings import UNetSettings


def load(module, settings_class, folder, known, flags):
    settings = settings_class.create({"data_dir": str(folder), **flags})
    with folder_flags.using(settings.folder_flags):
        return module.load(settings, known)


def unet(folder=".", known=None, **flags):
    return load(unet_data, UNetSettings, folder, known, flags)


def resnet(folder=".", known=None, **flags):
    return load(resnet_data, ResNetSettings, folder, known, flags)


def detr(folder=".", known=None, **flags):
    return load(detr_data, DetrSettings, folder, known, flags)


def sizes(data):
    return len(data.train), len(data.eval)


def as_read(data, field):
    """A field of all examples before any cropping: first those to train on, then the others."""
    sources = [source.as_read() for source in (data.train, data.eval) if source]
    return [source.peek(index)[field].numpy() for source in sources for index in range(len(source))]
