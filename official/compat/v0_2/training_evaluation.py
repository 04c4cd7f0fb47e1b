"""`Evaluator` is now `ExactEvaluator`."""

from typing import Any

import tensorflow as tf

from official.datasets.source import Source
from official.distribute.team import Team
from official.training.evaluation import ExactEvaluator
from official.training.task import Task

__all__ = ["Evaluator", "Scores"]

Scores = tuple[tf.Tensor, dict[str, tf.Tensor]]


class Evaluator(ExactEvaluator):
    def __init__(
        self, task: Task[Any], source: Source, team: Team, micro_batch_size: int, side_by_side: int
    ) -> None:
        super().__init__(task, source, team, micro_batch_size, side_by_side)
