"""Finds the digits: embedded, downloaded, the user's own, or synthetic."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from official.datasets import digits, download, folders
from official.datasets.formats import idx
from official.datasets.listing import Account, Listing
from official.datasets.source import ArraySource
from official.errors import UserError
from official.training.task import Data, Facts, HoldOut

from . import preprocessing
from .settings import MnistSettings

HELD_OUT = 0.1  # The fraction of each class to evaluate on, if a part must be held out.
# The files that --download fetches, and their checksums.
SHA256 = {
    "train-images-idx3-ubyte.gz": (
        "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"
    ),
    "train-labels-idx1-ubyte.gz": (
        "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"
    ),
    "t10k-images-idx3-ubyte.gz": (
        "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"
    ),
    "t10k-labels-idx1-ubyte.gz": (
        "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"
    ),
}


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


@dataclasses.dataclass(frozen=True)
class _Dataset:
    description: str  # What messages call it.
    splits: dict[str, idx.Labelled]  # "train", "eval" or both.
    account: Account | None = None


def load(settings: MnistSettings, known: Facts | None) -> Data:
    """Loads the data that the settings name.

    Args:
        settings: The run's flags.
        known: The facts of existing weights, which the data must fit. A new run has None.

    Returns:
        Sources of {"image": uint8 [height, width, channels], "label": int32 []}, and the fields
        of `StoredFacts`.
    """
    dataset = _read_dataset(settings)
    facts = _facts_of(dataset)
    if known:
        _check_fit(facts, known, dataset.description)
        facts = known

    sources = {
        split_name: ArraySource(image=split.images, label=split.labels)
        for split_name, split in dataset.splits.items()
    }
    data = Data(
        train=sources.get("train"),
        eval=sources.get("eval"),
        description=dataset.description,
        facts=facts,
        account=dataset.account,
        eval_is_test=bool(settings.data_dir),  # These formats have test files, and no others.
    )
    if "train" not in sources:
        return data
    labels = dataset.splits["train"].labels
    return data.split(HoldOut(sources["train"], HELD_OUT, strata=labels), settings)


def _read_dataset(settings: MnistSettings) -> _Dataset:
    if settings.use_synthetic_data:
        return _synthetic_dataset()
    if not settings.data_dir:
        return _Dataset(digits.DESCRIPTION, digits.read_splits())

    folder = Path(settings.data_dir)
    if settings.download:
        for file_name, sha256 in SHA256.items():
            download.fetch(settings.download_url, file_name, sha256, folder)
    dataset_splits = idx.read_splits(folders.existing(folder))
    if not dataset_splits:
        raise UserError(
            f"{folder} has neither IDX files, such as train-images-idx3-ubyte.gz, nor mnist.npz.",
            advice="Check --data_dir, or fetch MNIST with --download.",
        )
    used = {split_name: [split.files] for split_name, split in dataset_splits.items()}
    account = Listing(folder).account("IDX", used) if folder.is_dir() else None
    return _Dataset(str(folder), dataset_splits, account)


def _synthetic_dataset() -> _Dataset:
    """Noise in the shape of MNIST, for measuring speed."""
    num_train = 12_800
    num_eval = 128
    random = np.random.RandomState(seed=0)
    images = random.randint(0, 256, size=(num_train, 28, 28, 1), dtype=np.uint8)
    labels = np.arange(num_train, dtype=np.int32) % 10
    train = idx.Labelled(images, labels)
    evaluation = idx.Labelled(images[:num_eval], labels[:num_eval])
    return _Dataset("synthetic noise", {"train": train, "eval": evaluation})


def _facts_of(dataset: _Dataset) -> Facts:
    largest_label = max(int(split.labels.max()) for split in dataset.splits.values())
    main_split = dataset.splits.get("train") or dataset.splits["eval"]
    top_left_pixels = main_split.images[:, 0, 0]
    return {
        "class_names": [str(label) for label in range(largest_label + 1)],
        "image_shape": list(main_split.images.shape[1:]),
        "light_background": bool(top_left_pixels.mean() > preprocessing.MID_GREY),
    }


def _check_fit(data_facts: Facts, run_facts: Facts, description: str) -> None:
    """Refuses data that the run's weights have the wrong shape for."""
    data_shape, run_shape = data_facts["image_shape"], run_facts["image_shape"]
    data_classes, run_classes = len(data_facts["class_names"]), len(run_facts["class_names"])
    if data_shape != run_shape or data_classes > run_classes:
        raise UserError(
            f"The run takes images of {run_shape} in {run_classes} classes, but {description} has "
            f"{data_shape} in {data_classes}.",
            advice="Use a new --model_dir.",
        )
