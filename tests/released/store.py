"""Stores small runs with a release's own code: `python -m tests.released.store 0.4.0`.

It only adds what is missing, since a stored run must never be written anew. A folder has:

    run/            The run, stopped in mid-epoch.
    data/           Its data. With `flags.txt`, that was the command.
    resumed.json    What the release reached by resuming the run.
    examples.json   The examples of each step of that resume.
"""

import json
import shutil
import sys
from pathlib import Path

import numpy as np

from tests.datasets.writers import bands, idx_bytes, noise, save, write_text
from tests.support import processes, release
from tests.support.processes import PYTHON

HERE = Path(__file__).parent
WORK = Path("/tmp/stored")  # The runs remember this path.
# These fields are whole numbers that no processor rounds otherwise.
EXACT_FIELDS = {
    "mnist": ("key", "image", "label"),
    "resnet": ("key", "image", "label"),
    "resnet_table": ("key", "image", "has_class"),
    "unet": ("key", "mask"),
    "detr": ("key", "picture", "labels"),
}
# Each has the release from which on it is stored.
PROGRAMS = {
    "supervised": "0.2.0",
    "fit_arrays": "0.3.0",
    "fit_dataset": "0.3.0",
    "fit_source": "0.4.0",
}


def write_mnist(data):
    """No test files, so a part is held out."""
    images = np.random.RandomState(0).randint(0, 256, (24, 4, 4), np.uint8)
    data.mkdir()
    (data / "train-images-idx3-ubyte").write_bytes(idx_bytes(images))
    (data / "train-labels-idx1-ubyte").write_bytes(idx_bytes(np.uint8(range(24)) % 3))
    return "-bs 6 --micro_batch_size 2 -te 2 --shift 1 --optimizer sgd -lr 0.1 --ema_decay 0.9"


def write_resnet(data):
    """No splits, two versions of each picture, and a file that cannot be read."""
    for number in range(16):
        name = f"shot{number // 2}_png.rf.{number:032x}.png"
        save(data / ("cat", "dog")[number // 8] / name, noise(number))
    write_text(data / "cat/broken.png", "")
    recipe = "-bs 6 --bn_group_size 2 --image_size 16 -te 2 --optimizer sgd -lr 0.001"
    return f"{recipe} --skip_bad_files"


def write_unet(data):
    """It stops early, and has only a test split."""
    for number in range(9):
        split = "train" if number < 7 else "test"
        save(data / split / f"images/{number}.png", noise(number))
        save(data / split / f"masks/{number}.png", np.roll(bands(0, 0, 1, 2), number, axis=1))
    network = "--depth 1 --base_filters 4 --crop_size 16 --tile_size 16 --noaugment"
    stopping = "--epochs_between_evals 1 --early_stopping_patience 3"
    return f"{network} -bs 3 --micro_batch_size 1 -te 2 {stopping} --ema_decay 0.5"


def write_detr(data):
    """YOLO's format, with no splits."""
    for number in range(9):
        save(data / f"images/{number}.png", noise(number, side=32))
        write_text(data / f"labels/{number}.txt", f"{number % 2} 0.5 0.5 0.{number + 1} 0.5\n")
    write_text(data / "classes.txt", "ant\nbee\n")
    network = "--detr_size small --num_queries 5 --image_size 32 --noaugment"
    return f"{network} -bs 3 --micro_batch_size 1 -te 2 --optimizer sgd -lr 0.1"


def write_resnet_table(data):
    """Several classes an image, patients, a validation image's copy in training, and Muon."""
    rows = ["image,labels,patient_id,split"]
    for number in range(12):
        save(data / f"{number}.png", noise(number % 11))
        labels = ("cat", "dog", "cat|dog")[number % 3]
        rows.append(f"{number}.png,{labels},p{number // 2},{'train' if number < 8 else 'val'}")
    write_text(data / "labels.csv", "\n".join(rows))
    return "-bs 2 --bn_group_size 2 --image_size 8 -te 2 --optimizer muon -lr 0.001"


# Each has the release from which on it is stored. A run's name starts with its model's.
RUNS = {
    "mnist": ("0.2.0", write_mnist),
    "resnet": ("0.2.0", write_resnet),
    "unet": ("0.2.0", write_unet),
    "detr": ("0.2.0", write_detr),
    "resnet_table": ("0.4.0", write_resnet_table),
}


def examples_in(name, run):
    """The exact fields of the examples of each step in a run's audit."""
    _, *steps = map(json.loads, Path(run, "audit.jsonl").read_text().splitlines())
    return [[[e[field] for field in EXACT_FIELDS[name]] for e in s["examples"]] for s in steps]


def model_of(name):
    return name.partition("_")[0]


def write_json(path, value, indent=None):
    path.write_text(json.dumps(value, indent=indent) + "\n")


class Release:
    def __init__(self, version):
        self.code = release.extract(version, WORK / "code")
        self.folder = HERE / version

    def python(self, *command, cwd):
        offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        done = processes.finish(
            PYTHON, *command, cwd=cwd, env={"PYTHONPATH": str(self.code), **offline}
        )
        assert done.status == 0, done.output

    def store_run(self, name, write_data):
        work, stored = WORK / name, self.folder / name
        work.mkdir()
        flags = f"--deterministic {write_data(work / 'data')}"
        command = f"-m official.{model_of(name)} --model_dir run"
        save(work / "input.png", noise(99))
        extras = "--audit --tracker wandb" if name == "unet" else ""
        self.python(command, flags, extras, "--data_dir data --max_train_steps 2", cwd=work)
        self.python(command, "--mode inspect", cwd=work)
        self.python(command, "--mode predict --inputs input.png", cwd=work)
        self.python(command, "--mode export --export_format onnx --export_dir shipped", cwd=work)

        pictures = "contact_sheet.png", "worst_mistakes.png", "predictions"
        unread = shutil.ignore_patterns("tensorboard", ".lock", *pictures)
        shutil.copytree(work / "run", stored / "run", ignore=unread)
        shutil.copytree(work / "data", stored / "data")
        shutil.copy(work / "shipped/model.onnx.json", stored)
        shutil.copy(work / "input.png", stored)
        (stored / "flags.txt").write_text(f"{flags}\n")

    def resume_run(self, name):
        stored = self.folder / name
        work = shutil.copytree(stored, WORK / f"resumed_{name}")
        command = f"-m official.{model_of(name)} --model_dir run --data_dir data --audit"
        self.python(command, cwd=work)
        write_json(stored / "examples.json", examples_in(name, work / "run"))
        if not (stored / "resumed.json").exists():
            results = json.loads((work / "run/results.json").read_text())
            write_json(stored / "resumed.json", {k: results[k] for k in ("step", "eval")}, 2)

    def store_program(self, name):
        work, stored = WORK / name, self.folder / name
        work.mkdir()
        self.python(HERE / "programs.py", name, '{"max_train_steps":4}', cwd=work)
        unread = shutil.ignore_patterns("tensorboard", ".lock")
        shutil.copytree(work / "run", stored / "run", ignore=unread)
        self.python(HERE / "programs.py", name, "{}", cwd=work)
        write_json(stored / "resumed.json", json.loads((work / "reached.json").read_text()), 2)


def main(version):
    WORK.mkdir()
    try:
        released = Release(version)
        for name, (first, write_data) in RUNS.items():
            if version not in release.since(first):
                continue
            if not (released.folder / name).exists():
                released.store_run(name, write_data)
            if not (released.folder / name / "examples.json").exists():
                released.resume_run(name)
        for name, first in PROGRAMS.items():
            if version in release.since(first) and not (released.folder / name).exists():
                released.store_program(name)
    finally:
        shutil.rmtree(WORK)


if __name__ == "__main__":
    main(sys.argv[1])
