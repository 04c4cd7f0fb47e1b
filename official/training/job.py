"""One worker's part in a command: agree on the run, load data and weights, then do the mode."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from official import files
from official.datasets.pipeline import find_fault
from official.datasets.screening import unreadable
from official.datasets.source import Source
from official.distribute.layout import Layout
from official.distribute.team import Team
from official.errors import Stopped, UserError, agreed
from official.training import agreement, console, hazards, model_dir, report, serving, tuning
from official.training.checkpoints import Checkpoints
from official.training.evaluation import Evaluator
from official.training.loop import Loop
from official.training.optimizer import Optimizer
from official.training.settings import Settings
from official.training.state import State
from official.training.task import Data, Task

log = logging.getLogger(__name__)
_POLICIES = {"fp32": "float32", "bf16": "mixed_bfloat16", "fp16": "mixed_float16"}


class Job:
    """Only the chief reads and writes the run's folder; the others learn all from it."""

    def __init__(
        self,
        task_class: type[Task[Any]],
        settings: Settings,
        given: Mapping[str, Any],
        layout: Layout,
        team: Team,
        side_by_side: int,
    ) -> None:
        self.task_class, self.layout, self.team = task_class, layout, team
        self.side_by_side = side_by_side
        agreement.check_same(team, agreement.versions(), "Install the same versions everywhere.")
        name = team.on_chief(lambda: str(settings.model_dir or model_dir.new_name(settings.model)))
        self.folder = Path(name)
        self.config = team.on_chief(lambda: model_dir.read_config(name, settings.model))
        self.settings = team.together(lambda: model_dir.resolve(type(settings), given, self.config))
        # Threads are already set by each worker's own idea of --deterministic.
        mend = "Give it to every worker: only the chief can read it from the run."
        agreement.check_same(team, {"--deterministic": settings.deterministic}, mend)
        shared = agreement.shared_flags(self.settings)
        agreement.check_same(team, shared, "Give every worker the same flags.")
        self.skipped: list[str] = []
        self.plan = tuning.make_plan(self.settings, team.num_replicas, team.device_type == "GPU")

    def run(self, screen: console.Console, carried: State | None = None) -> dict[str, Any]:
        """`carried` is what this worker had reached before its elastic team changed."""
        settings = self.settings
        if settings.mode != "train" and not (self.config or settings.starts_pretrained):
            raise UserError(f"{self.folder} holds no trained run. Check --model_dir.")
        data = self.load_data()
        self.task, state = self.build(data)
        with contextlib.ExitStack() as stack:
            resumes = self.config is not None and settings.mode in ("train", "eval")
            if resumes:
                self.lock(stack)
            self.restore(state, carried)
            if not resumes and settings.mode in ("train", "eval"):
                self.lock(stack)
            screen.begin(self.first_line(data))
            return dict(getattr(self, settings.mode)())

    def lock(self, stack: contextlib.ExitStack) -> None:
        def take() -> None:
            stack.enter_context(model_dir.locked(self.folder))
            if self.config is None and Checkpoints(self.folder).steps():
                raise UserError(
                    f"Another run has just saved into {self.folder}. Start again to resume it."
                )

        self.team.on_chief(take)

    def load_data(self) -> Data:
        settings, team = self.settings, self.team
        known = self.config and self.config["data"]["facts"]
        if self.config is None and settings.mode != "train":
            known = team.on_chief(lambda: self.task_class.pretrained_facts(settings))
        if settings.mode in ("predict", "export"):
            return Data(facts=known or {})
        data = team.together(lambda: self.task_class.load_data(settings, known))
        if settings.skips_bad_examples:
            train = self.without_bad(data.train) if settings.mode == "train" else None
            data = dataclasses.replace(data, train=train, eval=self.without_bad(data.eval))
        is_own = self.config and self.config["data"]["eval"] == _identify(data)["eval"]
        if settings.mode == "eval" and data.unsplit and not is_own:
            self.skipped.clear()
            data = dataclasses.replace(
                data, train=None, eval=self.without_bad(data.unsplit), how_split=""
            )
        self.identity = team.together(lambda: _identify(data))
        agreement.check_same(team, self.identity, "Give every worker the same data.")
        if not (data.train if settings.mode == "train" else data.eval):
            wanted = "training" if settings.mode == "train" else "evaluation"
            raise UserError(f"There are no {wanted} examples in {data.description}.")
        if not data.eval and (
            settings.stop_threshold is not None or settings.early_stopping_patience
        ):
            raise UserError(
                f"Stopping early needs examples to evaluate, and {data.description} has none."
            )
        before = self.config and self.config["data"]["train"]
        if settings.mode == "train" and before and before != self.identity["train"]:
            raise UserError(
                f"This run trains on {before}, but the data is now {self.identity['train']}, so "
                "it cannot go on at the same example. Restore the data, or use a new --model_dir."
            )
        return data

    def without_bad(self, source: Source | None) -> Source | None:
        """The workers share out the reading, and then all leave out the same examples."""
        if not (source and self.settings.skips_bad_examples):
            return source
        team = self.team
        ours = team.together(lambda: unreadable(source, team.index, team.size, team.watchdog.tick))
        bad = sorted(index for part in team.gather(ours) for index in part)
        if not bad:
            return source
        self.skipped += [source.name(index) for index in bad]
        log.warning(
            f"Left out {len(bad)} of {len(source):,} examples. {find_fault(source, bad[0])}"
        )
        return source.select(np.delete(np.arange(len(source)), bad))

    def build(self, data: Data) -> tuple[Task[Any], State]:
        keras.backend.clear_session(free_memory=False)  # Layers get the same names every time.
        keras.utils.set_random_seed(self.settings.seed)
        keras.config.set_dtype_policy(_POLICIES[self.settings.dtype])
        with self.team.watchdog.patient(), self.team.strategy.scope():
            task = self.task_class(self.settings, data)
            optimizer = Optimizer(task) if self.settings.mode == "train" else None
        return task, State(task.model, optimizer)

    def restore(self, state: State, carried: State | None) -> None:
        """All start from the worker that got furthest or, in a new team, from the chief's files."""
        steps = self.team.gather(carried.progress.step if carried else -1)
        source = steps.index(max(steps))

        def load() -> None:
            if carried:
                state.load(carried.to_bytes())
            elif self.config:
                state.load(Checkpoints(self.folder).read(self.settings.checkpoint))
            else:
                self.task.load_pretrained()

        self.team.together(load if self.team.index == source else lambda: None)
        state.share(self.team, source)
        self.state, self.is_saved = state, self.config is not None and max(steps) < 0

    def first_line(self, data: Data) -> str:
        if self.settings.mode in ("predict", "export"):
            step = self.state.progress.step
            source = f"{self.folder} at step {step}" if self.config else "pretrained"
            return f"Weights: {source}"
        sizes = {"train": data.train, "evaluate": data.eval}
        counts = ", ".join(f"{len(source):,} to {use}" for use, source in sizes.items() if source)
        return "; ".join(filter(None, [f"Data: {data.description}", data.how_split, counts]))

    def train(self) -> dict[str, Any]:
        settings, team, progress = self.settings, self.team, self.state.progress
        log.info(
            f"Model: {settings.model}, {self.task.model.count_params():,} weights, "
            f"in {self.folder}\n"
            f"Layout: {self.layout.strategy}, {team.size} x {len(team.replica_ids)} "
            f"{team.device_type} (workers x replicas); batch {settings.batch_size} in "
            f"micro-batches of {min(self.plan.micro_batch_size, settings.batch_size)}"
        )
        tuning.warn_of_idle_replicas(self.plan, settings.group_size)
        for hazard in hazards.find(self.task.model):
            log.warning(f"Layouts will not agree. {hazard}")
        if progress.step:
            log.info(f"Resuming at step {progress.step}.")
        if self.config:
            for name, before, after in model_dir.changes(settings, self.config):
                log.info(f"--{name} changes from {before or 'none'} to {after or 'none'}.")
            changed = agreement.changed_versions(self.config.get("versions", {}))
            if changed and settings.deterministic:
                log.warning(f"The bits may change with the versions: {', '.join(changed)}.")
            if self.config["data"]["eval"] != self.identity["eval"]:
                log.info("The evaluation data has changed, so the best checkpoint is chosen anew.")
                progress.scores, progress.best_score, progress.evaluated_step = [], None, None
        team.on_chief(self.write_config)
        loop = team.together(
            lambda: Loop(
                self.task,
                self.state,
                team,
                self.plan,
                self.side_by_side,
                self.folder,
                self.is_saved,
            )
        )
        with team.watchdog.stopping_gracefully():
            if not loop.run():
                raise agreed(Stopped(f"Stopped and saved at step {progress.step}."))
            team.on_chief(self.write_weights)
            return self.write_results("results.json", progress.evaluation)

    def eval(self) -> dict[str, Any]:
        source, team = self.task.data.eval, self.team
        assert source is not None
        size, side_by_side = self.plan.micro_batch_size, self.side_by_side
        with console.progress_bar("Evaluating", len(source), shown=team.is_chief) as bar:
            result = Evaluator(self.task, source, team, size, side_by_side).run(bar.update)
        assert result is not None
        log.info(f"eval  {console.describe(result)}  on {result['examples']:,} examples")
        if not self.config:
            team.on_chief(self.write_config)
        best = self.settings.checkpoint == "best"
        return self.write_results("results_best.json" if best else "results.json", result)

    def predict(self) -> dict[str, Any]:
        return {"predictions": serving.predict(self.task, self.folder)}

    def export(self) -> dict[str, Any]:
        return {"export_dir": str(serving.export(self.task))}

    def write_config(self) -> None:
        model_dir.write_config(self.folder, self.settings, self.identity, agreement.versions())

    def write_weights(self) -> None:
        with files.replacing(self.folder / "model.weights.h5") as partial:
            self.task.model.save_weights(partial)

    def write_results(self, name: str, evaluation: dict[str, Any] | None) -> dict[str, Any]:
        results = {
            "model": self.settings.model,
            "strategy": self.layout.strategy,
            "device": self.team.device_type,
            "num_replicas": self.team.num_replicas,
            "step": self.state.progress.step,
            "train_examples_per_second": self.state.progress.examples_per_second,
            "weights_sha256": self.state.weights_sha256(),
            "data": self.task.data.description,
            "skipped_files": self.skipped,
            "eval": evaluation,
        }
        self.team.on_chief(lambda: report.write_results(self.folder / name, results))
        return results


def _identify(data: Data) -> dict[str, Any]:
    def describe(source: Source | None) -> str | None:
        return f"{len(source):,} examples (digest {source.fingerprint()[:12]})" if source else None

    return {"train": describe(data.train), "eval": describe(data.eval), "facts": data.facts}
