"""ResNet's runs in each layout."""

import dataclasses

import keras
import numpy as np

from official.datasets.formats.labelled_images import open_splits
from official.errors import UserError
from official.layers.batch_norm import BatchNorm
from official.training.optional_flags import BatchNormFlags
from tests.datasets.writers import write_class_folders
from tests.support.toy import ToySettings, source, toy

TWENTY_STEPS = (
    "--deterministic -bs 6 --bn_group_size 2 --image_size 16 --max_train_steps 20 "
    "--epochs_between_evals 100 --skip_bad_files --class_weights auto --ema_decay 0.5 "
    "--rand_augment 0.3 --mixup 0.4 --cutmix 1"
)
ROWS = np.random.RandomState(0).normal(3, 2, (5, 2))


def observe(series):
    seen = {}
    if series.has_models:
        folder = series.folder / "photos"
        series.process_group.on_chief(
            lambda: write_class_folders(folder, train=13, val=3, bad=True)
        )
        seen["resnet"] = series.job("resnet", "resnet", "--data_dir", folder, TWENTY_STEPS)
        try:
            series.job(reader_of(folder), "bad_file", "-bs 6")
        except UserError as error:
            seen["bad_file"] = series.process_group.gather(str(error))
    if series.has_cases:
        seen["sync_bn"] = sync_bn(series)
    return seen


def reader_of(folder):
    return toy(lambda model, _: model.w, open_splits(folder).splits["train"].source)


def sync_bn(series):
    """Five examples in a batch of eight: shares are uneven, and some replicas have none."""

    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Flags(ToySettings, BatchNormFlags):
        micro_batch_size: int | None = None

    def model():
        mix = keras.layers.Dense(2, use_bias=False, kernel_initializer="identity")
        return keras.Sequential([keras.Input([2]), mix, BatchNorm()])

    _, task = toy(
        lambda model, batch: model(batch["x"], training=True) ** 3, source(x=ROWS), model=model
    )
    series.job((Flags, task), "sync_bn", "--sync_bn -bs 8")
    return [weight.numpy().tolist() for weight in task.last.model.weights]
