"""A run of 0.2.0 keeps that release's reading of its data, where today's differs."""

import json
from pathlib import Path

import numpy as np
import pytest
import tifffile

from tests.datasets.writers import bands, noise, save, write_text
from tests.support import processes, records, run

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
