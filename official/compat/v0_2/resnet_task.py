"""What `official.resnet.task` had in 0.2.0."""

from official.resnet.weights import name_in_transformers

__all__ = ["name_in_transformers"]
