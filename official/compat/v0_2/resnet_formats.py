"""`official.resnet.formats`, whose readers are now in `official.datasets.formats`."""

from official.compat.first_readers.labelled_images import recognise
from official.datasets.formats.class_splits import ImageFiles, Split, Splits, from_arrays

__all__ = ["ImageFiles", "Split", "Splits", "from_arrays", "recognise"]
