"""A SavedModel, which holds the preprocessing and needs only TensorFlow."""

import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from official import files
from official.errors import UserError
from official.layers import convolution
from official.run.exports import writing_in_tensorflow
from official.serving import checking, description, examples, tasks
from official.serving.predicting import Arrays, Predictions, as_arrays
from official.training import export
from official.training.serving import LONE_OUTPUT, ImageServing, Serving, Tensors
from official.training.task import Endpoint, Task

log = logging.getLogger(__name__)

_MARK = Path("assets.extra/samestep")  # TensorFlow leaves that folder to others.
_SAVED_MODEL_PART = re.compile(
    r"saved_model\.pb|fingerprint\.pb|assets|variables(/variables\.(index|data-\d+-of-\d+))?"
)
_UNKNOWN_TO_REST = (tf.uint16, tf.float16)  # TensorFlow Serving reads neither from JSON.
_TOLERANCE = 1e-3  # Of a task's own endpoints.


class _Signature(NamedTuple):
    """A function of the SavedModel."""

    function: Callable[..., Any]
    inputs: list[tf.TensorSpec]
    cases: Callable[[], Iterator[tuple[Sequence[Any], Arrays]]]  # Inputs, and their outputs.
    tolerance: float = _TOLERANCE
    meanings: Mapping[str, str] = {}
    left_to_caller: Mapping[str, Any] = {}


def write(task: Task[Any], folder: Path) -> None:
    """Writes `serve`, `serve_bytes` and any endpoints. It deletes only a SavedModel of ours."""
    with convolution.in_2d(), files.replacing_folder(folder) as staged:
        signatures = _signatures_of(task)
        archive = keras.export.ExportArchive()
        archive.track(task.model)
        for name, signature in signatures.items():
            function = tf.autograph.experimental.do_not_convert(signature.function)
            archive.add_endpoint(name, function, signature.inputs)
        with writing_in_tensorflow(folder):
            archive.write_out(str(staged), verbose=False)

        loaded = tf.saved_model.load(str(staged))
        described = {name: _check(task, loaded, name, each) for name, each in signatures.items()}
        default = next(iter(described.values()))
        content = description.of_model(task, "saved_model") | default | {"signatures": described}
        (staged / "saved_model.json").write_bytes(files.as_json(content))

        (staged / _MARK).parent.mkdir()
        (staged / _MARK).write_text("Samestep's next export to this folder replaces it.\n")
        _check_all_is_superseded(folder, staged)
        if files.exists(folder / "saved_model.pb") and not files.exists(folder / _MARK):
            _keep_beside(folder if files.in_bucket(folder) else folder.resolve())
    log.info(f"The SavedModel is in {folder}")


def _signatures_of(task: Task[Any]) -> dict[str, _Signature]:
    """The first is the default."""
    signatures = {}
    if serving := tasks.to_export(task):
        predictions = Predictions(serving)
        signatures["serve"] = _for_arrays(serving, predictions)
        if serving.input.dtype in _UNKNOWN_TO_REST:
            signatures["serve_floats"] = _for_floats(signatures["serve"])
        if isinstance(serving, ImageServing) and examples.takes_usual_images(serving):
            signatures["serve_bytes"] = _for_bytes(serving, predictions)
    for name, endpoint in task.endpoints().items():
        signatures[name] = _for_endpoint(name, endpoint)
    return signatures


def _for_arrays(serving: Serving, predictions: Predictions) -> _Signature:
    def serve(inputs: tf.Tensor) -> Any:
        outputs = serving.serve(inputs)
        return outputs[LONE_OUTPUT] if list(outputs) == [LONE_OUTPUT] else outputs

    def cases() -> Iterator[tuple[Sequence[Any], Arrays]]:
        for row in examples.rows(serving):
            yield [row[None]], _as_batch(predictions.outputs_of(row))

    reading = description.preprocessing(serving, steps=None, python=None)
    meanings = serving.output_meanings
    return _Signature(serve, [serving.input], cases, serving.tolerance, meanings, reading)


def _for_floats(serve: _Signature) -> _Signature:
    """Takes the same values as `serve`, but as float32, which holds each of them exactly."""
    [spec] = serve.inputs

    def serve_floats(inputs: tf.Tensor) -> Any:
        converted = tf.saturate_cast(inputs, spec.dtype)
        if spec.dtype.is_integer:
            message = f"The values must be whole numbers from 0 to {spec.dtype.max}."
            tf.debugging.assert_equal(tf.cast(converted, tf.float32), inputs, message)
        return serve.function(converted)

    def cases() -> Iterator[tuple[Sequence[Any], Arrays]]:
        for [inputs], expected in serve.cases():
            yield [tf.cast(inputs, tf.float32)], expected

    inputs = [tf.TensorSpec(spec.shape, tf.float32, spec.name)]
    return serve._replace(function=serve_floats, inputs=inputs, cases=cases)


def _for_bytes(serving: ImageServing, predictions: Predictions) -> _Signature:
    def serve_one(rgb: tf.Tensor) -> Tensors:
        image = rgb
        if serving.input.shape[-1] == 1:  # The mean, rounded down.
            image = tf.cast(tf.reduce_sum(tf.cast(rgb, tf.int32), -1, keepdims=True) // 3, tf.uint8)
        outputs = serving.serve(image[None])
        return serving.in_one_shape({name: rows[0] for name, rows in outputs.items()})

    def cases() -> Iterator[tuple[Sequence[Any], Arrays]]:
        with files.temporary_folder() as folder:
            for path in examples.write_files(serving, Path(folder)):
                outputs = tf.nest.map_structure(tf.constant, predictions.outputs_of(path))
                yield [[path.read_bytes()]], _as_batch(as_arrays(serving.in_one_shape(outputs)))

    function, inputs = export.for_encoded_images(serve_one, serving.facts.get("pixel_range"))
    return _Signature(function, inputs, cases, serving.tolerance, serving.output_meanings)


def _for_endpoint(name: str, endpoint: Endpoint) -> _Signature:
    function, specs, *given = endpoint

    def cases() -> Iterator[tuple[Sequence[Any], Arrays]]:
        try:
            inputs = given[0] if given else tf.nest.map_structure(examples.made_up, specs)
            outputs = as_arrays(function(*inputs))
        except Exception as error:  # A model's own endpoint may refuse inputs in any way.
            raise UserError(
                f"The endpoint {name} cannot be checked, since it fails on its inputs: {error}.",
                advice="Give it a list of tensors that it takes, as a third item.",
            ) from None
        yield inputs, outputs

    return _Signature(function, specs, cases)


def _as_batch(rows: Arrays) -> Arrays:
    return {name: values[None] for name, values in rows.items()}


def _check(task: Task[Any], loaded: Any, name: str, signature: _Signature) -> dict[str, Any]:
    """Runs a function of the saved file, and returns its part of the JSON."""
    saved = getattr(loaded, name)
    pairs = ((as_arrays(saved(*inputs)), expected) for inputs, expected in signature.cases())
    what = f"The SavedModel's {name}"
    agreement = checking.compare(pairs, signature.tolerance, what, task.settings.dtype)
    log.info(f"Its {name} agrees with prediction: {agreement}.")

    _, inputs = loaded.signatures[name].structured_input_signature
    outputs = loaded.signatures[name].structured_outputs
    return description.of_function(
        inputs.values(), outputs, signature.meanings, signature.left_to_caller, agreement
    )


def _check_all_is_superseded(folder: Path, staged: Path) -> None:
    for name in files.files_below(folder):
        is_replaced = _SAVED_MODEL_PART.fullmatch(str(name)) or (staged / name).exists()
        is_staging = name.parts[0].startswith(files.PARTIAL)
        if not is_staging and ((folder / name).is_symlink() or not is_replaced):
            raise UserError(
                f"{folder} holds other files, such as {name}.",
                advice="Give --export_dir a new folder.",
            )


def _keep_beside(folder: Path) -> None:
    kept = folder.with_name(f"{folder.name}.{files.EARLIER}-{files.time_stamp()}")
    with files.replacing_folder(kept) as staged:
        for name in files.files_below(folder):
            if not name.parts[0].startswith(files.PARTIAL):
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                with files.open_bytes(folder / name) as old, (staged / name).open("wb") as new:
                    shutil.copyfileobj(old, new)
    log.warning(f"{folder} held a SavedModel that may not be ours. It is kept as {kept}")
