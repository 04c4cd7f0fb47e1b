"""`official.resnet.formats`, whose readers are now in `official.datasets.formats`."""

from official.datasets.formats.class_splits import ImageFiles, Split, Splits, from_arrays
from official.datasets.formats.labelled_images import recognise

__all__ = ["ImageFiles", "Split", "Splits", "from_arrays", "recognise"]
