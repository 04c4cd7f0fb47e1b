"""Finds the images, numbers their classes, and makes the training and evaluation sources."""

import dataclasses
import hashlib

import numpy as np
import tensorflow as tf

from official.datasets import (
    Account,
    ArraySource,
    Croppable,
    Example,
    Source,
    cropping,
    digits,
    folders,
)
from official.datasets.formats import Split, Splits, class_splits, labelled_images, pixel_range
from official.errors import UserError
from official.training import Data, Facts, HoldOut, Pretrained, class_weights

from . import labels, preprocessing
from .settings import IMAGENET_SIZES, ResNetSettings

HELD_OUT = 0.1  # The fraction of each class to evaluate on, if a part must be held out.
_IMAGENET_CLASSES = 1000
# The SHA-256 of their WordNet ids, in order and with spaces between: "n01440764 n01443537 ...".
_DIGEST_OF_IMAGENET_IDS = "791ce0333040dd249d13133f90d28ef0263ffc01e5de0afd85b3e32048d7d456"


@dataclasses.dataclass(frozen=True)
class StoredFacts:
    """What a run keeps of its data."""

    class_names: list[str]  # The name of each label.
    pixel_range: tuple[float, float] | None = None  # Black and white, beyond 8 bits.
    class_counts: list[int] | None = None  # In the training split, for --class_weights auto.
    multi_label: bool = False  # Whether an image may have any number of the classes.

    def __post_init__(self) -> None:
        if not self.class_names:
            raise ValueError("class_names must not be empty")
        if not np.isfinite(self.pixel_range or ()).all():
            raise ValueError("pixel_range must be finite")
        if self.class_counts and len(self.class_counts) != len(self.class_names):
            raise ValueError("class_counts must have an item for each class")
        if not all(0 <= count < 2**63 for count in self.class_counts or ()):
            raise ValueError("class_counts must be from 0 to below 2**63")


@dataclasses.dataclass(frozen=True)
class _Dataset:
    description: str  # What messages call it.
    splits: Splits  # "train", "eval" or both.
    account: Account | None = None
    pixel_range: list[float] | None = None
    eval_is_test: bool = False

    @property
    def class_names(self) -> list[str]:
        main_split = self.splits.get("train") or self.splits["eval"]
        return list(main_split.names.values())

    @property
    def is_multi_label(self) -> bool:
        return any(split.is_multi_label for split in self.splits.values())


def load(settings: ResNetSettings, known: Facts | None) -> Data:
    """Loads the data that the settings name.

    Args:
        settings: The run's flags.
        known: The facts of existing weights, whose classes must include the data's. A new run
            has None.

    Returns:
        Sources of {"image": uint8 [image_size, image_size, 3], "label": int32 []}, and the fields
        of `StoredFacts`. With "multi_label", "has_class" takes the place of "label".
    """
    dataset = _read_dataset(settings, known)
    facts: Facts = dict(known or {"class_names": dataset.class_names})
    if dataset.pixel_range:
        facts["pixel_range"] = dataset.pixel_range
    if dataset.is_multi_label and not known:
        facts["multi_label"] = True
    model_classes, is_multi_label = facts["class_names"], facts.get("multi_label", False)
    _check_monitor(settings, is_multi_label)
    if settings.mode == "train" and len(model_classes) < 2:
        raise UserError(
            f"{dataset.description} has only the class {model_classes[0]}.",
            advice="Give it two or more.",
        )
    if are_same(dataset.class_names, facts):  # Only the spelling may differ.
        model_classes = dataset.class_names
    if settings.class_weights == "auto" and "train" in dataset.splits:
        facts.setdefault("class_counts", labels.count(dataset.splits["train"], model_classes))
    weights_of(settings, facts)  # It refuses those that do not fit.

    def examples(split_name: str, crop: cropping.Transform) -> Source:
        split = dataset.splits[split_name]
        cropped = dataclasses.replace(split, source=cropping.map_image(split.source, crop))
        return labels.for_model(cropped, model_classes, is_multi_label, dataset.description)

    def random_crop(image: Croppable, fields: Example, key: tf.Tensor) -> Example:
        return {"image": preprocessing.resized_crop(image, key, settings), **fields}

    def centre_crop(image: Croppable, fields: Example, key: tf.Tensor) -> Example:
        return {"image": preprocessing.prepare(image, settings), **fields}

    train_source = eval_source = None
    if "train" in dataset.splits:
        # The other augmentations are applied later, in `forward`.
        crops_at_random = settings.augment and settings.augmentation == "resized_crop"
        train_source = examples("train", random_crop if crops_at_random else centre_crop)
    if "eval" in dataset.splits:
        eval_source = examples("eval", centre_crop)
    data = Data(
        train=train_source,
        eval=eval_source,
        description=f"{dataset.description}, {len(dataset.class_names)} classes",
        facts=facts,
        account=dataset.account,
        eval_is_test=dataset.eval_is_test,
    )
    if "train" not in dataset.splits:
        return data
    strata = labels.strata(dataset.splits["train"])
    return data.split(HoldOut(examples("train", centre_crop), HELD_OUT, strata=strata), settings)


def weights_of(settings: ResNetSettings, facts: Facts) -> list[float] | None:
    """Returns each class's weight in the loss, or None without --class_weights."""
    if not settings.class_weights:
        return None
    classes, counts = len(facts["class_names"]), facts.get("class_counts")
    return class_weights.resolve(settings.class_weights, classes, counts, power=1)


def are_same(class_names: list[str], pretrained: Facts) -> bool:
    """Whether a pretrained head has learned these classes, in this order.

    Published weights call a class "tench", where ImageNet's files call it "n01440764".
    """
    theirs = pretrained["class_names"]
    if _are_imagenet_ids(class_names) and theirs == Pretrained.imagenet_labels():
        return True
    return bool(class_names == theirs)


def _check_monitor(settings: ResNetSettings, is_multi_label: bool) -> None:
    others = ("balanced_accuracy",) if is_multi_label else ("mean_ap", "f1")
    if settings.monitor in others:
        have = "several classes" if is_multi_label else "one class"
        raise UserError(
            f"There is no {settings.monitor} for images that have {have}.", advice="Drop --monitor."
        )


def _read_dataset(settings: ResNetSettings, known: Facts | None) -> _Dataset:
    if settings.data_dir:
        return _read_files(settings, known)
    if settings.use_synthetic_data:
        return _synthetic_dataset(settings)
    return _Dataset(digits.DESCRIPTION, class_splits.from_arrays(digits.read_splits()))


def _read_files(settings: ResNetSettings, known: Facts | None) -> _Dataset:
    choices = labelled_images.Choices(
        data_format=settings.data_format,
        labels=settings.labels,
        eval_labels=settings.eval_labels,
        label_column=settings.label_column,
        class_depth=settings.class_depth,
        label_separator=settings.label_separator,
    )
    root = folders.existing(str(settings.data_dir))
    images = labelled_images.open_splits(root, choices, settings.skip_bad_files)
    description = f"{settings.data_dir} ({images.format_name})"

    # Weights keep the scale that they were trained with.
    sources = images.image_files()
    if known:
        black_and_white = known.get("pixel_range")
    else:
        black_and_white = pixel_range.measure([path for source in sources for path in source.paths])
    for source in sources:
        source.pixel_range = black_and_white
    if black_and_white:
        description += f", {pixel_range.describe(black_and_white)}"
    eval_is_test = "eval" in images.splits and images.splits["eval"].is_test
    splits = (
        labels.named(images.splits, settings.class_list) if settings.class_list else images.splits
    )
    return _Dataset(description, splits, images.account, black_and_white, eval_is_test)


def _synthetic_dataset(settings: ResNetSettings) -> _Dataset:
    """Noise for measuring speed. A few images are repeated, so that it takes little memory."""
    num_images = 256
    num_classes = _IMAGENET_CLASSES if settings.resnet_size in IMAGENET_SIZES else 10
    shape = (num_images, settings.image_size, settings.image_size, 3)
    images = np.random.RandomState(seed=0).randint(0, 256, size=shape, dtype=np.uint8)
    classes = np.arange(num_images, dtype=np.int32) % num_classes
    noise = ArraySource(image=images, label=classes)
    name_by_label = {label: str(label) for label in range(num_classes)}

    def repeated_to(num_examples: int) -> Split:
        ids = np.arange(num_examples) % num_images
        return Split(noise.select(ids), classes[ids], name_by_label)

    return _Dataset("synthetic noise", {"train": repeated_to(12_800), "eval": repeated_to(32)})


def _are_imagenet_ids(names: list[str]) -> bool:
    text = " ".join(names).encode(errors="replace")
    return hashlib.sha256(text).hexdigest() == _DIGEST_OF_IMAGENET_IDS
