"""Exports that are one file: for ONNX Runtime, LiteRT or Keras."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf

from official import files
from official.errors import UserError
from official.layers import convolution
from official.serving import checking, description
from official.serving.formats import Format
from official.training.task import Task

log = logging.getLogger(__name__)

_MOST_LETTERS = 600  # Of a converter's message, which may hold the whole graph.


def write(task: Task[Any], form: Format, folder: Path) -> None:
    """Writes the file and its JSON beside what `folder` holds. An earlier export is kept."""
    with files.publishing(folder) as staged:
        path = staged / form.file_name
        with _explaining_failure(task, form), convolution.in_2d():
            export = form.export_of(task)
            inputs = checking.probe(export.input, task.data.facts)
            expected = checking.as_arrays(export.function(inputs))
            content = form.convert(export)
            with files.writing(folder / form.file_name):
                path.write_bytes(content)
            found = form.run(path, inputs.numpy())
        if len(found) == len(expected) == 1:  # Keras does not name a lone output.
            found = dict(zip(expected, found.values(), strict=True))
        agreement = checking.compare(found, expected, export.tolerance, form.file_name)

        outputs = {name: _spec_of(array, export.input) for name, array in found.items()}
        described = description.of_model(task, form.name) | description.of_function(
            task, [export.input], outputs, export.preprocessing, agreement
        )
        with files.writing(folder):
            Path(f"{path}.json").write_bytes(files.as_json(described))
    log.info(f"Against the checkpoint, it has {agreement}.")
    log.info(f"The export is {folder / form.file_name}, and {form.file_name}.json describes it.")


@contextlib.contextmanager
def _explaining_failure(task: Task[Any], form: Format) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each converter and runtime has errors of its own.
        reason = " ".join(str(error).split())[:_MOST_LETTERS]
        raise UserError(
            f"{task.settings.model} cannot be exported as {form.name}: {reason}\n"
            "Try another --export_format."
        ) from None


def _spec_of(output: Any, input_spec: tf.TensorSpec) -> tf.TensorSpec:
    """An axis that is free in the input is taken to be free in an output of as many axes."""
    free = [size is None for size in input_spec.shape]
    if output.ndim != len(free):
        free = free[:1] + [False] * output.ndim
    shape = [None if is_free else size for size, is_free in zip(output.shape, free, strict=False)]
    return tf.TensorSpec(shape, tf.as_dtype(output.dtype))
