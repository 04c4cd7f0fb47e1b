"""Programs that were written against the core of 0.2.0, by its names of then."""

import contextlib
import json
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from official.training.audit import Audit
from official.training.console import Console
from official.training.job import Job
from official.training.profiling import Profiler

from official.datasets.order import Plan
from official.distribute.layout import Layout
from official.distribute.team import Team
from official.training import figures, model_dir
from official.training.evaluation import Evaluator
from official.training.loop import Loop
from official.training.step import TrainStep
from tests.support import processes, records
from tests.support.processes import PYTHON
from tests.support.toy import regression, source, toy


@pytest.fixture
def job():
    """w starts at 0, and a step at the rate 1 takes it to the mean of x, which is 3."""
    data = source(x=[1, 2, 3, 6])
    settings_class, task_class = toy(regression, data, data)
    given = {"model_dir": "run"}
    team = Team(tf.distribute.OneDeviceStrategy("/CPU:0"))
    layout = Layout("one_device", 0)
    return Job(task_class, settings_class.create(given), given, layout, team, side_by_side=1)


@pytest.fixture
def restored(job):
    job.task, state = job.build(job.load_data())
    with contextlib.ExitStack() as stack:
        job.lock(stack)
        job.restore(state, None)
        yield job


def test_a_job_runs(job):
    results = job.run(Console())
    assert (results["step"], results["eval"]["loss"]) == (1, (4 + 1 + 0 + 9) / 2 / 4)
    config = model_dir.read_config("run", "toy")
    assert config == json.loads(Path("run/config.json").read_text())
    longer = model_dir.resolve(type(job.settings), {"train_epochs": 2}, config)
    assert list(model_dir.changes(longer, config)) == [("train_epochs", "1", "2")]


def test_a_job_runs_stage_by_stage(restored):
    assert restored.first_line(restored.task.data) == "Data: a toy; 4 to train, 4 to evaluate"
    assert restored.train()["eval"] == restored.eval()["eval"]
    assert float(restored.task.model.w) == 3


def test_a_loop_is_driven_by_hand(restored):
    job = restored
    loop = Loop(job.task, job.state, job.team, job.plan, 1, job.folder, is_saved=False)
    loop.train_step()
    assert loop.window_figures()["loss"] == (1 + 4 + 9 + 36) / 2 / 4
    assert loop.run()
    assert [record["step"] for record in records("run", "eval")] == [1]


def test_a_step_is_taken_audited_and_evaluated_by_hand(restored):
    task, team, plan = restored.task, restored.team, Plan(4, 1, 1)
    share = {"x": tf.constant([1.0, 2, 3, 6]), "id": tf.range(4), "key": tf.zeros([4, 2], tf.int64)}
    spec = {name: tf.TensorSpec([None, *v.shape[1:]], v.dtype) for name, v in share.items()}
    step = TrainStep(task, restored.state.optimizer, team, plan, spec, side_by_side=1)
    with Profiler((), team, restored.folder) as profiler, profiler.step(1):
        totals = step.sum([share], size=4, loss_scale=1.0, signals=[1, 0])
    assert (totals.sums["loss/toy"], list(totals.signals), step.gradient(totals)) == (
        25,
        [1, 0],
        [-3],
    )
    assert figures.summarize(task, totals.sums)["loss"] == 25 / 4
    step.update(totals, rate=1.0, loss_scale=1.0)
    Audit(task, team, plan, restored.folder).record(1, [share], totals, step)
    assert json.loads(Path("run/audit.jsonl").read_text().splitlines()[1])["step"] == 1
    assert Evaluator(task, source(x=[5]), team, 1, side_by_side=1).run()["loss"] == 2


SAVE_AS_RELEASED = """
import keras, numpy as np
from official.{model} import model
assert "release" in model.__file__
network = model.build{arguments}
network.save("{model}.keras")
np.save("{model}.npy", network(np.ones([1, 8, 8, 3], np.float32)))
"""


@pytest.mark.slow
def test_keras_files_of_resnet_and_the_u_net_load_side_by_side(release):
    import official.resnet.model
    import official.unet.model  # noqa: F401

    models = {"resnet": (20, 3), "unet": (3, 2, 1, 4)}
    program = "".join(SAVE_AS_RELEASED.format(model=m, arguments=a) for m, a in models.items())
    Path("save.py").write_text(program)
    done = processes.finish(PYTHON, "save.py", env={"PYTHONPATH": str(release)})
    assert done.status == 0, done.output
    for model in models:
        outputs = keras.saving.load_model(f"{model}.keras")(np.ones([1, 8, 8, 3], np.float32))
        np.testing.assert_allclose(outputs, np.load(f"{model}.npy"), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("module", ["resnet.formats", "unet.masks", "detr.coco", "datasets.idx"])
@pytest.mark.slow
def test_an_old_path_may_be_the_first_import(module):
    done = processes.finish(PYTHON, "-c", Path(f"import official.{module}"))
    assert done.status == 0, done.output
