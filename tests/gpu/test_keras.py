"""`api.fit` on GPUs: stock batch norm, dropout and augmentation give one hash."""

import json
import re
from pathlib import Path

import pytest

from tests.fitting.test_scripts import command, seen_in
from tests.gpu.launches import mock_environment, mock_only
from tests.gpu.mock import Event
from tests.gpu.test_counts import total
from tests.support import processes
from tests.support.processes import PYTHON

pytestmark = [pytest.mark.slow, mock_only]


def test_one_gpu_gives_the_bits_of_three_and_of_two_workers():
    def run(**flags):
        arguments = command(cpu_fallback=False, **flags)
        return seen_in(processes.finish(*arguments, env=mock_environment(gpus=3), timeout=900))

    assert run(num_gpus=1) == run(num_gpus=3) == run(num_gpus=1, num_workers=2)


def test_a_split_step_makes_few_copies_however_many_batch_norms_it_has():
    script = PYTHON, "-m tests.gpu.counted_fit"
    done = processes.finish(*script, env=mock_environment(gpus=2), timeout=900)
    assert done.status == 0, done.output
    _, *lines = re.findall("EVENTS (.*)", done.output)  # The first step also makes the weights.
    steps = [[Event(*each) for each in json.loads(line)] for line in lines]
    events = steps[-2]
    for gpu in range(2):
        # A batch is sent ahead, so its copies may be counted with another step's.
        assert 0 < max(total(step, "to_gpu", gpu)[1] for step in steps) <= 20
        copies, count, size = total(events, "from_gpu", gpu)
        # A task's two, and one that tells the optimizer whether the gradient is finite.
        assert count <= 2 + 1 and size <= 64_000, copies
    on_host = [event for event in events if event.kind in ("cpu_kernel", "host_kernel")]
    assert not [event for event in on_host if event.elements >= 16 * 16]


HIDING = """
import keras, numpy as np, tensorflow as tf
tf.config.set_visible_devices([], "GPU")
from official import api
from tests.gpu import mock
model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
model.compile("sgd", "mse")
api.fit(model, np.ones([8, 2]), np.ones(8), num_gpus=2, cpu_fallback=False)
assert not [event for event in mock.take_events() if event.gpu >= 0]
"""


def test_a_script_that_hides_the_gpus_from_itself_still_trains_on_them():
    Path("hiding.py").write_text(HIDING)
    done = processes.finish(PYTHON, "hiding.py", env=mock_environment(gpus=2))
    assert done.status == 0, done.output
    assert "1 x 2 GPU" in done.output
