"""What has left `official.detr.data` for the readers."""

from official.datasets.formats.detection_source import DetectionSource
from official.datasets.formats.objects import ImageLoader

__all__ = ["Detections", "Pixels"]

Detections = DetectionSource
Pixels = ImageLoader
