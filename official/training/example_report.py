"""How a model did on each example of an evaluation."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from official.training.drawing import Drawing

__all__ = ["ExampleReport"]


@dataclasses.dataclass(frozen=True)
class ExampleReport:
    """What goes into `scores_by_example.csv` and `worst_mistakes.png`.

    Args:
        columns: For each title, numbers or text as [examples], ordered by id. NaN is left blank.
        wrongness: [examples]. Those above zero are mistakes, and the highest are drawn.
        draw: Draws a mistake, from its id and its example in `Data.eval`.
    """

    columns: Mapping[str, np.ndarray]
    wrongness: np.ndarray
    draw: Callable[[int, Mapping[str, np.ndarray]], Drawing]
