"""Scores that were taken at another size do not pick the best checkpoint."""

from types import SimpleNamespace

import pytest

from official.detr.settings import DetrSettings
from official.engine import stopping
from official.engine.progress import Progress
from official.resnet.settings import ResNetSettings


class Scored(SimpleNamespace):
    monitor = "loss"


@pytest.mark.parametrize("settings_class", [ResNetSettings, DetrSettings])
def test_another_image_size_forgets_the_best_score(settings_class):
    def resume(**flags):
        stopping.follow_scoring(Scored(settings=settings_class.create(flags)), progress)
        return progress.best_score

    progress = Progress()
    resume(image_size=32)
    progress.add_evaluation({}, score=0.5, is_scheduled=True)
    assert resume(image_size=32, learning_rate=0.01) == 0.5
    assert resume(image_size=64) is None
