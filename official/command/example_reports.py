"""Turns a task's `ExampleReport` into a table of all examples and a sheet of mistakes."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from PIL import Image

from official.command.data import sheets
from official.datasets.source import Source
from official.outputs import contact_sheet, example_table
from official.training.example_report import ExampleReport
from official.training.task import Task

_MISTAKES_DRAWN = 12


class Files(NamedTuple):
    """What is saved beside `results.json`, by name."""

    tables: dict[str, bytes]
    pictures: dict[str, Image.Image]


def files_of(task: Task[Any], records: Mapping[str, np.ndarray]) -> Files:
    """`records` are those of an evaluation of `task.data.eval`, with the model's weights."""
    source = task.data.eval
    report = task.report_examples(records)
    if source is None or report is None:
        return Files({}, {})
    folder = task.data.name_prefix(task.settings)
    names = [source.name(index).removeprefix(folder) for index in range(len(source))]
    columns = {title: np.asarray(values).tolist() for title, values in report.columns.items()}
    table = example_table.as_csv({"example": names, **columns})
    sheet = _draw_mistakes(report, source, task.data.facts.get("class_names", []))
    return Files({"scores_by_example": table}, {"worst_mistakes": sheet})


def _draw_mistakes(report: ExampleReport, source: Source, class_names: list[str]) -> Image.Image:
    worst_first = np.argsort(-report.wrongness, kind="stable")[:_MISTAKES_DRAWN]
    drawings = []
    for index in worst_first[report.wrongness[worst_first] > 0].tolist():
        with tf.device("CPU:0"):
            example = {field: np.asarray(value) for field, value in source.peek(index).items()}
        drawings.append((report.draw(index, example), os.path.basename(source.name(index))))
    if not drawings:
        return contact_sheet.draw([], legend={"No mistakes": np.full(3, 255)})
    return sheets.sheet_of(drawings, class_names)
