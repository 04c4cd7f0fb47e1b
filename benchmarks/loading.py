"""Measures how the time to load data grows with its size, and what a large COCO file costs.

python -m benchmarks.loading [--cases pages boxes] [--coco]
"""

import argparse
import functools
import gc
import io
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import psutil
import tifffile
from PIL import Image

from official.detr import data as detr_data
from official.detr.settings import DetrSettings
from official.resnet import data as resnet_data
from official.resnet.settings import ResNetSettings
from official.unet import data as unet_data
from official.unet.settings import UNetSettings

MASK = np.array([[0] * 16 + [1] * 16] * 32, np.uint8)
BOX = [1.57, 2.13, 9.42, 9.81]
ROUNDS = 5
TRAIN2017_IMAGES = 118_287
TRAIN2017_OBJECTS = 860_001
TRAIN2017_POLYGON_NUMBERS = 50  # This gives about its 470 MB.


def load_unet(folder: Path) -> object:
    return unet_data.load(UNetSettings.create({"data_dir": str(folder)}), None)


def load_resnet(folder: Path) -> object:
    return resnet_data.load(ResNetSettings.create({"data_dir": str(folder)}), None)


def load_detr(folder: Path) -> object:
    return detr_data.load(DetrSettings.create({"data_dir": str(folder)}), None)


@functools.cache
def image(format: str = "PNG") -> bytes:
    content = io.BytesIO()
    Image.fromarray(MASK).convert("RGB" if format == "JPEG" else "L").save(content, format)
    return content.getvalue()


def write(path: Path, content: bytes | str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def write_pages(folder: Path, count: int) -> None:
    for name in ("train-volume.tif", "train-labels.tif"):
        tifffile.imwrite(folder / name, np.stack([MASK] * count), photometric="minisblack")


def write_pairs(folder: Path, count: int, pattern: str = "{role}/{number}.png") -> None:
    for number in range(count):
        for role in ("images", "masks"):
            write(folder / pattern.format(role=role, number=number), image())


def write_classes(folder: Path, count: int) -> None:
    for number in range(2 * count):
        write(folder / f"class {number // 2}/{number % 2}.png", image())


def write_table(folder: Path, count: int) -> None:
    for number in range(2 * count):
        write(folder / f"images/{number}.png", image())
    rows = (f"{number}.png,class {number // 2}" for number in range(2 * count))
    write(folder / "labels.csv", "\n".join(["file,label", *rows]))


def write_coco(folder: Path, names: list[str], objects: int, classes: int, **more: Any) -> None:
    for name in names:
        write(folder / name, image("JPEG"))
    things = [
        {"id": n, "image_id": n % len(names), "category_id": n % classes, "bbox": BOX} | more
        for n in range(objects)
    ]
    content = {
        "images": [{"id": n, "file_name": name} for n, name in enumerate(names)],
        "annotations": things,
        "categories": [{"id": n, "name": f"class {n}"} for n in range(classes)],
    }
    write(folder / "annotations.json", json.dumps(content))


def write_frames(folder: Path, count: int) -> None:
    """Each video's folder has the same ten file names."""
    names = [f"video {number // 10}/{number % 10}.jpg" for number in range(10 * count)]
    write_coco(folder, names, len(names), classes=1)


def write_boxes(folder: Path, count: int, classes: int = 1) -> None:
    write_coco(folder, [f"{number}.jpg" for number in range(count // 10)], count, classes)


def write_yolo(folder: Path, count: int) -> None:
    for number in range(count // 10):
        write(folder / f"images/{number}.png", image())
        write(folder / f"labels/{number}.txt", "0 0.5 0.5 0.2 0.2\n" * 10)


def write_voc(folder: Path, count: int) -> None:
    corners = "<xmin>1</xmin><ymin>1</ymin><xmax>9</xmax><ymax>9</ymax>"
    thing = f"<object><name>cell</name><bndbox>{corners}</bndbox></object>"
    for number in range(count // 10):
        write(folder / f"{number}.png", image())
        write(folder / f"{number}.xml", f"<annotation>{thing * 10}</annotation>")


def write_labelme(folder: Path, count: int) -> None:
    shape = {"label": "cell", "points": [[1, 1], [9, 1], [9, 9]], "shape_type": "polygon"}
    for number in range(count // 10):
        write(folder / f"{number}.png", image())
        write(folder / f"{number}.json", json.dumps({"shapes": [shape] * 10}))


def write_via(folder: Path, count: int) -> None:
    region = {"shape_attributes": {"name": "rect", "x": 1, "y": 1, "width": 8, "height": 8}}
    names = [f"{number}.png" for number in range(count // 10)]
    for name in names:
        write(folder / name, image())
    content = {name: {"filename": name, "regions": [region] * 10} for name in names}
    write(folder / "via.json", json.dumps(content))


def write_cvat(folder: Path, count: int) -> None:
    boxes = '<box label="cell" xtl="1" ytl="1" xbr="9" ybr="9"/>' * 10
    elements = []
    for number in range(count // 10):
        write(folder / f"{number}.png", image())
        elements.append(f'<image name="{number}.png" width="32" height="32">{boxes}</image>')
    write(folder / "annotations.xml", f"<annotations>{''.join(elements)}</annotations>")


def write_lists(folder: Path, count: int) -> None:
    """Class folders, which lists split."""
    names = [f"class {number % 10}/{number}" for number in range(count)]
    for name in names:
        write(folder / f"{name}.png", image())
    write(folder / "train.txt", "\n".join(names[count // 5 :]))
    write(folder / "val.txt", "\n".join(names[: count // 5]))


class Case(NamedTuple):
    write: Callable[[Path, int], None]
    load: Callable[[Path], object]
    size: int  # It is compared with ten times as many.


CASES = {
    "pages": Case(write_pages, load_unet, 400),
    "pairs": Case(write_pairs, load_unet, 2100),
    "pair_folders": Case(
        functools.partial(write_pairs, pattern="case {number}/{role}/0.png"), load_unet, 500
    ),
    "class_folders": Case(write_classes, load_resnet, 2100),
    "table_classes": Case(write_table, load_resnet, 2100),
    "listed_images": Case(write_lists, load_resnet, 2100),
    "frame_folders": Case(write_frames, load_detr, 200),
    "coco_boxes": Case(write_boxes, load_detr, 21_000),
    "coco_classes": Case(lambda folder, count: write_boxes(folder, count, count), load_detr, 2100),
    "yolo_boxes": Case(write_yolo, load_detr, 21_000),
    "voc_boxes": Case(write_voc, load_detr, 21_000),
    "labelme_shapes": Case(write_labelme, load_detr, 10_000),
    "via_shapes": Case(write_via, load_detr, 10_000),
    "cvat_shapes": Case(write_cvat, load_detr, 10_000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures the time to load data.")
    parser.add_argument("--cases", nargs="*", choices=CASES, default=list(CASES))
    parser.add_argument("--coco", action="store_true", help="Adds a file of train2017's size.")
    parser.add_argument("--only_load", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    gc.set_threshold(100_000)  # As the command line does.
    if arguments.only_load:
        return report_large_coco(arguments.only_load)

    for name in arguments.cases:
        case = CASES[name]
        small, large = seconds(case)
        print(f"{name}: {case.size:,} in {small:.2f} s, ten times as many in {large:.2f} s")
        print(f"  ratio: {large / small:.1f}", flush=True)
    if arguments.coco:
        with tempfile.TemporaryDirectory() as folder:
            write_large_coco(Path(folder))
            # A new process has none of the memory that writing took.
            subprocess.run(
                [sys.executable, "-m", "benchmarks.loading", "--only_load", folder], check=True
            )


def seconds(case: Case) -> list[float]:
    """The medians for the two sizes, which take turns. The files are in the system's cache."""
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        case.write(Path(small), case.size)
        case.write(Path(large), 10 * case.size)
        rounds = [[time_load(case, Path(each)) for each in (small, large)] for _ in range(ROUNDS)]
    return np.median(rounds, axis=0).tolist()


def time_load(case: Case, folder: Path) -> float:
    for stack in folder.glob("*.tif"):
        stack.touch()  # Its index would be kept otherwise.
    start = time.perf_counter()
    case.load(folder)
    return time.perf_counter() - start


def write_large_coco(folder: Path) -> None:
    polygon = [round(random.uniform(100, 600), 2) for _ in range(TRAIN2017_POLYGON_NUMBERS)]
    names = [f"train2017/{number:012}.jpg" for number in range(TRAIN2017_IMAGES)]
    write_coco(folder, names, TRAIN2017_OBJECTS, 80, segmentation=[polygon], area=70.5, iscrowd=0)


def report_large_coco(folder: Path) -> None:
    process = psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    _data = load_detr(folder)
    duration, kept = time.perf_counter() - start, process.memory_info().rss - before
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    size = (folder / "annotations.json").stat().st_size
    print(f"COCO of {size / 1e6:.0f} MB: {duration:.1f} s")
    print(f"  memory: {kept / 1e9:.2f} GB kept, {peak / 1e9:.2f} GB at most")


if __name__ == "__main__":
    main()
