"""A stored run keeps its release's reading of its data, where today's differs."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile

from official.datasets.formats import searches
from official.engine.examples import Examples
from official.migrate import manifests
from official.outputs.config import DataIdentity
from tests.datasets import exports
from tests.datasets.writers import bands, noise, save, write_text
from tests.support import classes_of, processes, records, run

pytestmark = pytest.mark.slow


def write_for_resnet():
    """0.2.0 took the splits for classes, and scaled 12 bits as 16."""
    Path("data/train_images").mkdir(parents=True)
    for number in range(4):
        tifffile.imwrite(f"data/train_images/{number}.tif", noise(number)[..., 0] * np.uint16(16))
        save(f"data/test_images/{number}.png", noise(number))
    save("data/test_images/4.avif", noise())
    write_text("data/train.csv", "image,label\n0.tif,a\n1.tif,b\n2.tif,a\n3.tif,c\n")
    return "--image_size 8"


def write_for_unet():
    """0.2.0 took the first folder of masks, and blended the fourth band with white."""
    for number in range(4):
        save(f"data/images/{number}.tif", np.dstack([noise(number), noise(9)[..., 0]]))
        save(f"data/masks/{number}.png", bands(0, 255, width=8))
        save(f"data/annotations/{number}.png", bands(0, 1, 2, 3))
    return "--depth 1 --base_filters 2 --crop_size 16"


@pytest.mark.parametrize(
    ("model", "write"), [("resnet", write_for_resnet), ("unet", write_for_unet)]
)
def test_it_evaluates_and_resumes_as_before(model, write, release):
    flags = f"--data_dir data --model_dir run -bs 2 {write()}"
    command = f"-m official.{model} {flags} --max_train_steps 1"
    done = processes.finish(processes.PYTHON, command, env={"PYTHONPATH": str(release("0.2.0"))})
    assert done.status == 0, done.output
    stored = {
        name: json.loads(Path(f"run/{name}.json").read_text()) for name in ("config", "results")
    }
    assert stored["config"]["format_version"] == 1

    loss = run(model, "--mode eval --model_dir run")["eval"]["loss"]
    assert loss == pytest.approx(stored["results"]["eval"]["loss"], rel=1e-5)
    for steps in (2, 3):  # The first of these rewrites the configuration.
        assert run(model, f"--model_dir run --max_train_steps {steps}")["step"] == steps
    data = json.loads(Path("run/config.json").read_text())["data"]
    assert data["train"].split()[0] == stored["config"]["data"]["train"].split()[0]
    assert data["facts"].items() >= stored["config"]["data"]["facts"].items()
    again = run(model, "--mode eval --model_dir run")["eval"]["loss"]
    assert again == records("run", "eval")[-1]["loss"]


DESCRIBE = """
import importlib, json, pathlib
from official import api
from official.errors import UserError

described = {}
for model, folder in json.loads(pathlib.Path("folders.json").read_text()):
    main = importlib.import_module(f"official.{model}.__main__")
    [settings] = [each for name, each in vars(main).items() if name.endswith("Settings")]
    try:
        data = main.load_task().load_data(settings.create({"data_dir": folder}), None)
    except UserError:
        continue
    described[folder] = model, data.facts, len(data.train), data.train.fingerprint()[:12]
pathlib.Path("described.json").write_text(json.dumps(described))
"""


def guessed_labels(photos, rng):
    exports.table_with_a_column_of_splits(photos, rng)
    cells = ["NA", "cat", "dog", "cat|dog", "cat dog", "null", "cat", "dog", "dog"]
    rows = [(p.name, cell, n % 2) for n, (p, cell) in enumerate(zip(photos, cells, strict=True))]
    exports.write_rows("labels.csv", [("image", "label", "split"), *rows])


def guessed_folders(photos, rng):
    for photo in photos:
        for folder in (photo.label, f"all/{photo.label}", "test"):
            photo.save(f"{folder}/{photo.name}.png")


def guessed_masks(photos, rng):
    exports.masks_with_lists(photos, rng)
    shutil.copytree("masks", "vessels")


def guessed_format(photos, rng):
    exports.yolo(photos, rng)
    for photo in photos:
        write_text(f"images/{photo.split}/{photo.name}.xml", exports.voc_document(photo))
        write_text(f"labels/{photo.split}/{photo.name}.txt", "0 0.5 0.5 0.4 0.6 0.5 0.3 0.4 0.7")
    shutil.rmtree("labels/val")


WRITERS = {
    "resnet": [*exports.LABELS, guessed_labels, guessed_folders],
    "unet": [*exports.MASKS, guessed_masks],
    "detr": [*exports.OUTLINES, *exports.BOXES, guessed_format],
}


def test_a_run_of_0_3_finds_its_examples_in_whatever_that_release_has_read(release, monkeypatch):
    top, folders = Path.cwd(), []
    for model, writers in WRITERS.items():
        for write in writers:
            (top / model / write.__name__).mkdir(parents=True)
            monkeypatch.chdir(top / model / write.__name__)
            write(exports.make(seed=1), random.Random(0))
            folders.append((model, str(Path.cwd())))
    monkeypatch.chdir(top)
    Path("describe.py").write_text(DESCRIBE)
    Path("folders.json").write_text(json.dumps(folders))
    environment = {"PYTHONPATH": str(release("0.3.0"))}
    done = processes.finish(processes.PYTHON, "describe.py", env=environment)
    assert done.status == 0, done.output
    stored = json.loads(Path("described.json").read_text())
    assert len(stored) >= 20 and sum("guessed" in folder for folder in stored) == 4

    for folder, (model, facts, count, digest) in stored.items():
        identity = DataIdentity(f"{count:,} examples (digest {digest})", None, facts, [], "0.3.0")
        settings_class, task = classes_of(model)
        settings = settings_class.create({"data_dir": folder})
        with searches.using(manifests.search_of(identity)):
            data = task.load_data(settings, facts)
        examples = Examples.of(data, settings)
        is_bad = np.zeros(len(examples.manifest.entries), bool)
        assert manifests.rebuild(identity, examples, data.rule, is_bad), folder
