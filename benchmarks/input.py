"""Measures the core time that an example costs, beside TensorFlow's usual input on the same files.

    python -m benchmarks.input PHOTOS [--coco FOLDER] [--pairs FOLDER]
    PYTHONPATH=OTHER_CHECKOUT python benchmarks/input.py PHOTOS ...

It calls only what 0.2.0 has too, so the second form measures an earlier release.
"""

import argparse
import dataclasses
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import numpy as np
import tensorflow as tf
from PIL import ExifTags, Image

from official.datasets import pipeline
from official.detr import data as detr_data
from official.detr.settings import DetrSettings
from official.resnet import data as resnet_data
from official.resnet.settings import ResNetSettings
from official.unet import data as unet_data
from official.unet.settings import UNetSettings

Read = Callable[[tf.Tensor], Any]  # From a number, int64 [], to an example.

IMAGENET_SIDE = 500  # The longer side of most of its photographs.
LARGE_SIDE = 4000  # That of a camera of 12 megapixels.
NUM_LARGE = 4
QUALITY = 95


@dataclasses.dataclass(frozen=True)
class Group:
    """Cases that take turns with one peer."""

    peer: Read
    cases: dict[str, Read]
    examples_a_turn: int


def main() -> None:
    parser = argparse.ArgumentParser(description="Measures the core time that an example costs.")
    parser.add_argument("photos", type=Path, help="A folder of JPEG photographs.")
    parser.add_argument(
        "--coco", type=Path, help="A COCO data set of JPEGs, with a training split."
    )
    parser.add_argument("--pairs", type=Path, help="A folder with PNGs in images/ and masks/.")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()

    print("| case | core ms an example | the peer's | over the peer's (quartiles) |")
    print("| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as temporary, tf.device("CPU:0"):
        os.environ["XDG_CACHE_HOME"] = temporary  # For the records' index.
        for group in groups(arguments, Path(temporary)):
            report(group, arguments.rounds)


def groups(arguments: argparse.Namespace, scratch: Path) -> Iterator[Group]:
    photos = sorted(arguments.photos.glob("*.[jJ][pP]*[gG]"))[:200]
    yield imagenet_group(photos, scratch)
    yield large_group(photos[:NUM_LARGE], scratch / "large")
    if arguments.coco:
        yield detr_group(arguments.coco)
    if arguments.pairs:
        yield pairs_group(arguments.pairs, scratch / "pairs", arguments.rounds)


def report(group: Group, rounds: int) -> None:
    """Each round gives every case one turn, so that a slow spell of the machine hits all alike."""
    count = group.examples_a_turn
    turns = {name: timed(read, count) for name, read in {"peer": group.peer, **group.cases}.items()}
    times: dict[str, list[float]] = {name: [] for name in turns}
    for _ in range(rounds):
        for name, turn in turns.items():
            times[name].append(next(turn))

    peer_times = times.pop("peer")
    for name, case_times in times.items():
        ratios = [ours / peers for ours, peers in zip(case_times, peer_times, strict=True)]
        low, median, high = statistics.quantiles(ratios)
        milliseconds = f"{statistics.median(case_times):.2f} | {statistics.median(peer_times):.2f}"
        print(f"| {name} | {milliseconds} | {median:.2f} ({low:.2f} to {high:.2f}) |", flush=True)


def timed(read: Read, count: int) -> Iterator[float]:
    """Yields the process's CPU time an example, in ms, for each further `count` examples."""

    def one_a_turn(number: tf.Tensor, _example: Any) -> tf.Tensor:
        return number % count == count - 1

    untouched = tf.autograph.experimental.do_not_convert
    examples = tf.data.Dataset.range(2**40).map(untouched(lambda number: (number, read(number))))
    options = pipeline.options()
    options.experimental_optimization.inject_prefetch = False  # Nothing may run between turns.
    iterator = iter(examples.filter(untouched(one_a_turn)).with_options(options))
    next(iterator)  # It warms up.
    while True:
        started = time.process_time()
        next(iterator)
        yield (time.process_time() - started) * 1000 / count


def from_source(source: Any) -> Read:
    return lambda number: source.example(number % len(source), tf.stack([number, number]))


# Classification


def imagenet_group(photos: Sequence[Path], scratch: Path) -> Group:
    plain = write_photos(photos, scratch / "plain", IMAGENET_SIDE)
    write_photos(photos, scratch / "exif", IMAGENET_SIDE, with_exif=True)
    write_records(plain, scratch / "records")
    files, turned, records = (load_resnet(scratch / name) for name in ("plain", "exif", "records"))
    cases = {
        "training": from_source(files.train),
        "training, with EXIF": from_source(turned.train),
        "training, from TFRecords": from_source(records.train),
        "evaluation": from_source(files.eval),
    }
    return Group(usual_training_input(plain), cases, examples_a_turn=len(plain))


def large_group(photos: Sequence[Path], folder: Path) -> Group:
    paths = write_photos(photos, folder, LARGE_SIDE, with_exif=True)
    data = load_resnet(folder)
    cases = {
        "12 megapixels, training": from_source(data.train),
        "12 megapixels, evaluation": from_source(data.eval),
    }
    return Group(usual_training_input(paths), cases, examples_a_turn=len(paths))


def usual_training_input(paths: Sequence[Path]) -> Read:
    """The random crop of TensorFlow's ImageNet models. It ignores EXIF, and does not antialias."""
    read_file = file_reader(paths)

    def read(number: tf.Tensor) -> tf.Tensor:
        content = read_file(number)
        corner, size, _ = tf.image.stateless_sample_distorted_bounding_box(
            tf.io.extract_jpeg_shape(content),
            bounding_boxes=tf.zeros([1, 0, 4]),
            seed=tf.stack([number, number]),
            min_object_covered=0,
            area_range=(0.08, 1),
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([corner[:2], size[:2]], axis=0)
        return tf.image.resize(tf.io.decode_and_crop_jpeg(content, window, channels=3), [224, 224])

    return read


def load_resnet(folder: Path) -> Any:
    settings = ResNetSettings.create({"resnet_size": 50, "data_dir": str(folder)})
    return resnet_data.load(settings, None)


def write_photos(
    photos: Sequence[Path], folder: Path, longer_side: int, with_exif: bool = False
) -> list[Path]:
    """Writes two classes, with the same files in both splits. EXIF takes all eight orientations."""
    paths = []
    for number, photo in enumerate(photos):
        with Image.open(photo) as image:
            scale = longer_side / max(image.size)
            size = (round(image.width * scale), round(image.height * scale))
            resized = image.convert("RGB").resize(size, Image.Resampling.LANCZOS)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = number % 8 + 1
        path = folder / "train" / str(number % 2) / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        resized.save(path, quality=QUALITY, exif=exif if with_exif else b"")
        paths.append(path)
    (folder / "val").symlink_to("train")
    return sorted(paths)


def write_records(paths: Sequence[Path], folder: Path) -> None:
    folder.mkdir()
    write_shard(paths, folder / "train-00000-of-00001")
    (folder / "validation-00000-of-00001").symlink_to("train-00000-of-00001")


def write_shard(paths: Sequence[Path], shard: Path) -> None:
    with tf.io.TFRecordWriter(str(shard)) as writer:
        for path in paths:
            example = tf.train.Example()
            features = example.features.feature
            features["image/encoded"].bytes_list.value.append(path.read_bytes())
            features["image/class/label"].int64_list.value.append(int(path.parent.name))
            writer.write(example.SerializeToString())


# Detection and segmentation


def detr_group(folder: Path) -> Group:
    """The peer decodes the whole image, and brings its shorter side to 800 with a plain resize."""
    data = detr_data.load(DetrSettings.create({"data_dir": str(folder), "image_size": 800}), None)
    assert data.eval is not None
    count = min(len(data.eval), 8)
    read_file = file_reader([Path(data.eval.name(index)) for index in range(count)])

    def peer(number: tf.Tensor) -> tf.Tensor:
        pixels = tf.io.decode_jpeg(read_file(number), channels=3)
        sides = tf.shape(pixels)[:2]
        return tf.image.resize(pixels, sides * 800 // tf.reduce_min(sides))

    cases = {
        "DETR, training": from_source(data.train),
        "DETR, evaluation": from_source(data.eval.select(np.arange(count))),
    }
    return Group(peer, cases, examples_a_turn=count)


def pairs_group(original: Path, folder: Path, rounds: int) -> Group:
    """The peer decodes both files, and does not turn the mask into labels."""
    count = 8
    images, masks = (
        sorted((original / kind).glob("*.png"))[:count] for kind in ("images", "masks")
    )
    # Links give every turn pairs that are not in the cache yet.
    for kind, paths in (("images", images), ("masks", masks)):
        (folder / "val" / kind).mkdir(parents=True)
        for number in range((rounds + 1) * count):
            (folder / "val" / kind / f"{number}.png").symlink_to(paths[number % count].resolve())
    settings = UNetSettings.create({"data_dir": str(folder)})
    uncached = unet_data.load(settings, None)
    cached = unet_data.load(settings, uncached.facts).eval
    assert cached is not None
    readers = file_reader(images), file_reader(masks)

    def peer(number: tf.Tensor) -> tuple[tf.Tensor, ...]:
        return tuple(tf.io.decode_png(read_file(number)) for read_file in readers)

    cases = {
        "PNG pair, first read": from_source(uncached.eval),
        "PNG pair, from the cache": from_source(cached.select(np.arange(count))),
    }
    return Group(peer, cases, examples_a_turn=count)


def file_reader(paths: Sequence[Path]) -> Read:
    names = tf.constant([str(path) for path in paths])
    return lambda number: tf.io.read_file(tf.gather(names, number % len(paths)))


if __name__ == "__main__":
    main()
