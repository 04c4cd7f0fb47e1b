"""COCO's average precision (AP), computed by pycocotools from the detections of all images."""

import contextlib
import functools
import io
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from official.datasets.formats import Picture

_Entry = dict[str, Any]  # A true or a detected object, as an annotation in COCO's format.

# Indices into the axes of pycocotools's table of precisions.
_IOU_50 = 0  # Its IoU thresholds are 0.50, 0.55, ..., 0.95.
_IOU_75 = 5
_ALL_SIZES = 0
_SMALL = 1
_MEDIUM = 2
_LARGE = 3


def summarize(
    pictures: Sequence[Picture],
    labels: Mapping[int, int],
    class_names: Sequence[str],
    detections: Mapping[str, np.ndarray],
) -> dict[str, Any]:
    """Scores the detected boxes against the annotations.

    Every query counts. COCO counts 100 for an image and class, which is the same up to 100 queries.

    Args:
        pictures: The ground truth. Only the pictures that `detections` names are scored.
        labels: The class label for each category id in `pictures`.
        class_names: The name of each label.
        detections: A row for each evaluated image, under these keys:
            "picture": [images], the image's index in `pictures`.
            "labels" and "scores": [images, queries].
            "boxes": [images, queries, 4], as x, y, width and height in pixels.
            "mask_ious", if there are masks: [images, queries, objects], with each of `things`.
            "mask_areas", with those: [images, queries], in pixels.

    Returns:
        "ap", "ap50" and "ap75" over all objects.
        "ap_small", "ap_medium" and "ap_large", each None if no object has that size.
        "per_class", with "ap" and "ap50" under the name of each class that has an object.
        With masks also "mask_ap", "mask_ap50" and "mask_ap75".
    """
    image_ids = detections["picture"].tolist()
    precision_table = functools.partial(
        _precision_table,
        true_entries=_true_entries(pictures, image_ids, labels),
        image_ids=image_ids,
        num_classes=len(class_names),
        max_detections=detections["scores"].shape[1],
    )
    precision = precision_table(detected_entries=_detected_entries(detections))
    any_size = precision[..., _ALL_SIZES]  # [IoU thresholds, recalls, classes]

    per_class = {}
    for label, name in enumerate(class_names):
        class_precision = any_size[..., label]
        class_ap = _mean(class_precision)
        if class_ap is not None:
            per_class[name] = {"ap": class_ap, "ap50": _mean(class_precision[_IOU_50])}

    of_masks = {}
    if "mask_ious" in detections:
        by_mask = precision_table(detected_entries=_detected_masks(detections), by_mask=True)
        of_masks = _overall(by_mask[..., _ALL_SIZES], prefix="mask_")

    return {
        **_overall(any_size),
        **of_masks,
        "ap_small": _mean(precision[..., _SMALL]),
        "ap_medium": _mean(precision[..., _MEDIUM]),
        "ap_large": _mean(precision[..., _LARGE]),
        "per_class": per_class,
    }


def count_matches(
    pictures: Sequence[Picture],
    labels: Mapping[int, int],
    num_classes: int,
    detections: Mapping[str, np.ndarray],
    threshold: float,
) -> dict[str, np.ndarray]:
    """Counts each image's true objects that are "found" or "missed", and its "false_detections".

    The arguments are as for `summarize`. A detection counts if its score reaches `threshold`, and
    finds an object of its class at an IoU of a half. Crowds and difficult objects do not count.
    """
    image_ids = detections["picture"].tolist()
    confident = [entry for entry in _detected_entries(detections) if entry["score"] >= threshold]
    true_entries = _true_entries(pictures, image_ids, labels)
    with contextlib.redirect_stdout(io.StringIO()):
        truth, detected = (_as_coco(e, image_ids, num_classes) for e in (true_entries, confident))
        evaluator = COCOeval(truth, detected, iouType="bbox")
        evaluator.params.maxDets = [detections["scores"].shape[1]]
        evaluator.params.areaRng = [evaluator.params.areaRng[_ALL_SIZES]]
        evaluator.evaluate()

    counts = {image_id: np.zeros(3, int) for image_id in image_ids}
    for of_class in filter(None, evaluator.evalImgs):
        is_found = of_class["gtMatches"][_IOU_50][of_class["gtIgnore"] == 0] > 0
        is_true = of_class["dtMatches"][_IOU_50][~of_class["dtIgnore"][_IOU_50]] > 0
        counts[of_class["image_id"]] += [is_found.sum(), (~is_found).sum(), (~is_true).sum()]
    found, missed, false = np.array([counts[image_id] for image_id in image_ids]).T
    return {"found": found, "missed": missed, "false_detections": false}


def _overall(precision: np.ndarray, prefix: str = "") -> dict[str, float]:
    return {
        f"{prefix}ap": _mean(precision) or 0.0,
        f"{prefix}ap50": _mean(precision[_IOU_50]) or 0.0,
        f"{prefix}ap75": _mean(precision[_IOU_75]) or 0.0,
    }


def _true_entries(
    pictures: Sequence[Picture], image_ids: Sequence[int], labels: Mapping[int, int]
) -> list[_Entry]:
    entries = []
    for image_id in image_ids:
        for index, thing in enumerate(pictures[image_id].things):
            entry = _entry(image_id, labels[thing.category], thing.box, area=thing.area)
            entry["iscrowd"] = int(thing.is_crowd)
            if thing.is_difficult:  # pycocotools ignores what is in none of its ranges of size.
                entry["area"] = -1
            entry["index_in_image"] = index
            entries.append(entry)
    return entries


def _detected_entries(detections: Mapping[str, np.ndarray]) -> list[_Entry]:
    entries = []
    for row, image_id in enumerate(detections["picture"].tolist()):
        labels = detections["labels"][row].tolist()
        boxes = detections["boxes"][row].tolist()
        scores = detections["scores"][row].tolist()
        for label, box, score in zip(labels, boxes, scores, strict=True):
            entry = _entry(image_id, label, box)
            entry["score"] = score
            entries.append(entry)
    return entries


def _detected_masks(detections: Mapping[str, np.ndarray]) -> list[_Entry]:
    ious = itertools.chain.from_iterable(detections["mask_ious"])
    areas = detections["mask_areas"].ravel().tolist()
    return [
        {**entry, "ious": own_ious, "area": area}
        for entry, own_ious, area in zip(_detected_entries(detections), ious, areas, strict=True)
    ]


class _MaskEvaluator(COCOeval):
    """Takes each detection's IoUs from its entry, since the masks themselves are gone."""

    def computeIoU(self, image_id: int, label: int) -> np.ndarray | list[float]:
        truths = self.cocoGt.imgToAnns[image_id]
        columns = [entry["index_in_image"] for entry in truths if entry["category_id"] == label]
        found = [
            entry for entry in self.cocoDt.imgToAnns[image_id] if entry["category_id"] == label
        ]
        if not (columns and found):
            return []
        best_first = sorted(found, key=lambda entry: -entry["score"])
        return np.array([entry["ious"][columns] for entry in best_first])


def _entry(image_id: int, label: int, box: Sequence[float], area: float | None = None) -> _Entry:
    _, _, width, height = box
    return {
        "image_id": image_id,
        "category_id": label,
        "bbox": list(box),
        "area": area or width * height,
    }


def _precision_table(
    true_entries: Sequence[_Entry],
    detected_entries: Sequence[_Entry],
    image_ids: Sequence[int],
    num_classes: int,
    max_detections: int,
    by_mask: bool = False,
) -> np.ndarray:
    """Returns [IoU thresholds, recalls, classes, object sizes], with -1 where no object exists."""
    with contextlib.redirect_stdout(io.StringIO()):  # pycocotools prints its progress.
        ground_truth = _as_coco(true_entries, image_ids, num_classes)
        detected = _as_coco(detected_entries, image_ids, num_classes)
        evaluator = (_MaskEvaluator if by_mask else COCOeval)(
            ground_truth, detected, iouType="bbox"
        )
        evaluator.params.maxDets = [max_detections]
        evaluator.evaluate()
        evaluator.accumulate()
    return evaluator.eval["precision"][..., 0]


def _as_coco(entries: Sequence[_Entry], image_ids: Sequence[int], num_classes: int) -> COCO:
    # The ids start at 1, because pycocotools takes 0 for "not matched".
    annotations = [{**entry, "id": number} for number, entry in enumerate(entries, start=1)]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": image_id} for image_id in image_ids],
        "categories": [{"id": label} for label in range(num_classes)],
        "annotations": annotations,
    }
    coco.createIndex()
    return coco


def _mean(precision: np.ndarray) -> float | None:
    """Averages the precisions that are defined. Returns None if none is."""
    defined = precision[precision >= 0]
    if defined.size == 0:
        return None
    return float(defined.mean())
