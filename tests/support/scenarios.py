"""A model command that runs many jobs in one launch, and writes down what it saw.

It goes through the real command line and launcher. Only the job is replaced, by a series.
While working on one model, SCENARIOS=resnet leaves out the others.
"""

import importlib
import os
import re

from official import files
from official.command import cli
from official.settings import flags
from official.training.settings import Settings
from tests.support import classes_of, layouts, words

MODULES = [
    "tests.training.core_cases",
    "tests.mnist.scenarios",
    "tests.resnet.scenarios",
    "tests.unet.scenarios",
    "tests.detr.scenarios",
    "tests.distribute.scenarios",
]


class ScenarioSettings(Settings):
    model = "scenarios"


class Series:
    def __init__(self, job, console):
        self.folder, self.name, self.process_group = job.folder, job.folder.name, job.process_group
        self.has_cases = self.name in layouts.WITH_CASES
        self.has_models = self.name in layouts.WITH_MODELS
        self._hardware = job.layout, job.process_group, job.parallel_micro_batches
        self._console = console

    def run(self):
        observed = {"num_replicas": self.process_group.num_replicas}
        for module in filter(re.compile(os.environ.get("SCENARIOS", "")).search, MODULES):
            observed |= importlib.import_module(module).observe(self)
        self.process_group.on_chief(
            lambda: files.write_json(self.folder / "observed.json", observed)
        )
        return {}

    def job(self, model, folder, *arguments):
        from official.command import worker

        kind, task = classes_of(model) if isinstance(model, str) else model
        given = flags.parse(kind, words(*arguments, "--model_dir", self.folder / folder))
        job = worker.agree_on_job(task, kind.create(given), given, *self._hardware)
        return worker.run_one_job(job, self._console, worker.Handover())


def load_task():
    from official.command import worker

    worker.run_one_job = worker.run_job
    worker.run_job = lambda job, console, *_: Series(job, console).run()
    return Series


if __name__ == "__main__":
    cli.main(ScenarioSettings, load_task)
