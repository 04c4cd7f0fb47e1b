"""Mask AP against pycocotools on whole masks, and the joining of mirrored predictions."""

import numpy as np
import pytest
import tensorflow as tf
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from official.datasets.formats.objects import Picture, Thing
from official.detr import average_precision, mirroring
from official.detr.mask_overlaps import MaskOverlaps

SIZE = (30, 40)
QUERIES = 8


def encode(mask):
    return rle.encode(np.asfortranarray(mask, np.uint8))


@pytest.mark.parametrize("seed", range(3))
def test_mask_ap_is_cocos(seed):
    random = np.random.RandomState(seed)
    pictures, records, truths, results = [], [], [], []
    for image, count in enumerate([3, 0, 5, 2]):
        masks = np.zeros([QUERIES, *SIZE], np.uint8)
        for mask in masks:
            top, left = random.randint(15, size=2)
            mask[top : top + 14, left : left + 20] = 1
        labels, scores = random.randint(2, size=QUERIES), random.rand(QUERIES).astype(np.float32)
        predicted = masks * (random.rand(*masks.shape) < random.uniform(0.4, 1, [QUERIES, 1, 1]))
        things = [
            Thing(i, labels[i], (0, 0, 5, 5), 280, is_crowd=i == 4, segmentation=masks[i])
            for i in range(count)
        ]
        pictures.append(Picture("", SIZE, things))
        records.append({"labels": labels, "scores": scores, "masks": np.float32(predicted)})
        truths += [
            {"image_id": image, "category_id": t.category, "iscrowd": t.is_crowd, "area": 280}
            | {"segmentation": encode(t.segmentation), "id": len(truths) + t.id + 1}
            for t in things
        ]
        results += [
            {"image_id": image, "category_id": label, "score": score, "segmentation": encode(mask)}
            for label, score, mask in zip(labels, scores, predicted, strict=True)
        ]

    overlaps = MaskOverlaps(pictures)
    for image, record in enumerate(records):
        record |= {name: rows[0] for name, rows in overlaps(record.pop("masks"), image).items()}
    detections = {name: np.array([record[name] for record in records]) for name in records[0]}
    detections |= {"picture": np.arange(4), "boxes": np.ones([4, QUERIES, 4])}
    ours = average_precision.summarize(pictures, {0: 0, 1: 1}, "ab", detections)

    coco = COCO()
    images = [{"id": image, "height": SIZE[0], "width": SIZE[1]} for image in range(4)]
    coco.dataset = {
        "images": images,
        "annotations": truths,
        "categories": [{"id": 0}, {"id": 1}],
        "info": {},
    }
    coco.createIndex()
    evaluator = COCOeval(coco, coco.loadRes(results), "segm")
    evaluator.evaluate()
    evaluator.accumulate()
    evaluator.summarize()
    assert 0.05 < ours["mask_ap"] < 0.9
    assert [ours["mask_ap"], ours["mask_ap50"], ours["mask_ap75"]] == pytest.approx(
        evaluator.stats[:3]
    )


def test_a_query_is_averaged_only_with_its_own_mirror_image():
    # The first two have found one object, and the third something that the mirror image has not.
    probabilities = [[0.8, 0.1, 0.1], [0.2, 0.1, 0.7], [0.1, 0.6, 0.3]]
    boxes = [[0.2, 0.5, 0.2, 0.2], [0.2, 0.5, 0.2, 0.2], [0.7, 0.2, 0.1, 0.1]]
    mirror_probabilities = [[0.1, 0.1, 0.8], [0.1, 0.1, 0.8], [0.6, 0.1, 0.3]]
    mirror_boxes = [[0.5, 0.9, 0.1, 0.1], [0.1, 0.9, 0.1, 0.1], [0.78, 0.5, 0.2, 0.24]]
    logits, merged = mirroring.merge(
        tf.math.log([probabilities]),
        tf.constant([boxes]),
        tf.math.log([mirror_probabilities]),
        tf.constant([mirror_boxes]),
    )
    expected = [[0.7, 0.1, 0.2], [0.1, 0.05, 0.85], [0.05, 0.3, 0.65]]
    np.testing.assert_allclose(tf.nn.softmax(logits)[0], expected, atol=1e-6)
    np.testing.assert_allclose(merged[0], [[0.21, 0.5, 0.2, 0.22], *boxes[1:]], atol=1e-6)
