"""A SavedModel, which holds the preprocessing and needs only TensorFlow."""

import logging
import re
import shutil
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from official import files
from official.errors import UserError
from official.layers import convolution
from official.run.exports import writing_in_tensorflow
from official.serving import checking, description, hooks
from official.serving.checking import Agreement
from official.training.task import Endpoint, Task

log = logging.getLogger(__name__)

_MARK = Path("assets.extra/samestep")  # TensorFlow leaves that folder to others.
_SAVED_MODEL_PART = re.compile(
    r"saved_model\.pb|fingerprint\.pb|assets|variables(/variables\.(index|data-\d+-of-\d+))?"
)
_TOLERANCE = 1e-3


def write(task: Task[Any], folder: Path) -> None:
    """Writes the task's endpoints. It deletes only an earlier SavedModel of ours."""
    with convolution.in_2d(), files.replacing_folder(folder) as staged:
        endpoints = dict(task.endpoints())
        if for_bytes := hooks.call(task, "bytes_endpoint"):
            endpoints.setdefault("serve_bytes", for_bytes)
        archive = keras.export.ExportArchive()
        archive.track(task.model)
        for name, (function, signature) in endpoints.items():
            archive.add_endpoint(
                name, tf.autograph.experimental.do_not_convert(function), signature
            )
        with writing_in_tensorflow(folder):
            archive.write_out(str(staged), verbose=False)

        loaded = tf.saved_model.load(str(staged))
        described = {name: _describe(task, loaded, name, endpoints[name]) for name in endpoints}
        default = next(iter(described.values()))
        content = description.of_model(task, "saved_model") | default | {"signatures": described}
        (staged / "saved_model.json").write_bytes(files.as_json(content))

        (staged / _MARK).parent.mkdir()
        (staged / _MARK).write_text("Samestep's next export to this folder replaces it.\n")
        _check_all_is_superseded(folder, staged)
        if (folder / "saved_model.pb").exists() and not (folder / _MARK).exists():
            _keep_beside(folder.resolve())
    log.info(f"The SavedModel is in {folder}")


def _describe(task: Task[Any], loaded: Any, name: str, endpoint: Endpoint) -> dict[str, Any]:
    agreement = _check(task, getattr(loaded, name), name, endpoint)
    signature = loaded.signatures[name]
    _, inputs = signature.structured_input_signature
    outputs = signature.structured_outputs
    return description.of_function(task, inputs.values(), outputs, {}, agreement)


def _check(task: Task[Any], saved: Any, name: str, endpoint: Endpoint) -> Agreement | None:
    function, signature = endpoint
    try:
        inputs = tf.nest.map_structure(
            lambda spec: checking.probe(spec, task.data.facts), signature
        )
        expected = checking.as_arrays(function(*inputs))
    except Exception as error:  # A model's own endpoint may refuse such inputs in any way.
        log.warning(f"{name} is not checked, since it fails on made-up inputs: {error}")
        return None

    found = checking.as_arrays(saved(*inputs))
    try:
        # In 16 bits, a graph that fuses ops rounds too differently for any limit to be safe.
        tolerance = _TOLERANCE if task.settings.dtype == "fp32" else None
        agreement = checking.compare(found, expected, tolerance, f"The SavedModel's {name}")
    except UserError:
        again = checking.as_arrays(function(*inputs))
        if all(np.array_equal(again[key], expected[key]) for key in expected):
            raise
        log.warning(f"{name} is not checked, since its outputs are random.")
        return None
    log.info(f"Against the checkpoint, {name} has {agreement}.")
    return agreement


def _check_all_is_superseded(folder: Path, staged: Path) -> None:
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        is_replaced = _SAVED_MODEL_PART.fullmatch(str(name)) or (staged / name).exists()
        is_staging = name.parts[0].startswith(files.PARTIAL)
        if not is_staging and (path.is_symlink() or not is_replaced):
            raise UserError(
                f"{folder} holds other files, such as {name}.",
                advice="Give --export_dir a new folder.",
            )


def _keep_beside(folder: Path) -> None:
    kept = folder.with_name(f"{folder.name}.{files.EARLIER}-{files.time_stamp()}")
    with files.replacing_folder(kept) as staged:
        staging = shutil.ignore_patterns(f"{files.PARTIAL}*")
        shutil.copytree(folder, staged, ignore=staging, dirs_exist_ok=True)
    log.warning(f"{folder} held a SavedModel that may not be ours. It is kept as {kept}")
