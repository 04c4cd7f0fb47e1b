"""Finds the digits: embedded, downloaded, the user's own, or synthetic."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from official.datasets import Account, ArraySource, digits, download
from official.datasets.formats import idx
from official.errors import UserError
from official.training import Data, Facts, HoldOut

from .settings import MnistSettings
from .standalone import MID_GREY

HELD_OUT = 0.1  # The fraction of each class to evaluate on, if a part must be held out.

Splits = dict[str, idx.Labelled]  # Images and labels, for "train", "eval" or both.


@dataclasses.dataclass(frozen=True)
class StoredFacts:
    """What a run keeps of its data."""

    class_names: list[str]  # Each label's number, as a string.
    image_shape: tuple[int, int, int]  # Height, width and channels.
    light_background: bool  # MNIST's digits are light on dark.

    def __post_init__(self) -> None:
        if not self.class_names or min(self.image_shape) < 1:
            raise ValueError("class_names and image_shape must not be empty")
        if math.prod(self.image_shape) > idx.MAX_BYTES:
            raise ValueError("image_shape is larger than any data set")


def load(settings: MnistSettings, known: Facts | None) -> Data:
    """Loads the data that the settings name.

    Args:
        settings: The run's flags.
        known: The facts of existing weights, which the data must fit. A new run has None.

    Returns:
        Sources of {"image": uint8 [height, width, channels], "label": int32 []}, and the fields
        of `StoredFacts`.
    """
    description, splits, account = _read(settings)
    facts = _facts_of(splits)
    if known:
        _check_fit(facts, known, description)

    sources = {
        name: ArraySource(image=split.images, label=split.labels) for name, split in splits.items()
    }
    data = Data(
        train=sources.get("train"),
        eval=sources.get("eval"),
        description=description,
        facts=known or facts,
        account=account,
        eval_is_test=bool(settings.data_dir),  # These formats have test files, and no others.
    )
    if "train" not in sources:
        return data
    return data.split(HoldOut(sources["train"], HELD_OUT, strata=splits["train"].labels), settings)


def _read(settings: MnistSettings) -> tuple[str, Splits, Account | None]:
    """Returns what messages call the data, its splits, and what became of its folder's files."""
    if settings.use_synthetic_data:
        return "synthetic noise", _noise(), None
    if not settings.data_dir:
        return digits.DESCRIPTION, digits.read_splits(), None
    folder = Path(settings.data_dir)
    if settings.download:
        download.fetch_mnist(settings.download_url, folder)
    return settings.data_dir, *digits.read_folder(folder)


def _noise() -> Splits:
    """Random images in the shape of MNIST, for measuring speed."""
    images = np.random.RandomState(seed=0).randint(0, 256, (12_800, 28, 28, 1), dtype=np.uint8)
    labels = np.arange(len(images), dtype=np.int32) % 10
    return {"train": idx.Labelled(images, labels), "eval": idx.Labelled(images[:128], labels[:128])}


def _facts_of(splits: Splits) -> Facts:
    largest_label = max(int(split.labels.max()) for split in splits.values())
    images = (splits.get("train") or splits["eval"]).images
    return {
        "class_names": [str(label) for label in range(largest_label + 1)],
        "image_shape": list(images.shape[1:]),
        "light_background": bool(images[:, 0, 0].mean() > MID_GREY),  # By the top left pixels.
    }


def _check_fit(data_facts: Facts, run_facts: Facts, description: str) -> None:
    """Refuses data that the run's weights have the wrong shape for."""
    data_shape, run_shape = data_facts["image_shape"], run_facts["image_shape"]
    data_classes, run_classes = len(data_facts["class_names"]), len(run_facts["class_names"])
    if data_shape != run_shape or data_classes > run_classes:
        raise UserError(
            f"The run takes images of {run_shape} in {run_classes} classes, but {description} "
            f"has {data_shape} in {data_classes}.",
            advice="Use a new --model_dir.",
        )
