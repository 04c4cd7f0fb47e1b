"""What `official.detr.coco` had that is not particular to COCO's files."""

from official.datasets.formats.objects import clean_boxes, log

__all__ = ["clean_boxes", "log"]
