"""Writes what PyTorch's pretrained models make of the photographs, for the tests to compare with.

It takes an environment of its own, and runs from the root of the checkout:

    pip install matplotlib scikit-learn timm torch transformers
    python -m tests.reference.compute
"""

import json
import tempfile
from importlib.metadata import version
from pathlib import Path

import timm
import torch
import transformers
from PIL import Image

from tests.reference import photographs

DETR = "facebook/detr-resnet-50"
DETR_THRESHOLD = 0.7
DETR_PICTURES = ["china.jpg", "grace_hopper.jpg"]
# Heights and widths. Some meet the limit on the longer side, and some are close to a rounding tie.
SIZES = [
    *((height, 640) for height in (371, 383, 384, 385, 400, 406, 423, 427, 449, 480, 511, 634)),
    *((640, width) for width in (383, 425, 427, 480, 634)),
    *[(240, 320), (333, 500), (500, 351), (461, 614), (612, 612), (800, 1333), (1080, 1920)],
]


def likeliest(logits):
    """The five likeliest classes, as [index, probability]."""
    top = logits[0].softmax(0).topk(5)
    return [[int(i), round(float(p), 7)] for i, p in zip(top.indices, top.values, strict=True)]


def by_timm(name, pictures):
    model = timm.create_model(f"hf-hub:{name}", pretrained=True).eval()
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return {file: likeliest(model(prepare(image)[None])) for file, image in pictures.items()}


def by_transformers(name, pictures):
    model = transformers.ResNetForImageClassification.from_pretrained(name).eval()
    prepare = transformers.ConvNextImageProcessorPil.from_pretrained(name)
    return {
        file: likeliest(model(**prepare(image, return_tensors="pt")).logits)
        for file, image in pictures.items()
    }


def by_detr(pictures):
    model = transformers.DetrForObjectDetection.from_pretrained(DETR).eval()
    prepare = transformers.DetrImageProcessorPil.from_pretrained(DETR)

    def detections(image):
        outputs = model(**prepare(image, return_tensors="pt"))
        [found] = prepare.post_process_object_detection(outputs, DETR_THRESHOLD, [image.size[::-1]])
        found["boxes"][:, 2:] -= found["boxes"][:, :2]
        rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        return [
            {"category_id": label, "score": round(score, 5), "bbox": [round(x, 2) for x in box]}
            for label, score, box in rows
        ]

    def input_size(height, width):
        inputs = prepare(Image.new("RGB", (width, height)), return_tensors="pt")
        return list(inputs["pixel_values"].shape[2:])

    return {
        "detections": {file: detections(pictures[file]) for file in DETR_PICTURES},
        "input_sizes": {f"{height}x{width}": input_size(height, width) for height, width in SIZES},
    }


def write(name, tables):
    """One line for each row of each table."""
    packages = ", ".join(f"{p} {version(p)}" for p in ("torch", "transformers", "timm", "pillow"))
    method = f"python -m tests.reference.compute, in float32 on a CPU, with {packages}"
    parts = [f'"method": "{method}"']
    for title, table in tables.items():
        rows = ",\n".join(f'  "{key}": {json.dumps(row)}' for key, row in table.items())
        parts.append(f'"{title}": {{\n{rows}}}')
    Path(__file__).with_name(name).write_text("{" + ",\n".join(parts) + "}\n")


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as folder:
        paths = photographs.write(Path(folder, "photographs"))
        pictures = {path.name: Image.open(path).convert("RGB") for path in paths}
    classifiers = {
        "microsoft/resnet-50": by_transformers,
        "timm/resnet18.a1_in1k": by_timm,
        "timm/resnet50.a1_in1k": by_timm,
    }
    write("resnet.json", {name: by(name, pictures) for name, by in classifiers.items()})
    write("detr.json", by_detr(pictures))


if __name__ == "__main__":
    main()
