"""Exports that are one file, for ONNX Runtime, LiteRT or Keras, with what their callers need."""

import contextlib
import copy
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import tensorflow as tf

from official import files
from official.errors import UserError
from official.layers import convolution
from official.serving import checking, description, examples, standalone, tasks
from official.serving.formats import Format, Keras, Runner, graph_of
from official.serving.predicting import Arrays, Predictions, as_arrays
from official.training.export import Export
from official.training.optional_flags import ExportSizeFlags, MirrorFlags
from official.training.serving import Serving
from official.training.task import Task

log = logging.getLogger(__name__)

_MOST_LETTERS = 600  # Of a converter's message, which may hold the whole graph.


def write(task: Task[Any], form: Format, folder: Path) -> None:
    """Writes the file, its JSON and any Python into `folder`. An earlier export is kept."""
    with files.publishing(folder) as staged, _explaining_failure(task, form), convolution.in_2d():
        serving = tasks.to_export(task)
        if serving is None:
            serving = Serving(task) if isinstance(form, Keras) else tasks.FirstEndpoint(task)
        steps = None if form.can_resize else serving.standalone()
        python = standalone.source(serving, steps)
        python_name = f"{form.name}_steps.py"
        shipped = standalone.load(python or "")
        export = _export_of(serving, form, shipped if steps else None)

        content = form.convert(export)
        with files.writing(folder / form.file_name):
            (staged / form.file_name).write_bytes(content)
            if python:
                (staged / python_name).write_text(python)

        graph = graph_of(export).get_concrete_function()
        outputs = graph.structured_outputs
        run = _naming_a_lone_output(form.open(staged / form.file_name), list(outputs))
        if tasks.has_serving(task):
            pairs = _beside_prediction(serving, graph, run, shipped)
        else:
            pairs = _beside_the_function(serving, run)
        agreement = checking.compare(pairs, serving.tolerance, form.file_name)

        left_to_caller = description.preprocessing(serving, steps, python_name if python else None)
        described = description.of_model(task, form.name) | description.of_function(
            [export.input], outputs, serving.output_meanings, left_to_caller, agreement
        )
        with files.writing(folder):
            (staged / f"{form.file_name}.json").write_bytes(files.as_json(described))
    log.info(f"The export agrees with prediction: {agreement}.")
    log.info(f"The export is {folder / form.file_name}, and {form.file_name}.json describes it.")
    if python:
        log.info(f"{folder / python_name} does what is left to the caller.")


def _export_of(serving: Serving, form: Format, steps: ModuleType | None) -> Export:
    """All of `serve`, or only the network if `steps` do the rest."""
    serving = copy.copy(serving)
    serving.may_loop = False
    spec = serving.input
    if size := _size_asked_for(serving):
        spec = tf.TensorSpec([spec.shape[0], *size, spec.shape[-1]], spec.dtype, spec.name)
    if steps:
        spec = _prepared(serving, spec, steps)
    if spec.dtype == tf.uint16:  # Few runtimes have it.
        spec = tf.TensorSpec(spec.shape, tf.float32, spec.name)
    if not isinstance(form, Keras):
        return Export(serving.infer if steps else serving.serve, spec)

    if isinstance(serving.settings, MirrorFlags) and serving.settings.tta_flip:
        raise UserError(
            "A Keras model is the network alone, without mirroring.", advice="Give --notta_flip."
        )
    model = serving.keras_model()
    spec = tf.TensorSpec(spec.shape, model.inputs[0].dtype, spec.name)
    name = "logits" if steps else _name_of_first_output(serving)

    def call(inputs: tf.Tensor) -> Any:
        outputs = model(inputs)
        return outputs if tf.nest.is_nested(outputs) else {name: outputs}

    return Export(call, spec, model=model)


def _name_of_first_output(serving: Serving) -> str:
    graph = graph_of(Export(serving.serve, serving.input)).get_concrete_function()
    return next(iter(graph.structured_outputs))


def _prepared(serving: Serving, spec: tf.TensorSpec, steps: ModuleType) -> tf.TensorSpec:
    """What `preprocess` makes of inputs that fit `spec`."""
    graph = tf.function(serving.preprocess, autograph=False).get_concrete_function(spec)
    shape, dtype = graph.structured_outputs.shape, graph.structured_outputs.dtype
    if size := _size_asked_for(serving):  # The graph may not show what follows from that.
        [example, *_] = examples.rows(serving, size)
        shape = [shape[0], *steps.preprocess(example).shape]
    return tf.TensorSpec(shape, dtype, spec.name)


def _size_asked_for(serving: Serving) -> Sequence[int] | None:
    settings = serving.settings
    sides = settings.export_size if isinstance(settings, ExportSizeFlags) else ()
    return [sides[0], sides[-1]] if sides else None  # One number stands for a square.


def _beside_prediction(
    serving: Serving, graph: Any, run: Runner, python: ModuleType
) -> Iterator[tuple[Arrays, Arrays]]:
    """Uses the export as its caller will, on arrays and on files, beside prediction.

    `graph` is the export's concrete function in TensorFlow.
    """
    predictions = Predictions(serving)
    size = _size_asked_for(serving)
    input_type = graph.inputs[0].dtype.as_numpy_dtype
    has_steps = hasattr(python, "preprocess")
    with files.temporary_folder() as folder:
        sources: list[Any] = list(examples.rows(serving, size))
        if examples.takes_usual_images(serving):
            sources += examples.write_files(serving, Path(folder), size)
        for source in sources:
            array = python.read_image(source) if isinstance(source, Path) else np.asarray(source)
            row = python.preprocess(array) if has_steps else array.astype(input_type)
            outputs = run(row[None])
            # This also covers the outputs that prediction lacks.
            yield outputs, as_arrays(graph(tf.constant(row[None].astype(input_type))))

            found = {name: values[0, ...] for name, values in outputs.items()}
            if has_steps:
                found = as_arrays(python.postprocess(found, array))
            yield found, _without_strings(predictions.outputs_of(source))


def _beside_the_function(serving: Serving, run: Runner) -> Iterator[tuple[Arrays, Arrays]]:
    """For a task that does not predict. Its function may take and give any shapes."""
    batch = np.stack(examples.rows(serving))
    yield run(batch), _without_strings(as_arrays(serving.serve(tf.constant(batch))))


def _without_strings(outputs: Arrays) -> Arrays:
    return {name: values for name, values in outputs.items() if values.dtype.kind not in "OS"}


def _naming_a_lone_output(run: Runner, names: Sequence[str]) -> Runner:
    """A Keras file does not keep its name."""
    if len(names) > 1:
        return run
    return lambda batch: dict(zip(names, run(batch).values(), strict=True))


@contextlib.contextmanager
def _explaining_failure(task: Task[Any], form: Format) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # Each converter and runtime has errors of its own.
        reason = " ".join(str(error).split())[:_MOST_LETTERS].rstrip(".")
        raise UserError(
            f"{task.settings.model} cannot be exported as {form.name}: {reason}.",
            advice="Try another --export_format.",
        ) from None
