"""The earlier name of `official.detr.detections.as_coco_results`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from official.detr import detections
from official.training.task import Facts

__all__ = ["listed"]


def listed(
    found: Mapping[str, np.ndarray], size: Sequence[int], facts: Facts, threshold: float
) -> list[dict[str, Any]]:
    return detections.as_coco_results(found, size, facts, threshold)
