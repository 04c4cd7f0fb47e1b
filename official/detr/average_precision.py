"""COCO's average precision, computed by pycocotools from the detections of all images."""

import contextlib
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from .coco import Picture


def summarize(
    pictures: Sequence[Picture],
    labels: Mapping[int, int],
    class_names: Sequence[str],
    detections: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """`detections` has a row an image: its index in `pictures`, and labels, scores and boxes."""
    indices = detections["picture"].tolist()
    truth = [
        _entry(index, labels[thing.category], thing.box, thing.area, iscrowd=int(thing.is_crowd))
        for index in indices
        for thing in pictures[index].things
    ]
    rows = zip(
        indices, *(detections[k].tolist() for k in ("labels", "boxes", "scores")), strict=True
    )
    found = [
        _entry(index, label, box, None, score=score)
        for index, *columns in rows
        for label, box, score in zip(*columns, strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        sets = (_as_coco(entries, indices, len(class_names)) for entries in (truth, found))
        evaluator = COCOeval(*sets, iouType="bbox")
        evaluator.evaluate()
        evaluator.accumulate()
    # [IoU threshold, recall, class, size], at 100 detections an image; -1 where there is no truth.
    precision = evaluator.eval["precision"][..., -1]
    sizes = {
        f"ap_{name}": _mean(precision[..., i + 1])
        for i, name in enumerate(("small", "medium", "large"))
    }
    of_all = precision[..., 0]
    return {
        "ap": _mean(of_all) or 0.0,
        "ap50": _mean(of_all[0]) or 0.0,
        "ap75": _mean(of_all[5]) or 0.0,
        **sizes,
        "per_class": {
            name: {"ap": _mean(of_all[..., label]), "ap50": _mean(of_all[0, :, label])}
            for label, name in enumerate(class_names)
            if _mean(of_all[..., label]) is not None
        },
    }


def _entry(
    image: int, label: int, box: Sequence[float], area: float | None, **more: float
) -> dict[str, Any]:
    return {
        "image_id": image,
        "category_id": label,
        "bbox": list(box),
        "area": area or box[2] * box[3],
        **more,
    }


def _as_coco(entries: Sequence[dict[str, Any]], images: Sequence[int], classes: int) -> COCO:
    coco = COCO()
    coco.dataset = {
        "images": [{"id": index} for index in images],
        "categories": [{"id": label} for label in range(classes)],
        # pycocotools takes the id 0 for "not matched".
        "annotations": [entry | {"id": id} for id, entry in enumerate(entries, start=1)],
    }
    coco.createIndex()
    return coco


def _mean(precision: np.ndarray) -> float | None:
    return float(precision[precision >= 0].mean()) if (precision >= 0).any() else None
