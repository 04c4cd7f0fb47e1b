"""Has a task draw its examples, and lays the drawings out as a contact sheet."""

import os
from collections.abc import Iterator, Sequence
from inspect import getattr_static

import numpy as np
import tensorflow as tf
from PIL import Image

from official import files
from official.command.job import Job
from official.datasets import folders
from official.datasets.order import epoch_order
from official.datasets.source import Source
from official.errors import UserError
from official.outputs import contact_sheet
from official.training.drawing import Drawing
from official.training.task import Data, Task

_TILES = {"train": 18, "eval": 6}
_NO_CLASS = "(ignored)"


def save(job: Job, data: Data) -> bool:
    """Returns whether there is one. A task need not draw its examples."""
    if getattr_static(job.task_class, "draw_example") is getattr_static(Task, "draw_example"):
        return False
    drawings = [
        (drawing, f"{use}: {os.path.basename(source.name(index))}")
        for use, source in sources_by_use(data).items()
        for index, drawing in _drawings(job, data, source, _TILES[use])
    ]
    sheet = sheet_of(drawings, data.facts.get("class_names", []))
    with files.publishing(job.outputs) as staged:
        contact_sheet.write(staged / folders.CONTACT_SHEET, sheet)
    return True


def sheet_of(drawings: Sequence[tuple[Drawing, str]], class_names: Sequence[str]) -> Image.Image:
    """Lays out drawings, each with the name of its example, above one legend."""
    tiles = [contact_sheet.Tile(each.picture, each.caption, origin) for each, origin in drawings]
    colours = {label: colour for each, _ in drawings for label, colour in each.legend.items()}
    legend = {
        f"{label}: {class_name(label, class_names)}": colours[label] for label in sorted(colours)
    }
    return contact_sheet.draw(tiles, legend)


def _drawings(job: Job, data: Data, source: Source, count: int) -> Iterator[tuple[int, Drawing]]:
    """Draws examples from all over the source, each with its own augmentation."""
    for index in sorted(epoch_order(0, 0, len(source))[:count].tolist()):
        try:
            with tf.device("CPU:0"):
                key = tf.constant([job.settings.seed, index], tf.int64)
                example = source.example(tf.constant(index, tf.int64), key)
        except (tf.errors.OpError, UserError):  # Whatever needs this example will name the fault.
            continue
        arrays = {field: np.asarray(value) for field, value in example.items()}
        if drawing := job.task_class.draw_example(arrays, data.facts):
            yield index, drawing


def sources_by_use(data: Data) -> dict[str, Source]:
    return {use: source for use, source in (("train", data.train), ("eval", data.eval)) if source}


def class_name(label: int, class_names: Sequence[str]) -> str:
    if not class_names:
        return str(label)
    return class_names[label] if 0 <= label < len(class_names) else _NO_CLASS
