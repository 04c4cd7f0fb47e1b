"""Mask AP against pycocotools on whole masks, and the joining of mirrored predictions."""

import numpy as np
import pytest
import tensorflow as tf
from pycocotools import mask as rle
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from official.datasets.formats.objects import Picture, Thing
from official.detr import average_precision, detections, mask_overlaps, mirroring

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

    for image, record in enumerate(records):
        truth = mask_overlaps.annotations(pictures, image)
        ious, areas = mask_overlaps.measure(tf.constant(record.pop("masks")), **truth)
        record |= {"mask_ious": np.pad(ious, [(0, 0), (0, 5 - ious.shape[1])]), "mask_areas": areas}
    rows = {name: np.array([record[name] for record in records]) for name in records[0]}
    rows |= {"picture": np.arange(4), "boxes": np.ones([4, QUERIES, 4])}
    ours = average_precision.summarize(pictures, {0: 0, 1: 1}, "ab", rows)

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


def test_masks_are_enlarged_as_those_of_predictions_are():
    masks = np.random.RandomState(0).rand(3, 7, 9).astype(np.float32)
    truths = np.uint8(np.random.RandomState(1).rand(2, 300, 50) < 0.5)
    decoded = {"scores": -np.arange(3), "labels": [0] * 3, "boxes": np.ones([3, 4]), "masks": masks}
    facts = {"category_ids": [0], "class_names": ["a"]}
    found = detections.as_coco_results(decoded, (300, 50), facts, threshold=-9)
    expected = rle.iou([each["segmentation"] for each in found], list(map(encode, truths)), [0, 1])
    ious, _ = mask_overlaps.measure(tf.constant(masks), tf.constant(truths), [False, True])
    np.testing.assert_allclose(ious, expected, atol=2e-4)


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


def test_each_images_matches_are_counted():
    here, there, crowd = (0, 0, 10, 10), (20, 20, 10, 10), (0, 15, 10, 10)
    things = [Thing(0, 0, here), Thing(1, 1, there), Thing(2, 0, crowd, is_crowd=True)]
    pictures = [Picture("", SIZE, []), Picture("", SIZE, things)]
    rows = {
        "picture": np.array([1, 0]),
        # Right; a second of it; of the wrong class; in the crowd; right, but unsure.
        "boxes": np.float32([[here, here, there, crowd, there]] * 2),
        "labels": np.array([[0, 0, 0, 0, 1]] * 2),
        "scores": np.array([[0.9, 0.8, 0.7, 0.6, 0.4], [0.9, 0.1, 0.1, 0.1, 0.1]]),
    }
    counts = average_precision.count_matches(pictures, {0: 0, 1: 1}, 2, rows, threshold=0.5)
    by_name = {name: values.tolist() for name, values in counts.items()}
    assert by_name == {"found": [1, 0], "missed": [1, 0], "false_detections": [2, 1]}
