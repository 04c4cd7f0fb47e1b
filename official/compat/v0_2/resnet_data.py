"""What has moved from `official.resnet.data` to `official.resnet.preprocessing`."""

from official.resnet.preprocessing import CENTRE, prepare, resized_crop

__all__ = ["CENTRE", "prepare", "resized_crop"]
