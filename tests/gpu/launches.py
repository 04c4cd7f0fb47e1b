"""Starts the launches of `plan` in the background, on mock GPUs or on this machine's cards."""

import functools
import os
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf

from tests.datasets.writers import save, write_class_folders, write_idx_set
from tests.detr.support import coco_content, write_coco
from tests.gpu import mock, plan
from tests.gpu.mock import compiler
from tests.gpu.plan import ON_CARDS
from tests.support import ROOT, processes
from tests.unet.scenarios import write_pairs

mock_only = pytest.mark.skipif(ON_CARDS, reason="Only the mock GPU can count this.")
_SECONDS = 1500


@functools.cache
def _library_or_reason():
    try:
        return compiler.library(), None
    except compiler.DoesNotFit as misfit:
        return None, str(misfit)


def mock_environment(gpus, **options):
    library, reason = _library_or_reason()
    processes.require(library, reason)
    return mock.environment(library, gpus, **options)


def card_environment(gpus):
    cards = len(tf.config.list_physical_devices("GPU"))
    if cards < gpus:
        pytest.skip(f"This takes {gpus} cards, and the machine has {cards}.")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(cards)))
    return {
        "CUDA_VISIBLE_DEVICES": ",".join(visible.split(",")[:gpus]),
        "NVIDIA_TF32_OVERRIDE": "0",  # TF32 rounds more than the tolerances allow.
        "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    }


def write_data(folder):
    """20 training examples for each model, and two pictures to predict."""
    write_idx_set(folder / "mnist")
    write_class_folders(folder / "resnet", train=10, val=3)
    write_pairs(folder / "unet/train", count=20)
    write_pairs(folder / "unet/val", count=3, seed=1)
    write_coco(folder / "detr/train", _coco_of_one_size([0, 3, 1, 2] * 5))
    write_coco(folder / "detr/valid", coco_content([3, 0, 1]))
    for index in range(2):
        pixels = np.random.RandomState(index).randint(0, 256, (28, 28 + 9 * index), np.uint8)
        save(folder / f"inputs/{index}.png", pixels)


def _coco_of_one_size(counts):
    content = coco_content(counts)
    content["images"] = [image | {"height": 40, "width": 48} for image in content["images"]]
    return content


class Launches(ThreadPoolExecutor):
    """Runs `jobs`, in one launch for each layout."""

    def __init__(self, root, jobs):
        # NCCL may hang if two clusters share cards.
        super().__init__(max_workers=1 if ON_CARDS else 2)
        self._root, self._running, self._started = root, [], {}
        write_data(root / "data")
        for name in plan.LAUNCHES:
            if wanted := [job.name for job in jobs if job.launch == name]:
                self._started[name] = self.submit(self._launch, name, wanted)

    def __exit__(self, *_):
        self.shutdown(wait=False, cancel_futures=True)
        for process in self._running:
            process.kill()

    def seen(self, job):
        """Waits for the job's launch, and returns what `jobs.do` returned there."""
        done = self._started[job.launch].result()
        path = self._root / f"{job.name}.pickle"
        # A crash does not undo the jobs before it, but a cluster must also end well.
        ended_well = done.status == 0 or not plan.LAUNCHES[job.launch].is_cluster
        assert path.exists() and ended_well, f"Status {done.status}:\n{done.output[-3000:]}"
        seen = pickle.loads(path.read_bytes())
        assert "error" not in seen, seen["error"]
        return seen

    def _launch(self, name, wanted):
        launch = plan.LAUNCHES[name]
        if "horovod" in launch.flags:
            processes.require_horovod()
        env = card_environment(launch.gpus) if ON_CARDS else mock_environment(launch.gpus)
        command = processes.PYTHON, "-m tests.gpu.jobs --model_dir", self._root / name, launch.flags
        env["GPU_JOBS"] = " ".join(wanted)
        with processes.Process(*command, env=env, cwd=self._root) as process:
            self._running.append(process)
            return process.finish(_SECONDS)
