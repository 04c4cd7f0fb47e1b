import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from pycocotools import mask as rle

from official import api
from official.errors import UserError
from official.mnist.serving import MnistServing
from official.mnist.task import MnistTask
from official.training import Serving
from tests.support import ROOT, hub_model, run
from tests.support.toy import regression, source, toy

STORED = ROOT / "tests/released/0.2.0"


def write_pictures(sizes=((40, 52), (31, 33), (40, 52), (40, 52), (12, 14))):
    Path("inputs").mkdir()
    for index, sides in enumerate(sizes):
        coarse = np.random.RandomState(index).randint(0, 256, (5, 5, 3), np.uint8)
        Image.fromarray(coarse).resize(sides[::-1]).save(f"inputs/{index}.png")
    return sorted(Path("inputs").iterdir())


def assert_alike(ours, theirs):
    """`theirs` is JSON, in which pictures are paths and masks are encoded."""
    if isinstance(ours, np.ndarray) and isinstance(theirs, dict):
        assert ours.dtype == bool and np.array_equal(ours, rle.decode(theirs))
    elif isinstance(ours, np.ndarray):
        saved = np.asarray(Image.open(theirs))
        assert ours.shape == saved.shape and (theirs.endswith(".jpg") or (ours == saved).all())
    elif isinstance(ours, dict):
        assert ours.keys() == theirs.keys()
        for key in ours.keys() - {"file"}:
            assert_alike(ours[key], theirs[key])
    elif isinstance(ours, list):
        for pair in zip(ours, theirs, strict=True):
            assert_alike(*pair)
    else:
        assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["mnist", "resnet", "unet", "detr"])
def test_batches_of_paths_arrays_and_images_give_what_each_file_does_alone(model):
    paths, folder = write_pictures(), STORED / model / "run"
    options = {"score_threshold": 0} if model == "detr" else {}
    flags = [f"--{name}={value}" for name, value in options.items()]
    one_at_a_time = "--deterministic --mode predict --inputs inputs --output_dir out"
    run(model, one_at_a_time, *flags, "--model_dir", folder)
    written = json.loads(Path("out/predictions.json").read_text())

    predictor = api.load(folder, deterministic=False, **options)
    assert_alike(predictor(paths), written)
    assert_alike(predictor([np.asarray(Image.open(path)) for path in paths]), written)
    assert_alike(predictor(Image.open(paths[1])), written[1])
    assert predictor(str(paths[0]))["file"] == written[0]["file"]
    assert predictor([]) == []


@pytest.fixture(scope="module")
def digits():
    return api.load(STORED / "mnist/run")


def test_an_image_in_memory_is_seen_as_its_file_is(digits):
    pixels = np.random.RandomState(0).randint(0, 256, (20, 30, 4), np.uint8)
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(pixels).save("alpha.png")
    Image.fromarray(pixels[..., :3]).quantize(8).save("palette.png")
    Image.fromarray(pixels[..., :3]).save("turned.jpg", exif=turned)
    Image.fromarray(pixels[..., 0] * np.uint16(257)).save("deep.png")
    for name in ("alpha.png", "palette.png", "turned.jpg", "deep.png"):
        assert digits(Image.open(name))["top"] == digits(name)["top"]
    assert digits(pixels)["top"] == digits("alpha.png")["top"]
    assert digits(pixels[..., 0])["top"] == digits("deep.png")["top"]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (np.zeros([8, 8, 3]), "float64, which does not tell what value is white"),
        (np.zeros([2, 8, 8, 3], np.uint8), "several images as a list"),
        (np.zeros([3, 8, 8], np.uint8), "8 channels"),
        (np.zeros([0, 8], np.uint8), "An image is numbers"),
        ("missing.png", "missing.png cannot be read"),
        (b"bytes", "not bytes"),
        (None, "not NoneType"),
    ],
)
def test_what_is_no_image_is_refused(digits, given, message):
    with pytest.raises(UserError, match=message):
        digits(given)


def test_the_model_has_the_runs_weights_and_the_callers_keras_is_left_alone():
    keras.config.set_dtype_policy("mixed_bfloat16")
    before = keras.layers.Dense(1).name
    model = api.load(STORED / "mnist/run").model
    assert model.compute_dtype == "float32"
    assert keras.config.dtype_policy().name == "mixed_bfloat16"
    assert keras.layers.Dense(1).name not in (before, "dense")
    loaded = model.get_weights()
    model.load_weights(STORED / "mnist/run/model.weights.h5")
    assert all(map(np.array_equal, loaded, model.get_weights()))


@pytest.mark.slow
def test_a_model_of_ones_own_with_unnamed_layers():
    x = np.random.RandomState(0).normal(size=(8, 3)).astype(np.float32)
    task = api.supervised(
        lambda: keras.Sequential([keras.Input([3]), keras.layers.Dense(2)]), "mse", (x, x[:, :2])
    )
    run((api.running.settings_class(task), task), "--model_dir run -te 1")
    with pytest.raises(UserError, match=r"run of supervised. Give its class"):
        api.load("run")
    predictor = api.load("run", task)
    found = [prediction["outputs"] for prediction in predictor(list(x))]
    np.testing.assert_allclose(found, predictor.model(x), atol=1e-6)


def test_a_serving_that_overrides_serve_is_run_whole(digits):
    class RotatedServing(MnistServing):
        def serve(self, images):
            return super().serve(images[:, ::-1, ::-1])

    class Rotated(MnistTask):
        def serving(self):
            return RotatedServing(self)

    pixels = np.asarray(Image.open(write_pictures()[0]))
    assert_alike(api.load(STORED / "mnist/run", Rotated)(pixels), digits(pixels[::-1, ::-1]))


def test_what_holds_no_weights_is_refused():
    shutil.copytree(STORED / "mnist/run", "run", ignore=shutil.ignore_patterns("step-*", "*.h5"))
    for name, message in (("run", "no trained run"), ("nowhere", "does not exist")):
        with pytest.raises(UserError, match=message):
            api.load(name)
    with pytest.raises(UserError, match="has no setting 'colour'"):
        api.load(STORED / "mnist/run", colour=1)
    config = Path("run/config.json")
    config.write_text(config.read_text().replace('"model": "mnist"', '"model": "verify"'))
    with pytest.raises(UserError, match="Give its class"):
        api.load("run")


def test_the_command_runs_alike_shapes_together_in_order_and_skips_bad_files():
    batches = []

    def double(batch):
        batches.append(batch.tolist())
        return 2 * batch

    class Doubling(Serving):
        input = tf.TensorSpec([None, None], tf.float64)
        input_suffixes = (".txt",)

        def read(self, file):
            if not file.read_text():
                raise UserError(f"{file} is empty.")
            return np.array(file.read_text().split(), float)

        def infer(self, batch):
            return {"doubled": tf.numpy_function(double, [batch], tf.float64)}

    settings, task = toy(regression, source(x=[1]), serving=lambda task: Doubling(task))
    Path("inputs").mkdir()
    for index, content in enumerate(["1", "2 3", "", "4", "5"]):
        Path(f"inputs/{index}.txt").write_text(content)
    run((settings, task), "--model_dir run")
    with pytest.raises(UserError, match=r"2\.txt is empty"):
        run((settings, task), "--model_dir run --mode predict --inputs inputs")
    batches.clear()
    skipping = type("Skipping", (settings,), {"skips_bad_examples": True})
    found = run((skipping, task), "--model_dir run --mode predict --inputs inputs")["predictions"]
    assert [entry["doubled"] for entry in found] == [[2], [4, 6], [8], [10]]
    assert batches == [[[1], [4]], [[2, 3]], [[5]]]


@pytest.mark.slow
def test_published_weights_load_by_their_name():
    name, [path, *_] = hub_model("timm/resnet18.a1_in1k"), write_pictures()
    [written] = run("resnet", "--mode predict --pretrained", name, "--inputs", path)["predictions"]
    assert_alike(api.load(name)(path), written)
