"""The parsers by name, each with the valid samples that its inputs are mutants of."""

import base64
import gzip
import io
import json
import pickle
import tempfile
from functools import partial
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from PIL import Image

from official.datasets.formats import paired_files
from official.engine.progress import Progress
from official.engine.state import State
from official.keras_fit.storage import Position
from official.run import checkpoints
from tests.datasets.writers import idx_bytes
from tests.fuzz import containers, readers
from tests.fuzz.containers import CHECKPOINT, IDX, NPZ, PICKLE, RECORDS, WORKBOOK
from tests.fuzz.harness import File, Sample
from tests.fuzz.mutations import JSON, JSON_LINES, TEXT, XML, YAML, binary
from tests.support import ROOT


def text(content, mutate=TEXT):
    return File(content.encode(), mutate)


def as_json(content):
    return text(json.dumps(content), JSON)


def picture(format="JPEG"):
    file = io.BytesIO()
    Image.new("L", readers.PICTURE_SIZE[::-1]).save(file, format)
    return File(file.getvalue())


def recognised_or_not(read, folders, **options):
    """One input in ten is read as a command does it, which must first recognise the format."""
    recognising = partial(readers.labelled, **options)
    return [
        *(Sample(partial(read, **options), files, weight=0.9) for files in folders),
        *(Sample(recognising, files, weight=0.1) for files in folders),
    ]


def idx():
    images, labels = np.arange(48, dtype=np.uint8).reshape(3, 4, 4), np.uint8([0, 1, 2])
    plain = {
        f"{split}-{kind}-idx{array.ndim}-ubyte": File(idx_bytes(array), IDX)
        for split in ("train", "t10k")
        for kind, array in (("images", images), ("labels", labels))
    }
    packed = {
        f"emnist-{name}.gz": File(gzip.compress(file.content, mtime=0), containers.gzipped(IDX))
        for name, file in plain.items()
        if name.startswith("train")
    }
    arrays = {
        f"{kind}_{split}.npy": containers.npy_bytes(array)
        for split in ("train", "test")
        for kind, array in (("x", images), ("y", labels))
    }
    archive = {"mnist.npz": File(containers.zip_bytes(arrays), NPZ)}
    return recognised_or_not(readers.idx_files, [plain, packed, archive])


def shard(image_key, label_key, labels=(1, 2, 1), name_key=None):
    contents = []
    for label in labels:
        example = tf.train.Example()
        example.features.feature[image_key].bytes_list.value.append(picture("PNG").content)
        example.features.feature[label_key].int64_list.value.append(label)
        if name_key:
            example.features.feature[name_key].bytes_list.value.append(b"n0%d" % label)
        contents.append(example.SerializeToString(deterministic=True))
    return File(containers.record_bytes(contents), RECORDS)


def tensorflow_datasets():
    features = {
        "image": {"pythonClassName": "tensorflow_datasets.core.features.image_feature.Image"},
        "label": {"pythonClassName": "features.class_label_feature.ClassLabel"},
    }
    return {
        "dataset_info.json": File(b"{}"),
        "features.json": as_json({"featuresDict": {"features": features}}),
        "label.labels.txt": text("cat\ndog\nbird\n"),
        "pets-train.tfrecord-00000-of-00001": shard("image", "label"),
    }


def records():
    keys = "image/encoded", "image/class/label"
    imagenet = {"train-00000-of-00001": shard(*keys, name_key="image/class/synset")}
    own = {"train.tfrec": shard("jpeg", "class"), "val.tfrec": shard("jpeg", "class")}
    return [
        *recognised_or_not(readers.shards, [imagenet, own]),
        *recognised_or_not(readers.shards, [imagenet], skip_bad_files=True),
        *recognised_or_not(readers.tensorflow_datasets, [tensorflow_datasets()]),
        *recognised_or_not(
            readers.tensorflow_datasets, [tensorflow_datasets()], skip_bad_files=True
        ),
    ]


def cifar():
    rows = np.ones((2, 3072), np.uint8)

    def binary_batch(*labels):
        return File(np.hstack([np.uint8(labels).T, rows]).tobytes(), binary)

    def pickled(protocol, **content):
        return File(pickle.dumps(content, protocol), PICKLE)

    folders = [
        {"data_batch_1.bin": binary_batch([0, 1]), "batches.meta.txt": text("cat\ndog\n")},
        {"train.bin": binary_batch([0, 0], [2, 1]), "test.bin": binary_batch([0, 0], [0, 1])},
        {
            "data_batch_1": pickled(2, data=rows, labels=[0, 1]),
            "batches.meta": pickled(2, label_names=[b"cat", b"dog"]),
        },
        {
            "train": pickled(4, data=rows, fine_labels=list(np.arange(2))),
            "meta": pickled(4, fine_label_names=["cat", "dog"]),
        },
        {"data_batch_1": pickled(5, data=rows, labels=np.arange(2))},
    ]
    return recognised_or_not(readers.cifar_files, folders)


def workbook(rows):
    """The least that passes for one. A library would add a date, and much that is slow to read."""
    schemas = "http://schemas.openxmlformats.org"
    package = f"{schemas}/package/2006"
    main = f'xmlns="{schemas}/spreadsheetml/2006/main"'
    relations = f"{schemas}/officeDocument/2006/relationships"
    kind = "application/vnd.openxmlformats-officedocument.spreadsheetml.sheet.main+xml"

    def row(number, cells):
        strings = (
            f'<c r="{column}{number}" t="str"><v>{cell}</v></c>'
            for column, cell in zip("ABCD", cells, strict=False)
        )
        return f'<row r="{number}">{"".join(strings)}</row>'

    body = "".join(row(number, cells) for number, cells in rows.items())
    members = {
        "[Content_Types].xml": f'<Types xmlns="{package}/content-types">'
        f'<Override PartName="/xl/workbook.xml" ContentType="{kind}"/></Types>',
        "xl/workbook.xml": f'<workbook {main} xmlns:r="{relations}"><sheets>'
        '<sheet name="a" sheetId="1" r:id="a"/></sheets></workbook>',
        "xl/_rels/workbook.xml.rels": f'<Relationships xmlns="{package}/relationships">'
        f'<Relationship Id="a" Type="{relations}/worksheet" Target="a.xml"/></Relationships>',
        "xl/a.xml": f"<worksheet {main}><sheetData>{body}</sheetData></worksheet>",
    }
    return File(containers.zip_bytes(members), WORKBOOK)


def class_tables():
    lists = [
        ("classes.txt", text("# Classes\nbackground\nroad\ncar\n")),
        ("classes.txt", text("0 background\n1: road\n255 void\n")),
        ("labelmap.txt", text("background:0,0,0::\nroad:128,64,128::\n")),
        ("label_colors.txt", text("0 0 0\tVoid\n128 64 128\tRoad\n")),
        ("class_dict.csv", text("name,r,g,b\nsky,1,2,3\nroad,128,64,128\n")),
        ("classes.tsv", text("Classes\nid\tname\tcolor\n0\tsky\t#0000ff\n1\troad\t(1, 2, 3)\n")),
    ]
    lines = '{"file_name": "1.jpg", "label": "cat"}\n{"file_name": "2.jpg", "label": 7}\n'
    tables = [
        {"train.csv": text("image,label\n1.jpg,cat\n2.jpg,dog\n3.jpg,cat\n")},
        {"labels.csv": text("id;cat;dog;is_valid\n1;1;0;False\n2;0;1;False\n3;1;0;True\n")},
        {"train.tsv": text("1.jpg\t0\n2.jpg\t1\n"), "test.csv": text("file,class\n3.jpg,1\n")},
        {"train.csv": text("id,age,dx\n1,7,a\n2,8,b\n"), "val.csv": text("id,age,dx\n3,9,a\n")},
        {"metadata.jsonl": text(lines, JSON_LINES)},
    ]
    images = {f"{number}.jpg": picture() for number in (1, 2, 3)}
    sheet = workbook({1: ["name", "value"], 2: ["sky", 0], 3: ["road", 1]})
    return [
        *(Sample(readers.classes, {name: file}) for name, file in lists),
        *recognised_or_not(readers.label_table, [files | images for files in tables]),
        Sample(readers.classes, {"classes.xlsx": sheet}, weight=0.5),
    ]


def coco_content():
    polygon = {"bbox": [2, 2, 8, 6], "area": 24, "segmentation": [[2, 2, 10, 2, 2, 8]]}
    runs = {"segmentation": {"size": [12, 16], "counts": [26, 4, 8, 4, 150]}, "iscrowd": 0}
    packed = {"segmentation": {"size": [12, 16], "counts": "j0480^4"}}
    things = [polygon, runs, packed, packed | {"bbox": [2, 2, 2, 4], "iscrowd": 1}]
    return {
        "images": [
            {"id": 0, "file_name": "0.jpg", "height": 12, "width": 16},
            {"id": "1", "coco_url": "images/1.jpg"},
        ],
        "annotations": [
            {"id": number, "image_id": number % 2, "category_id": 1 + number % 2, **thing}
            for number, thing in enumerate(things)
        ],
        "categories": [{"id": 1, "name": "cat"}, {"id": 2, "name": "dog"}],
    }


def in_three_ways(files, data_format):
    options = [
        {},
        {"data_format": data_format, "with_masks": True},
        {"data_format": data_format, "skip_bad_files": True},
    ]
    return [Sample(partial(readers.detection, **each), files) for each in options]


def coco():
    files = {"train.json": as_json(coco_content()), "0.jpg": picture(), "1.jpg": picture()}
    return in_three_ways(files, "coco")


def yolo():
    boxes = text("0 0.5 0.5 0.4 0.5\n1 0.3 0.3 0.25 0.25  # A remark\n")
    polygons = text("0 0.1 0.1 0.9 0.1 0.5 0.8\n1 0.2 0.2 0.6 0.2 0.6 0.7 0.2 0.7\n")
    flat = {"0.jpg": picture(), "0.txt": polygons, "classes.txt": text("cat\ndog\n")}
    splits = {"train/0.jpg": picture(), "train/0.txt": boxes}
    splits |= {"val/1.jpg": picture(), "val/1.txt": File(boxes.content)}
    config = text("path: ../pets\ntrain: train\nval: [val.txt]\nnc: 2\nnames: [cat, dog]\n", YAML)
    listed = splits | {"data.yaml": config, "val.txt": text("val/1.jpg\n")}
    poses = {
        "0.jpg": picture(),
        "0.txt": text("0 0.5 0.5 0.4 0.5 0.5 0.5 2\n"),
        "data.yaml": text("train: .\nkpt_shape: [1, 3]\nnames:\n  0: cat\n", YAML),
    }
    return [
        *in_three_ways(flat, "yolo"),
        Sample(readers.detection, listed, weight=0.5),
        Sample(readers.detection, poses, weight=0.5),
    ]


def voc_file(name="cat", xmax=10):
    box = f"<bndbox><xmin>2</xmin><ymin>2</ymin><xmax>{xmax}</xmax><ymax>8.5</ymax></bndbox>"
    content = (
        "<annotation>\n<filename>0.jpg</filename>\n"
        "<size><width>16</width><height>12</height></size>\n"
        f"<object><name>{name}</name>{box}</object>\n</annotation>\n"
    )
    return text(content, XML)


def voc():
    renamed = {"0.jpg": picture(), "a.xml": voc_file()}
    listed = {"0.jpg": picture(), "0.xml": voc_file(), "1.jpg": picture(), "1.xml": voc_file("dog")}
    listed |= {"ImageSets/Main/train.txt": text("0\n"), "ImageSets/Main/val.txt": text("1.jpg\n")}
    return [
        Sample(readers.detection, renamed, weight=0.5),
        Sample(partial(readers.detection, data_format="voc"), renamed),
        Sample(partial(readers.detection, data_format="voc", skip_bad_files=True), renamed),
        Sample(readers.detection, listed, weight=0.5),
    ]


def labelme():
    mask = base64.b64encode(picture("PNG").content).decode()
    shapes = [
        {"label": "cat", "points": [[2, 2], [10, 2], [2, 8]], "group_id": 1},
        {
            "label": "cat",
            "points": [[1, 1], [4, 4]],
            "group_id": 1,
            "shape_type": "mask",
            "mask": mask,
        },
        {"label": "dog", "points": [[5, 5], [7, 7]], "shape_type": "circle"},
        {"label": "dog", "points": [[5, 5], [9, 5]], "shape_type": "line"},
    ]
    content = {"shapes": shapes, "imagePath": "0.jpg", "imageHeight": 12, "imageWidth": 16}
    return in_three_ways({"0.jpg": picture(), "0.json": as_json(content)}, "labelme")


def via():
    shapes = [
        {"name": "polygon", "all_points_x": [2, 10, 2], "all_points_y": [2, 2, 8]},
        {"name": "rect", "x": 2, "y": 2, "width": 8, "height": 6},
        {"name": "ellipse", "cx": 8, "cy": 6, "rx": 3, "ry": 2, "theta": 0.5},
    ]
    regions = [{"shape_attributes": s, "region_attributes": {"class": "cat"}} for s in shapes]
    content = {"_via_img_metadata": {"0.jpg1": {"filename": "0.jpg", "regions": regions}}}
    table = (
        "filename,region_shape_attributes,region_attributes\n"
        '0.jpg,"{""name"":""circle"",""cx"":8,""cy"":6,""r"":3}","{""kind"":""cat""}"\n'
    )
    return [
        *in_three_ways({"0.jpg": picture(), "via.json": as_json(content)}, "via"),
        Sample(readers.detection, {"0.jpg": picture(), "via.csv": text(table)}),
    ]


def cvat():
    content = (
        '<annotations><meta/><image name="0.jpg" subset="Train" width="16" height="12">\n'
        '<box label="cat" xtl="2" ytl="2" xbr="10" ybr="8" rotation="10" z_order="1"/>\n'
        '<polygon label="dog" points="2,2;10,2;2,8" group_id="1"/>\n'
        '<mask label="dog" rle="1, 5" left="3" top="3" width="3" height="2" group_id="1"/>\n'
        "</image></annotations>\n"
    )
    return in_three_ways({"0.jpg": picture(), "annotations.xml": text(content, XML)}, "cvat")


def lists():
    images = {f"{folder}/{n}.png": picture("PNG") for folder in ("images", "masks") for n in (1, 2)}
    labels = {"train.txt": text("images/1.png cat|dog\n"), "val.txt": text("images/2.png cat\n")}
    names = {"train.txt": text("1\n"), "val.txt": text("# Held out\n2.png\n")}
    pairs = {"train.txt": text("images/1.png masks/1.png\nimages/2.png masks/2.png\n")}
    table = {"about.csv": text("image,split\n1.png,train\n2.png,val\n")}
    return [
        Sample(readers.several_labels, images | labels),
        *(Sample(paired_files.find, images | files) for files in (names, pairs, table)),
    ]


def run_files(model):
    content = (ROOT / f"tests/released/0.2.0/{model}/run/config.json").read_bytes()
    return {"config.json": File(content, JSON), "checkpoints/step-00000002.safetensors": File(b"")}


def config():
    return [
        Sample(partial(readers.run_config, model=model), run_files(model))
        for model in ("mnist", "resnet", "unet", "detr")
    ]


def checkpoint_of_a_run(step=2):
    progress = Progress(step=step, position=8)
    progress.add_evaluation({"accuracy": 0.5, "by_class": [0.25, 0.75]}, 0.5, is_scheduled=True)
    arrays = {name: np.ones_like(a) for name, a in State(readers.tiny_model()).content()[0].items()}
    return checkpoints.Content(arrays, vars(progress))


def checkpoint_of_a_fit():
    position = Position(0, 1, batches=1, step=2, logs={"loss": np.float32(0.5)})
    with tempfile.TemporaryDirectory() as folder:
        history = keras.callbacks.History()
        storage = readers.storage_of(Path(folder), history)
        for variable in readers.variables_of_a_fit():
            variable.assign(tf.ones_like(variable))
        storage.note_start()
        history.history = {"loss": [0.75, np.float32(0.5)]}
        content = storage.snapshot(position, keeps_epoch_start=False).content
        return checkpoints.Content(*checkpoints.decode(checkpoints.encode(*content)))


def checkpoint():
    older, newer = (f"checkpoints/step-0000000{step}.safetensors" for step in (2, 3))
    at_2, at_3 = (File(checkpoints.encode(*checkpoint_of_a_run(n)), CHECKPOINT) for n in (2, 3))
    of_a_fit = File(checkpoints.encode(*checkpoint_of_a_fit()), CHECKPOINT)
    return [
        Sample(readers.checkpoint, {older: at_2}),
        Sample(partial(readers.checkpoint, which="best"), {older: at_2, newer: at_3}),
        Sample(readers.fit_checkpoint, {older: of_a_fit}, weight=2),
    ]


SLURM = {
    "SLURM_STEP_NODELIST": "gpu7,r[1-2]n[03,10-11]",
    "SLURM_STEP_TASKS_PER_NODE": "1,2(x6)",
    "SLURM_STEP_NUM_TASKS": "13",
    "SLURM_NODEID": "1",
    "SLURM_LOCALID": "1",
    "SLURM_JOB_ID": "77",
}


def ranks(prefix):
    values = {"RANK": "3", "SIZE": "4", "LOCAL_RANK": "1", "LOCAL_SIZE": "2"}
    return {f"{prefix}_{name}": value for name, value in values.items()}


def cluster():
    jobs = {"chief": ["localhost:1"], "worker": ["127.0.0.1:2", "[::1]:3"]}
    tf_config = as_json({"cluster": jobs, "task": {"type": "worker", "index": 1}})
    environments = [
        ranks("HOROVOD") | {"HOROVOD_ELASTIC": "1"},
        ranks("OMPI_COMM_WORLD"),
        {"PMI_RANK": "1", "PMI_SIZE": "2", "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "1"},
        {"SLURM_PTY_PORT": "40000", "SLURM_PROCID": "0", "SLURM_TASK_PID": "9999999"},
    ]

    def sample(env, weight=1):
        return Sample(readers.cluster, {name: text(value) for name, value in env.items()}, weight)

    return [
        *map(sample, environments),
        sample(SLURM, weight=6),
        sample({"--worker_hosts": "localhost:1,127.0.0.1:2,[::1]:3"}, weight=2),
        Sample(readers.cluster, {"TF_CONFIG": tf_config}, weight=4),
    ]


PARSERS = {
    samples.__name__: samples
    for samples in (
        *(idx, records, cifar, class_tables, lists, coco, yolo, voc, labelme, via, cvat),
        *(config, checkpoint, cluster),
    )
}
