"""Gives the U-Net its examples: random crops for training, and whole images for evaluation.

An example has:
    "image": [height, width, channels], in stored pixel values. A whole image is uint8, uint16 or
        float32, and a training crop is float32 with sides of --crop_size.
    "mask": uint8 [height, width], each pixel's class or `masks.IGNORED`.

The facts, which a run stores, are the fields of `mask_survey.Survey`:
    "class_names": a name for each class.
    "coding": which value in the mask files is which class, and which is ignored.
    "channels", "dtype": the format that every image is converted to.
    "mean", "std": a number for each channel, with which the task normalizes images.
    "class_pixels": how many pixels each class has in the training masks. Older runs lack it.
    "colours": each class's colour, only if the masks have colours.
    "brightest": the largest value of any pixel, only beyond 8 bits.
    "pixel_rule": how the files of a run of 0.2.0 are decoded. No other run has it.
"""

import dataclasses

import tensorflow as tf

from official.datasets import Example, folders, splits
from official.datasets.formats import PairedFiles, mask_survey, paired_files
from official.errors import UserError
from official.training import Data, Facts, HoldOut, class_weights

from . import augment, builtin_data, resizing
from .settings import UNetSettings

HELD_OUT = 0.2  # The fraction to evaluate on, if a part must be held out.
_FACTS_THAT_MUST_MATCH = ("class_names", "channels", "dtype")


def load(settings: UNetSettings, known: Facts | None) -> Data:
    """Loads the data that the flags name.

    Args:
        settings: The run's settings.
        known: The facts of existing weights, which the data must fit. None for a new run.

    Returns:
        The sources and the facts, as described at the top of this file.
    """
    if settings.data_dir:
        data = _load_files(settings, known)
    elif settings.use_synthetic_data:
        data = builtin_data.noise(side=settings.crop_size)
    else:
        data = builtin_data.digit_scenes()

    if known and any(known[name] != data.facts[name] for name in _FACTS_THAT_MUST_MATCH):
        raise UserError(
            f"The run's classes or channels differ from those of {data.description}.",
            advice="Give --data_dir the data that it was made for.",
        )
    facts = known or data.facts
    num_classes = len(facts["class_names"])
    weights_of(settings, facts)  # It refuses those that do not fit.

    def random_crop(example: Example, key: tf.Tensor) -> Example:
        if settings.image_size:
            example = resizing.resize_example(example, settings.image_size)
        return augment.crop(example, key, settings, fill=facts["mean"])

    if data.train:
        data = dataclasses.replace(data, train=data.train.map(random_crop))
    description = f"{data.description}, {num_classes} classes"
    return dataclasses.replace(data, description=description, facts=facts)


def weights_of(settings: UNetSettings, facts: Facts) -> list[float]:
    """Returns each class's weight in the cross-entropy."""
    classes, pixels = len(facts["class_names"]), facts.get("class_pixels")
    # Classes differ by thousands of times in area. Evening that out in full would blur rare ones.
    return class_weights.resolve(settings.class_weights, classes, pixels, power=0.5)


def _load_files(settings: UNetSettings, known: Facts | None) -> Data:
    root = folders.existing(str(settings.data_dir))
    dataset = paired_files.find(
        root,
        images_dir=settings.images_dir,
        masks_dir=settings.masks_dir,
        class_list_file=settings.class_list,
        skip_bad_files=settings.skip_bad_files,
        data_format=settings.data_format,
        label_column=settings.label_column,
    )
    if known:
        facts = known
    else:
        survey = mask_survey.survey(
            dataset,
            num_classes=settings.num_classes,
            ignore_label=settings.ignore_label,
            skip_bad_files=settings.skip_bad_files,
        )
        facts = survey.as_facts()

    sources = {use: PairedFiles(pairs, facts, root) for use, pairs in dataset.splits.items()}
    data = Data(
        train=sources.get("train"),
        eval=sources.get("eval"),
        description=str(settings.data_dir),
        facts=facts,
        account=dataset.account,
        eval_is_test=dataset.eval_is_test,
    )
    if "train" not in sources:  # The folder is only evaluated on.
        return data
    # The last examples are held out, and not random ones, because neighbouring slices and frames
    # are nearly the same picture.
    rule = HoldOut(sources["train"], HELD_OUT, strata=dataset.kinds(), method=splits.last)
    return data.split(rule, settings)
