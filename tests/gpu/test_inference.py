"""A run that a GPU trained evaluates, predicts and exports there as on a CPU."""

import collections
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from tests.gpu import plan
from tests.support import run

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("job", plan.REFERENCES.values())]


def on_cpu(job, on_gpu, *arguments):
    """Runs a mode in this process, which sees no GPU, on a copy of the run."""
    shutil.copytree(on_gpu["folder"], "run")
    return run(job.model, "--model_dir run --num_gpus 0 --nodeterministic", *arguments)


def assert_close(ours, expected):
    tf.nest.assert_same_structure(ours, expected)
    for value, wanted in zip(tf.nest.flatten(ours), tf.nest.flatten(expected), strict=True):
        is_float = isinstance(wanted, float)
        assert value == (pytest.approx(wanted, rel=1e-3, abs=1e-5) if is_float else wanted)


def convolutions(export_dir):
    saved = SavedModel.FromString(Path(export_dir, "saved_model.pb").read_bytes())
    functions = saved.meta_graphs[0].graph_def.library.function
    ops = [node.op for function in functions for node in function.node_def]
    return collections.Counter(op for op in ops if op.startswith("Conv"))


def test_evaluation_repeats_that_of_training_and_is_close_to_a_cpu(seen, job):
    on_gpu = seen(job)
    assert on_gpu["eval"]["device"] == "GPU"
    assert on_gpu["eval"]["eval"] == on_gpu["results"]["eval"]
    assert_close(on_gpu["eval"]["eval"], on_cpu(job, on_gpu, "--mode eval")["eval"])


def test_predictions_are_close_to_a_cpu(seen, job):
    def content(prediction):
        """Without the paths of pictures, but with the pixels of a mask."""
        if "mask" in prediction:
            return np.asarray(Image.open(prediction["mask"])).tolist()
        return prediction["detections" if job.model == "detr" else "top"]

    on_gpu = seen(job)
    expected = on_cpu(job, on_gpu, "--mode predict --inputs", on_gpu["inputs"])["predictions"]
    ours = on_gpu["predict"]["predictions"]
    assert len(ours) == 2
    assert all(map(content, ours))
    assert_close(list(map(content, ours)), list(map(content, expected)))


def test_an_export_holds_the_same_2d_convolutions_as_from_a_cpu(seen, job):
    on_gpu = seen(job)
    on_cpu(job, on_gpu, "--mode export --export_dir export")
    assert convolutions(on_gpu["export"]) == convolutions("export")
    assert set(convolutions("export")) == {"Conv2D"}
