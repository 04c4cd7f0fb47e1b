"""A model command that runs many jobs in one launch, and writes down what it saw.

It goes through the real command line, launcher and team. Only the job is replaced, by a series.
While working on one model, SCENARIOS=resnet leaves out the others.
"""

import importlib
import json
import os
import re
from pathlib import Path

from official.training import cli, flags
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
    def __init__(self, task_class, settings, given, layout, team, side_by_side):
        self.folder = Path(settings.model_dir)
        self.name = self.folder.name
        self.layout, self.team, self.side_by_side = layout, team, side_by_side
        self.has_cases = self.name in layouts.WITH_CASES
        self.has_models = self.name in layouts.WITH_MODELS

    def run(self, screen, carried):
        self.screen, observed = screen, {"num_replicas": self.team.num_replicas}
        for module in filter(re.compile(os.environ.get("SCENARIOS", "")).search, MODULES):
            observed |= importlib.import_module(module).observe(self)
        if self.team.is_chief:
            (self.folder / "observed.json").write_text(json.dumps(observed))
        return {}

    def job(self, model, folder, *arguments):
        from official.training.job import Job

        kind, task = classes_of(model) if isinstance(model, str) else model
        given = flags.parse(kind, words(*arguments, "--model_dir", self.folder / folder))
        job = Job(task, kind.create(given), given, self.layout, self.team, self.side_by_side)
        return job.run(self.screen)


def load_task():
    from official.training import worker

    worker.Job = Series


if __name__ == "__main__":
    cli.main(ScenarioSettings, load_task)
