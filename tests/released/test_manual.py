"""The examples in the manual of 0.3.0 run on today's code."""

import shutil
from pathlib import Path

import pytest
import tensorflow as tf

from tests.support import processes
from tests.support.pages import run_examples
from tests.support.processes import PYTHON

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("page", ["api.md", "using.md"])
def test_the_python_examples_of_a_page_run(page, release):
    run_examples(release("0.3.0") / "docs" / page)


def test_the_task_with_an_endpoint_trains_and_exports(release):
    run_examples(release("0.3.0") / "docs/task.md")
    [folder] = Path("runs").iterdir()
    done = processes.finish(PYTHON, "example.py --mode export --export_dir out --model_dir", folder)
    assert done.status == 0, done.output
    saved = tf.saved_model.load("out")
    assert float(saved.serve([[1.0, 2.0, 3.0]])[0, 0]) == pytest.approx(6, 0.01)


def test_the_worked_example_trains(release):
    shutil.copy(release("0.3.0") / "examples/next_letter.py", ".")
    done = processes.finish(PYTHON, "-m next_letter --num_gpus 2 --max_train_steps 2")
    assert done.status == 0, done.output
