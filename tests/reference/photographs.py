"""Real photographs that every development environment has. This module imports no TensorFlow."""

import importlib.util
import shutil
from pathlib import Path

from PIL import Image


def _in_package(package, path):
    return Path(importlib.util.find_spec(package).origin).parent / path


JPEGS = [
    _in_package("sklearn", "datasets/images/china.jpg"),
    _in_package("sklearn", "datasets/images/flower.jpg"),
    _in_package("matplotlib", "mpl-data/sample_data/grace_hopper.jpg"),
    Path(__file__).parents[2] / "official/detr/blood_cells.jpg",
]


def write(folder):
    """Writes each photograph, and a part with odd sides, which resizing and cropping must round."""
    folder.mkdir()
    for path in JPEGS:
        shutil.copyfile(path, folder / path.name)
        with Image.open(path) as image:
            part = image.crop((30, 11, 30 + 333, min(image.height, 11 + 401)))
        part.save(folder / f"{path.stem}_part.png")
    return sorted(folder.iterdir())
