"""After a worker is lost, another saves the last whole step. No checkpoint is due before that."""

import os
import signal
from pathlib import Path

import pytest

from official.run.checkpoints import Checkpoints
from tests.distribute.support import TOY, final_hash, reading
from tests.support import processes, records, run, slow_toy
from tests.support.processes import Process

pytestmark = pytest.mark.quiet


@pytest.mark.parametrize(
    ("layout", "lost", "how"),
    [
        ("--num_workers 2 --num_gpus 2", 1, signal.SIGKILL),
        ("--num_workers 2", 0, signal.SIGSTOP),
        ("--num_workers 3 -ds horovod", 0, signal.SIGKILL),
        ("--num_workers 2 -ds horovod", 1, signal.SIGSTOP),
    ],
)
def test_the_saved_step_is_the_last_and_leads_to_the_undisturbed_hash(
    layout, lost, how, undisturbed
):
    if "horovod" in layout:
        processes.require_horovod()
    Path("hold-train").touch()
    with Process(*TOY, layout, "--peer_timeout 6") as job:
        job.wait_for("step 3 ")
        os.kill(reading("train", lost), how)
        assert job.finish(60).status == 1, job.output
    assert f"Error: Worker {lost} " in job.output

    steps = Checkpoints(Path("run")).steps()
    logged = records("run", "train")[-1]["step"]  # A step is logged while the next one runs.
    assert steps in ([logged], [logged + 1], [logged + 2]), job.output
    assert steps == [logged] or lost == 0
    Path("hold-train").unlink()
    run((slow_toy.SlowSettings, slow_toy.load_task()), slow_toy.FLAGS, "--model_dir run")
    assert final_hash() == undisturbed
