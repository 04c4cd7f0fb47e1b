"""Small COCO data sets, and the reference cases of the criterion."""

import json
import zlib
from pathlib import Path

import numpy as np

from tests.datasets.writers import save

# Computed with PyTorch and transformers; the file's "method" says how.
CASES = {
    c["name"]: c
    for c in json.loads(Path(__file__).with_name("loss_cases.json").read_text())["cases"]
}
TERMS = {"class": "loss_ce", "l1": "loss_bbox", "giou": "loss_giou"}


def arrays_of(case):
    counts = np.int32([len(target["labels"]) for target in case["targets"]])
    labels = np.zeros((len(counts), counts.max()), np.int32)
    true_boxes = np.zeros((*labels.shape, 4), np.float32)
    for image, (target, count) in enumerate(zip(case["targets"], counts, strict=True)):
        labels[image, :count] = target["labels"]
        true_boxes[image, :count] = np.reshape(target["boxes"], (count, 4))
    predicted = {name: np.float32(case[name]) for name in ("logits", "boxes")}
    return predicted | {"labels": labels, "true_boxes": true_boxes, "counts": counts}


def coco_content(counts, ids=(1, 7, 90)):
    """Images of 40 to 80 pixels a side, with that many triangles each."""
    random, annotations = np.random.RandomState(0), []
    for image, count in enumerate(counts):
        for _ in range(count):
            x, y, w, h = random.randint(4, 20, 4).tolist()
            annotations.append(
                {
                    "id": len(annotations),
                    "image_id": image,
                    "category_id": ids[len(annotations) % len(ids)],
                    "bbox": [x, y, w, h],
                    "segmentation": [[x, y, x + w, y, x, y + h]],
                }
            )
    return {
        "images": [
            {"id": i, "file_name": f"{i}.png", "height": 40 + 4 * i, "width": 80 - 4 * i}
            for i in range(len(counts))
        ],
        "annotations": annotations,
        "categories": [{"id": i, "name": f"class {i}"} for i in ids],
    }


def write_coco(folder, content, name="_annotations.coco.json"):
    for image in content["images"]:
        seed = zlib.crc32(f"{folder.name}/{image['file_name']}".encode(errors="replace"))
        pixels = np.random.RandomState(seed).randint(
            0, 256, (image["height"], image["width"], 3), np.uint8
        )
        save(folder / image["file_name"], pixels)
    (folder / name).write_text(json.dumps(content))
    return folder / name
