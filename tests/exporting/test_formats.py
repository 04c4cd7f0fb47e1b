"""Each export, run without Samestep and by its JSON alone, gives what the checkpoint predicts."""

import importlib.util
import json
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from scipy import ndimage
from scipy.special import softmax

from official import api
from official.detr import model as detr
from official.detr import stock as stock_detr
from official.errors import UserError
from official.layers import stock
from official.layers.batch_norm import BatchNorm
from official.mnist.settings import MnistSettings
from official.mnist.task import MnistTask
from official.resnet import model as resnet
from official.serving import checking, formats
from official.unet import model as unet
from tests.outputs.support import contents, writer
from tests.support import ROOT, processes, run
from tests.support.toy import regression, source, toy

STORED = ROOT / "tests/released/0.2.0"
SIZES = {"mnist": None, "resnet": (37, 50), "unet": (24, 40), "detr": (32, 48)}
FILES = {"onnx": "model.onnx", "litert": "model.tflite", "keras": "model.keras"}
PAIRS = [(m, f) for m in SIZES for f in FILES if (m, f) != ("detr", "keras")]  # That run has masks.


def export(model, form, folder, *flags):
    run(model, "--mode export --export_format", form, "--export_dir", folder, *flags)


def picture(sides):
    noise = np.random.RandomState(1).normal(size=(*sides, 3))
    return np.clip(128 + 600 * ndimage.gaussian_filter(noise, (2, 2, 0)), 0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder for each model, with its exports, an input, and what they give for that."""
    root, by_runtime = tmp_path_factory.mktemp("exports"), {}
    for model, form in PAIRS:
        size = "--export_size {},{}".format(*SIZES[model]) if model in ("unet", "detr") else ""
        export(model, form, root / model, "--model_dir", STORED / model / "run", size)
        facts = json.loads((STORED / model / "run/config.json").read_text())["data"]["facts"]
        pixels = picture(SIZES[model] or facts["image_shape"][:2])
        is_grey = model == "mnist" or facts.get("channels") == 1
        Image.fromarray(pixels[..., 0] if is_grey else pixels).save(root / model / "image.png")
        blocked = "official" if form == "keras" else "official,tensorflow,keras"
        files = [root / model / name for name in (FILES[form], "image.png")]
        by_runtime.setdefault(blocked, []).extend(files)
    for blocked, files in by_runtime.items():
        script = Path(__file__).with_name("elsewhere.py")
        done = processes.finish(processes.PYTHON, script, blocked, *files)
        assert done.status == 0, done.output
    return root


@pytest.mark.slow
@pytest.mark.parametrize(("model", "form"), PAIRS)
def test_an_export_gives_what_the_checkpoint_predicts(exported, model, form):
    outputs = {k: v[0] for k, v in np.load(exported / model / f"{FILES[form]}.npz").items()}
    described = json.loads((exported / model / f"{FILES[form]}.json").read_text())
    options = {"score_threshold": 0} if model == "detr" else {}
    predictor = api.load(STORED / model / "run", **options)
    expected = predictor(exported / model / "image.png")
    assert described["class_names"] == predictor.class_names
    assert all(output["meaning"] for output in described["outputs"].values())

    if model == "unet":
        mask = outputs["logits"].argmax(-1) if form == "keras" else outputs["mask"]
        assert len(np.unique(expected["mask"])) > 1
        assert np.mean(mask == expected["mask"]) >= 0.999
    elif model == "detr":
        best_first = np.argsort(-outputs["scores"], kind="stable")
        for query, detection in zip(best_first, expected["detections"], strict=True):
            assert outputs["scores"][query] == pytest.approx(detection["score"], abs=1e-3)
            assert outputs["boxes"][query] == pytest.approx(detection["bbox"], abs=1e-3)
            assert outputs["category_ids"][query] == detection["category_id"]
    else:
        probabilities = softmax(outputs["logits"]) if form == "keras" else outputs["probabilities"]
        for entry in expected["top"]:
            assert probabilities[entry["index"]] == pytest.approx(entry["probability"], abs=1e-4)


def with_random_norms(network):
    """New networks have norms that change nothing, and heads of zeros."""
    random = np.random.RandomState(0)
    for weight in network.weights:
        if len(weight.shape) == 1:
            weight.assign(random.uniform(0.3, 0.8, weight.shape))
        elif not np.any(weight.numpy()):
            weight.assign(random.normal(0, 0.1, weight.shape))
    return network


def assert_only_stock_layers(network):
    network.save("model.keras")
    with zipfile.ZipFile("model.keras") as archive:
        assert b"official" not in archive.read("config.json")
    return keras.saving.load_model("model.keras")


@pytest.mark.slow
@pytest.mark.parametrize(
    "build", [lambda: resnet.build(9, 3), lambda: unet.build_on_resnet(3, 2, 18)], ids=["9", "unet"]
)
def test_the_other_networks_in_stock_layers(build):
    network, pixels = with_random_norms(build()), picture((32, 64))[None] / np.float32(255)
    expected = network(pixels)
    copy = assert_only_stock_layers(stock.copy_of(network))
    np.testing.assert_allclose(copy(pixels), expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.slow
def test_detr_in_stock_layers():
    network = with_random_norms(detr.Detr(detr.SIZES["small"], 3, 4, dropout=0.1))
    pixels = np.stack([picture((30, 50)), picture((30, 50))[::-1]]).astype(np.float32)
    logits, boxes, _ = network(pixels, tf.constant([[30, 50]] * 2))
    outputs = assert_only_stock_layers(stock_detr.copy_of(network, (30, 50)))(pixels)
    np.testing.assert_allclose(outputs["logits"], logits[-1], atol=1e-4)
    np.testing.assert_allclose(outputs["relative_boxes"], boxes[-1], atol=1e-4)


def own_model(serve):
    def build():
        inner = keras.Sequential([keras.Input([3]), keras.layers.Dense(2), BatchNorm()])
        return with_random_norms(keras.Sequential([keras.Input([3]), inner]))

    def endpoints(task):
        return {"serve": (lambda x: serve(task.model(x)), [tf.TensorSpec([None, 3])])}

    def loss(model, batch):
        return model(batch["x"])

    classes = toy(loss, source(x=np.ones([4, 3])), model=build, endpoints=endpoints)
    run(classes, "--model_dir run --max_train_steps 0")
    return classes


@pytest.mark.slow
def test_a_model_of_ones_own_exports_by_default_and_nothing_is_lost():
    classes = own_model(tf.nn.softmax)
    Path("out").mkdir()
    Path("out/model.onnx").write_text("mine")
    for form in FILES:
        export(classes, form, "out", "--model_dir run")
    assert [path.read_text() for path in Path("out").glob("earlier/*/model.onnx")] == ["mine"]
    x = np.float32([[1, 2, 3]])
    logits = classes[1].last.model(x)
    for form, name in FILES.items():
        [found] = formats.FORMATS[form].run(Path("out", name), x).values()
        np.testing.assert_allclose(found, logits if form == "keras" else softmax(logits), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "litert"])
def test_an_op_that_the_runtime_lacks_is_named(form):
    with pytest.raises(UserError, match=f"toy cannot be exported as {form}: .*Zeta"):
        export(own_model(lambda x: tf.math.zeta(x * x + 2, 1.0)), form, "out", "--model_dir run")
    assert not contents("out")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["saved_model", "onnx"])
def test_an_export_that_computes_something_else_is_not_kept(form):
    classes = own_model(lambda x: x if tf.executing_eagerly() else x + 0.1)
    with pytest.raises(
        UserError, match=r"does not compute what the checkpoint does: its .* is off"
    ):
        export(classes, form, "out", "--model_dir run")
    assert not contents("out")


def test_an_endpoint_that_cannot_be_checked_is_still_saved(capsys):
    def endpoints(task):
        def parse(text):
            return tf.strings.to_number(text) * task.model.w

        def draw(x):
            return x + tf.random.uniform([])

        text, number = tf.TensorSpec([], tf.string), tf.TensorSpec([])
        return {"serve": (parse, [text]), "draw": (draw, [number])}

    classes = toy(regression, source(x=[1]), endpoints=endpoints)
    run(classes, "--model_dir run")
    export(classes, "saved_model", "out", "--model_dir run")
    assert tf.saved_model.load("out").serve("3") == 3
    assert json.loads(Path("out/saved_model.json").read_text())["checked"] is None
    assert capsys.readouterr().err.count("is not checked") == 2


@pytest.mark.slow
def test_a_subclass_never_exports_what_only_its_parent_serves():
    class Doubled(MnistTask):
        def serve(self, images):
            return {"doubled": 2 * tf.cast(images, tf.float32)}

    for form in ("saved_model", "onnx"):
        export((MnistSettings, Doubled), form, form, "--model_dir", STORED / "mnist/run")
    assert "serve_bytes" not in tf.saved_model.load("saved_model").signatures
    assert list(json.loads(Path("onnx/model.onnx.json").read_text())["outputs"]) == ["doubled"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["saved_model", "litert"])
def test_a_run_in_16_bits_exports(form):
    export("mnist", form, "out", "--dtype bf16 --model_dir", STORED / "mnist/run")
    [described] = Path("out").glob("*.json")
    limit = 0.05 if form == "saved_model" else 1e-5  # Only a SavedModel stays in 16 bits.
    assert json.loads(described.read_text())["checked"]["float_error"] < limit


def test_the_comparison_counts_labels_and_scales_floats():
    labels = np.zeros(2000, int)
    assert checking.compare({"a": labels + (np.arange(2000) < 2)}, {"a": labels}, 0, "It")
    with pytest.raises(UserError, match=r"0\.1% of its a differs"):
        checking.compare({"a": labels + (np.arange(2000) < 3)}, {"a": labels}, 0, "It")
    boxes = np.float64([0, 500])
    assert checking.compare(
        {"a": boxes + 0.05}, {"a": boxes}, 1e-3, "It"
    ).float_error == pytest.approx(1e-4)
    for wrong in (boxes + 1, boxes * np.nan, boxes[:1]):
        with pytest.raises(UserError):
            checking.compare({"a": wrong}, {"a": boxes}, 1e-3, "It")


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("detr", "--export_format keras", "mask head has no form"),
        ("mnist", "--export_format keras --tta_flip", "Give --notta_flip"),
        ("unet", "--export_size 64", "SavedModel takes any size"),
        ("unet", "--export_format onnx --export_size 8,8,8", "a height and a width"),
    ],
)
def test_what_cannot_be_made_is_refused(model, flags, message):
    with pytest.raises(UserError, match=message):
        run(model, "--mode export --export_dir out", flags, "--model_dir", STORED / model / "run")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r'needs tf2onnx.*pip install "\.\[export\]"'):
        export(writer(), "onnx", "out", "--model_dir run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "model", ["resnet", "unet", pytest.param("detr", marks=pytest.mark.thorough)]
)
def test_a_saved_model_takes_files_of_several_sizes_as_bytes(model):
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(picture((40, 56))).save("turned.jpg", exif=turned)
    Image.fromarray(np.dstack([picture((33, 33)), picture((33, 33))[..., 0]])).save("alpha.png")
    Image.fromarray(picture((20, 30))).save("plain.bmp")
    names = ["turned.jpg", "alpha.png", "plain.bmp"]
    export(model, "saved_model", "out", "--model_dir", STORED / model / "run")
    signature = tf.saved_model.load("out").signatures["serve_bytes"]
    served = signature(image_bytes=tf.constant([Path(name).read_bytes() for name in names]))
    described = json.loads(Path("out/saved_model.json").read_text())["signatures"]["serve_bytes"]
    assert described["outputs"].keys() == served.keys()

    options = {"score_threshold": 0} if model == "detr" else {}
    for row, expected in enumerate(api.load(STORED / model / "run", **options)(names)):
        if model == "unet":
            mask = tf.io.decode_png(served["mask_bytes"][row])[..., 0]
            assert np.array_equal(mask, expected["mask"])
        elif model == "detr":
            best = served["scores"][row].numpy().argmax()
            box = expected["detections"][0]["bbox"]
            assert served["boxes"][row, best].numpy() == pytest.approx(box, abs=1e-3)
        else:
            best = expected["top"][0]
            assert served["label"][row] == best["label"]
            assert np.max(served["probabilities"][row]) == pytest.approx(best["probability"])
