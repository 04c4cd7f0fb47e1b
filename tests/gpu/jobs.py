"""The program of a launch: `python -m tests.gpu.jobs --model_dir ROOT/LAUNCH`, and its flags.

Each job goes through the real command, and leaves what it saw in `ROOT/JOB.pickle`. The variable
`GPU_JOBS` names the jobs that are wanted.
"""

import contextlib
import dataclasses
import os
import pickle
import sys
import traceback
from pathlib import Path
from unittest.mock import patch

from official.command import cli, process
from official.distribute.layout import Layout
from official.engine.observers.observer import Observer
from official.settings import flags
from official.training.settings import Settings
from tests.gpu import mock, plan
from tests.support import classes_of, words

ROOT = Path(sys.argv[2]).parent
LAUNCH = plan.LAUNCHES[Path(sys.argv[2]).name]
JOBS = [job for job in plan.JOBS if job.name in os.environ["GPU_JOBS"].split()]


class Witness(Observer):
    """Notes each step and evaluation. On real cards, their lists of events stay empty."""

    needs_gradient = True

    def __init__(self):
        self.seen = {"steps": []}

    def before_step(self, number):
        _take_events()

    def after_step(self, report):
        step = {
            "events": _take_events(),
            "rows": [len(share["id"]) for share in report.local_batches],
            "image_shape": report.local_batches[0]["image"].shape.as_list(),
            "examples": int(report.sums.examples),
            "losses": {term: float(total) for term, total in report.sums.losses.items()},
            "was_applied": report.was_applied,
        }
        self.seen["steps"].append(step)
        if report.number == 1:
            self.seen["gradient"] = report.gradient

    def after_evaluation(self, metrics):
        self.seen["evaluation_events"] = _take_events()


class Counter(Witness):
    """Counts the next batch with each step, and ends the job before it saves."""

    needs_gradient = False

    class Done(Exception):
        pass

    def __init__(self, is_dry):
        super().__init__()
        self._is_dry = is_dry

    @contextlib.contextmanager
    def watching(self):
        from official.engine.feed import Feed

        read_ahead = Feed.read_ahead

        def read_ahead_and_wait(feed):  # So each step counts the copies of exactly one batch.
            read_ahead(feed)
            feed._next.result()

        mock.set_dry_run(self._is_dry)
        try:
            with patch.object(Feed, "read_ahead", read_ahead_and_wait):
                yield
        finally:
            mock.set_dry_run(False)

    def after_step(self, report):
        super().after_step(report)
        self.seen["steps"][-1]["peak_bytes"] = mock.take_peak_bytes(gpu=0)

    def after_evaluation(self, metrics):
        super().after_evaluation(metrics)
        raise self.Done


def _take_events():
    return mock.take_events() if mock.is_installed() else []


def do(job, run):
    """Returns what was seen. `run` takes a model, its arguments and its observers."""
    folder = ROOT / job.name
    if job.counts:
        counter = Counter(is_dry=job.model != "detr")  # Its loss would divide zeros by zeros.
        with contextlib.suppress(Counter.Done):
            run(job.model, (job.flags, "--max_train_steps 2 --model_dir", folder), [counter])
        return counter.seen

    witness = Witness()
    data = ROOT / "data" / job.model
    arguments = job.training_flags(), "--data_dir", data, "--model_dir", folder
    seen = witness.seen
    seen["results"] = run(job.model, arguments, [witness])
    seen["folder"] = folder
    if job in plan.REFERENCES.values():
        seen["inputs"], seen["export"] = ROOT / "data/inputs", folder / "export"
        seen["eval"] = run(job.model, ("--mode eval --model_dir", folder))
        seen["predict"] = run(
            job.model, ("--mode predict --model_dir", folder, "--inputs", seen["inputs"])
        )
        run(job.model, ("--mode export --model_dir", folder, "--export_dir", seen["export"]))
    return seen


def write(job, seen):
    (ROOT / f"{job.name}.pickle").write_bytes(pickle.dumps(seen))


def run_in_one_process():
    """Each job makes its own strategy, and one that fails does not keep the others from running."""
    os.environ.update(process.environment(Settings(), Layout("one_device", None)))
    process.collect_garbage_rarely()
    import tensorflow as tf

    def run(model, arguments, observers=()):
        kind, task = classes_of(model)
        # Each MirroredStrategy numbers its collectives from 1, so each needs a group of its own.
        tf.distribute.MirroredStrategy._collective_key_base += 1000
        given = flags.parse(kind, words(LAUNCH.flags, *arguments))
        return cli.run(kind, lambda: task, given, sys.argv, observers=observers)

    for job in JOBS:
        try:
            write(job, do(job, run))
        except Exception:
            write(job, {"error": traceback.format_exc()})


def run_in_cluster():
    """A process can join only one cluster. So this is one command, whose job is all of ours."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class SeriesSettings(Settings):
        model = "series"
        deterministic: bool = True

    def load_task():
        from official.command import worker

        run_job = worker.run_job

        def run_series(series, console, *_):
            hardware = series.layout, series.process_group, series.parallel_micro_batches

            def run(model, arguments, observers):
                kind, task = classes_of(model)
                given = flags.parse(kind, words(*arguments))
                job = worker.agree_on_job(task, kind.create(given), given, *hardware)
                return run_job(job, console, worker.Handover(), observers)

            for job in JOBS:
                seen = do(job, run)
                if series.process_group.is_chief:
                    write(job, seen)
            return {}

        worker.run_job = run_series
        return object

    cli.main(SeriesSettings, load_task)


if __name__ == "__main__":
    run_in_cluster() if LAUNCH.is_cluster else run_in_one_process()
