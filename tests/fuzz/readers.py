"""How a command reads each kind of input, and the first use that it makes of the result."""

import contextlib
import functools
import os

import keras
import numpy as np
import tensorflow as tf

from official import stored
from official.command import resuming
from official.datasets import folders
from official.datasets.formats import (
    categories,
    cifar,
    class_list,
    class_splits,
    detection_folders,
    idx,
    labelled_images,
    masks,
    record_files,
    record_layouts,
)
from official.datasets.formats.detection_source import DetectionSource
from official.datasets.listing import Listing
from official.distribute.cluster import split_address
from official.distribute.resolvers import find_cluster
from official.engine.state import State
from official.errors import UserError
from official.keras_fit.storage import Storage
from official.run import config
from official.run.checkpoints import Checkpoints
from tests.support import classes_of

PICTURE_SIZE = (12, 16)  # The height and width of the samples' images.


def labelled(folder, skip_bad_files=False):
    """Recognising the format takes longer than reading it. The next five functions skip that."""
    _check_splits(labelled_images.open_splits(folder, skip_bad_files=skip_bad_files).splits)


def several_labels(folder):
    choices = labelled_images.Choices(label_separator="auto")
    for split in labelled_images.open_splits(folder, choices).splits.values():
        assert len(split.source) == len(split.labels) > 0
        _check_names(split.names.values())


def idx_files(folder):
    _check_splits(class_splits.from_arrays(idx.read_splits(folder)))


def cifar_files(folder):
    _check_splits(class_splits.from_arrays(*cifar.read_splits(folder)))


def shards(folder, skip_bad_files=False):
    listing = Listing(folder)
    found = record_files.find(listing)
    _check_splits(found and record_files.read_splits(listing, found, None, skip_bad_files))


def tensorflow_datasets(folder, skip_bad_files=False):
    _check_splits(record_layouts.read_tensorflow_datasets(folder, skip_bad_files))


def label_table(folder):
    choices = labelled_images.Choices(data_format="table")
    _check_splits(labelled_images.open_splits(folder, choices).splits)


def _check_splits(splits):
    if not splits:
        raise UserError("The folder holds no labelled images.")  # As `open_splits` would.
    for split in splits.values():
        assert len(split.source) == len(split.labels) > 0
        assert set(split.labels.tolist()) <= split.names.keys()
        _check_names(split.names.values())
        split.source.fingerprint()


def classes(folder):
    listed = class_list.Lists(Listing(folder), [], chosen=None).of(str(folder / "mask.png"))
    listed = listed or class_list.ClassList()
    listed.check_colours_differ()
    _check_names(listed.names)


def detection(folder, **options):
    dataset = detection_folders.open_splits(folder, **options)
    ids_by_name = categories.merge(dataset.all_annotations())
    _check_names(ids_by_name)
    np.array(list(ids_by_name.values()), np.int64)
    for split in filter(None, [dataset.train, dataset.eval]):
        pictures = split.annotations.pictures
        labels = categories.labels_by_id(split.annotations, list(ids_by_name))
        DetectionSource(pictures, split.load_image, labels, masks=False)
        for picture in pictures:
            for thing in picture.things:
                assert np.isfinite([*thing.box, thing.area or 0]).all()
                if thing.segmentation is not None and picture.size == PICTURE_SIZE:
                    assert thing.mask(*picture.size).shape == picture.size


def _check_names(names):
    """An export holds them as tensors, which takes UTF-8."""
    "".join(names).encode()


def run_config(folder, model):
    settings_class, task_class = _classes_of(model)
    found = config.read(folder, model)
    facts = found.data.facts
    stored.typed(facts, task_class.facts_type, folder / "config.json", "data.facts")
    settings = resuming.resolve(settings_class, {"model_dir": str(folder)}, found)
    if settings.data_dir:
        with contextlib.suppress(UserError):  # The data of the samples is not at hand.
            folders.existing(settings.data_dir)
    if model == "unet":
        masks.Coding.from_facts(facts["coding"]).table()


@functools.cache
def _classes_of(model):
    """Describing the flags takes longer than checking them, and no input changes the result."""
    settings_class, task_class = classes_of(model)

    class Described(settings_class):
        about = classmethod(functools.cache(settings_class.about.__func__))

    return Described, task_class


@functools.cache
def tiny_model():
    dense = keras.layers.Dense(2, kernel_initializer="ones", name="dense")
    return keras.Sequential([keras.Input([3]), dense], name="tiny")


def checkpoint(folder, which="last"):
    checkpoints, state = Checkpoints(folder), State(tiny_model())
    state.load(checkpoints.read(which, falls_back=True), str(checkpoints.last_read))
    np.array([state.progress.step, state.progress.position], np.int64)
    assert state.progress.loss_scale >= 0


@functools.cache
def variables_of_a_fit():
    return [tf.Variable(np.ones([3, 2], np.float32)), tf.Variable(np.int64(4))]


def storage_of(folder, callback):
    variables = {f"other/{place}": each for place, each in enumerate(variables_of_a_fit())}
    return Storage(Checkpoints(folder), tiny_model(), variables, [callback])


def fit_checkpoint(folder):
    storage = storage_of(folder, keras.callbacks.History())
    position = storage.read()
    storage.restore()
    counts = [position.step, position.batches, position.validations]
    assert np.array(counts, np.int64).min() >= 0


def cluster(folder):
    """Each file stands for the variable or the flag of its name. Nothing is connected to."""
    env = {path.name: os.fsdecode(path.read_bytes()) for path in folder.iterdir()}
    hosts = env["--worker_hosts"].split(",") if "--worker_hosts" in env else ()
    if found := find_cluster(hosts, 1 if hosts else None, env):
        assert 0 <= found.index < found.size
        assert 0 <= found.local_index < found.local_size
        for host, port in map(split_address, found.addresses[:10]):
            assert host.encode("idna") and "\0" not in host and 0 < port < 2**16
