"""Each export, run without Samestep and with only what comes with it, gives what is predicted."""

import importlib.util
import itertools
import json
import runpy
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image
from scipy import ndimage
from scipy.special import softmax

from official import api
from official.detr import model as detr
from official.detr import stock as stock_detr
from official.errors import UserError
from official.layers import stock
from official.layers.batch_norm import BatchNorm
from official.mnist import standalone as mnist_steps
from official.mnist.serving import MnistServing
from official.mnist.settings import MnistSettings
from official.mnist.task import MnistTask
from official.resnet import model as resnet
from official.serving import checking, formats, read_image
from official.training import Serving
from official.unet import model as unet
from tests.outputs.support import contents, writer
from tests.support import ROOT, processes, run
from tests.support.toy import regression, source, toy

STORED = ROOT / "tests/released/0.2.0"
MODELS = ["mnist", "resnet", "unet", "detr"]
FILES = {"onnx": "model.onnx", "litert": "model.tflite", "keras": "model.keras"}
PAIRS = [
    (m, f) for m in MODELS for f in FILES if (m, f) != ("detr", "keras")
]  # That run has masks.


def export(model, form, folder, *flags):
    run(model, "--mode export --export_format", form, "--export_dir", folder, *flags)


def picture(sides):
    noise = np.random.RandomState(1).normal(size=(*sides, 3))
    return np.clip(128 + 600 * ndimage.gaussian_filter(noise, (2, 2, 0)), 0, 255).astype(np.uint8)


def write_images(folder):
    """Of other shapes than the product's own check has, and as people save them."""
    folder.mkdir()
    turned = Image.Exif()
    turned[0x0112] = 8
    Image.fromarray(picture((40, 57))).save(folder / "turned.jpg", exif=turned)
    Image.fromarray(picture((19, 90))).save(folder / "turned.png", exif=turned)
    translucent = np.dstack([picture((33, 33)), picture((33, 33))[..., 0]])
    Image.fromarray(translucent).save(folder / "alpha.png")
    Image.fromarray(picture((21, 30))).quantize(8).save(folder / "palette.png", transparency=2)
    Image.fromarray(picture((20, 30))).save(folder / "plain.bmp")
    return sorted(folder.iterdir())


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A folder of images, and one for each model with its exports and what they give for those."""
    root, by_runtime = tmp_path_factory.mktemp("exports"), {}
    write_images(root / "images")
    for model, form in PAIRS:
        export(model, form, root / model, "--model_dir", STORED / model / "run")
        blocked = "official" if form == "keras" else "official,tensorflow,keras"
        by_runtime.setdefault(blocked, []).append(root / model / FILES[form])
    for blocked, files in by_runtime.items():
        script = Path(__file__).with_name("elsewhere.py")
        done = processes.finish(processes.PYTHON, script, blocked, root / "images", *files)
        assert done.status == 0, done.output
    return root


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_an_export_gives_what_the_checkpoint_predicts(exported, model):
    options = {"score_threshold": 0} if model == "detr" else {}
    predictor = api.load(STORED / model / "run", **options)
    images = sorted((exported / "images").iterdir())
    predictions = predictor(images)
    for file in (exported / model / FILES[form] for each, form in PAIRS if each == model):
        described = json.loads(Path(f"{file}.json").read_text())
        assert described["class_names"] == predictor.class_names
        assert all(output["meaning"] for output in described["outputs"].values())
        for image, expected in zip(images, predictions, strict=True):
            assert_predicts(np.load(f"{file}.{image.name}.npz"), expected)


def assert_predicts(outputs, expected):
    if "mask" in expected:
        assert len(np.unique(expected["mask"])) > 1
        assert np.mean(outputs["mask"] == expected["mask"]) >= 0.999
    elif "detections" in expected:
        best_first = np.argsort(-outputs["scores"], kind="stable")
        for query, detection in zip(best_first, expected["detections"], strict=True):
            assert outputs["scores"][query] == pytest.approx(detection["score"], abs=1e-3)
            assert outputs["boxes"][query] == pytest.approx(detection["bbox"], abs=1e-3)
            assert outputs["category_ids"][query] == detection["category_id"]
    else:
        for entry in expected["top"]:
            found = outputs["probabilities"][entry["index"]]
            assert found == pytest.approx(entry["probability"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("resizing", ["transformers", "timm"])
def test_the_json_alone_tells_how_a_crop_is_rounded(resizing):
    """The margin of 7 pixels is cut as 3 and 4, or as 4 and 3."""
    flags = f"--image_size 16 --resizing {resizing} --model_dir", STORED / "resnet/run"
    export("resnet", "keras", "out", *flags)
    steps = json.loads(Path("out/model.keras.json").read_text())["preprocessing"]
    assert (steps["resize_shorter_side"], steps["centre_crop"]) == (16, [16, 16])
    left = {"down": 3, "half to even": 4}[steps["crop_rounding"]]
    pixels = picture((16, 23))
    logits = keras.saving.load_model("out/model.keras")(pixels[None, :, left : left + 16])
    expected = api.load(STORED / "resnet/run", image_size=16, resizing=resizing)(pixels)
    assert_predicts({"probabilities": softmax(logits[0])}, expected)


@pytest.mark.slow
@pytest.mark.parametrize("form", FILES)
def test_a_unet_that_resizes_exports_for_any_size_or_for_one(form):
    size = "" if form == "onnx" else "--export_size 30,47"
    export("unet", form, "out", "--image_size 20", size, "--model_dir", STORED / "unet/run")
    described = json.loads(Path(f"out/{FILES[form]}.json").read_text())
    sides = {"onnx": [None, None], "litert": [20, 31], "keras": [20, 32]}  # Keras's are padded.
    assert described["inputs"]["images"]["shape"][1:3] == sides[form]
    assert described["checked"]["unequal_part"] < 1e-3


@pytest.mark.slow
def test_detr_without_masks_exports_for_keras():
    flags = "--use_synthetic_data --detr_size small --image_size 32 --num_queries 4"
    run("detr", flags, "-bs 2 --max_train_steps 0 --model_dir run")
    export("detr", "keras", "out", "--model_dir run")
    assert json.loads(Path("out/model.keras.json").read_text())["checked"]["float_error"] < 1e-4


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
    outputs = assert_only_stock_layers(stock_detr.copy_of(network))(pixels)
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
        [found] = formats.FORMATS[form].open(Path("out", name))(x).values()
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
    offsets = itertools.count()
    classes = own_model(lambda x: x + next(offsets))  # Each trace gives another function.
    with pytest.raises(
        UserError, match=r"does not compute what the checkpoint does: its .* is off"
    ):
        export(classes, form, "out", "--model_dir run")
    assert not contents("out")


def two_outputs():
    inputs = keras.Input([3])
    return keras.Model(inputs, [keras.layers.Dense(2)(inputs), keras.layers.Dense(1)(inputs)])


def with_two_outputs(**members):
    def loss(model, batch):
        return model(batch["x"])[0]

    classes = toy(loss, source(x=np.ones([4, 3])), model=two_outputs, **members)
    run(classes, "--model_dir run --max_train_steps 0")
    return classes


@pytest.mark.slow
@pytest.mark.parametrize("form", ["onnx", "keras"])
def test_an_endpoint_may_fix_its_batch_and_give_any_shapes(form):
    def endpoints(task):
        return {"total": (lambda x: tf.reduce_sum(task.model(x)[0]), [tf.TensorSpec([4, 3])])}

    classes = with_two_outputs(endpoints=endpoints)
    export(classes, form, "out", "--model_dir run")
    x = np.ones([4, 3], np.float32)
    first, *_ = formats.FORMATS[form].open(Path("out", FILES[form]))(x).values()
    assert first.sum() == pytest.approx(np.sum(classes[1].last.model(x)[0]), abs=1e-5)


def test_several_outputs_and_strings_are_predicted_and_saved():
    class Named(Serving):
        def postprocess(self, outputs, inputs):
            return outputs | {"name": tf.fill([tf.shape(inputs)[0]], "größe")}

    classes = with_two_outputs(serving=lambda task: Named(task))
    np.save("x.npy", np.float32([1, 2, 3]))
    run(classes, "--model_dir run --mode predict --inputs x.npy")
    export(classes, "saved_model", "out", "--model_dir run")

    x, task = np.float32([[1, 2, 3]]), classes[1].last
    saved = tf.saved_model.load("out")
    [predicted] = json.loads(Path("run/predictions.json").read_text())
    assert predicted["name"] == "größe"
    for index, expected in enumerate(task.model(x)):
        name = f"output_{index}"
        for found in ([predicted[name]], saved.serve(x)[name]):
            np.testing.assert_allclose(found, expected, atol=1e-6)
        np.testing.assert_allclose(task.serve_graph(x)[name], expected, atol=1e-6)


@pytest.mark.slow
def test_a_unet_for_16_bits_takes_what_its_shipped_python_gives():
    pixels = picture((24, 24))[..., 0].astype(np.uint16) * 16
    for kind, values in (("images", pixels), ("masks", (pixels > 2000).astype(np.uint8))):
        Path("data", kind).mkdir(parents=True)
        for shift in range(4):
            Image.fromarray(np.roll(values, 5 * shift, 0)).save(f"data/{kind}/{shift}.png")
    flags = "--data_dir data --depth 1 --base_filters 4 --crop_size 16 -bs 2 --max_train_steps 0"
    run("unet", flags, "--model_dir run")
    export("unet", "litert", "out", "--model_dir run")

    steps = runpy.run_path("out/litert_steps.py")
    model = formats.FORMATS["litert"].open(Path("out/model.tflite"))
    mask = model(steps["preprocess"](pixels[..., None])[None])["mask"][0]
    assert np.array_equal(mask, api.load("run")(pixels)["mask"])

    # TensorFlow Serving's JSON has no uint16.
    export("unet", "saved_model", "saved", "--model_dir run")
    saved = tf.saved_model.load("saved")
    floats = tf.constant(pixels[None, ..., None], tf.float32)
    assert np.array_equal(saved.signatures["serve_floats"](floats)["mask"][0], mask)
    with pytest.raises(tf.errors.InvalidArgumentError, match="whole numbers from 0 to 65535"):
        saved.signatures["serve_floats"](floats / 65535)


@pytest.mark.parametrize("shape", [(9, 8, 4), (3, 9, 8)], ids=["fourth band", "pages"])
def test_the_shipped_reader_refuses_a_tiff_that_prediction_may_read_otherwise(shape):
    is_rgb = shape[-1] == 4
    tifffile.imwrite("a.tif", np.ones(shape, np.uint8), photometric="rgb" if is_rgb else 1)
    with pytest.raises(ValueError, match="no plain grey or RGB image"):
        read_image.read_image("a.tif")


@pytest.mark.parametrize("shape", [(9, 8), (9, 8, 4)])
def test_the_shipped_python_for_digits_refuses_other_shapes(shape):
    with pytest.raises(ValueError, match="1 or 3"):
        mnist_steps.preprocess(np.zeros(shape, np.uint8))


def with_endpoint(*endpoint):
    classes = toy(regression, source(x=[1]), endpoints=lambda task: {"serve": endpoint})
    run(classes, "--model_dir run")
    return classes


def test_an_endpoint_is_checked_on_inputs_of_its_own_or_is_not_saved():
    text = [tf.TensorSpec([], tf.string)]

    def parse(text):
        return tf.strings.to_number(text)

    with pytest.raises(UserError, match=r"serve cannot be checked.*a third item"):
        export(with_endpoint(parse, text), "saved_model", "out", "--model_dir run")
    assert not contents("out")
    classes = with_endpoint(parse, text, [tf.constant("2")])
    export(classes, "saved_model", "out", "--model_dir run")
    assert tf.saved_model.load("out").serve("3") == 3


def test_an_endpoint_that_draws_at_random_is_not_saved():
    classes = with_endpoint(lambda x: x + tf.random.uniform([9]), [tf.TensorSpec([])])
    with pytest.raises(UserError, match="no output is random"):
        export(classes, "saved_model", "out", "--model_dir run")
    assert not contents("out")


@pytest.mark.slow
def test_a_change_to_the_preprocessing_reaches_an_export_or_stops_it():
    class UpsideDown(MnistServing):
        def preprocess(self, images):
            return super().preprocess(tf.reverse(images, axis=[1]))

    classes = MnistSettings, type("Task", (MnistTask,), {"serving": lambda task: UpsideDown(task)})
    with pytest.raises(UserError, match="does not compute what the checkpoint does"):
        export(classes, "keras", "out", "--model_dir", STORED / "mnist/run")
    assert not contents("out")

    export(classes, "onnx", "out", "--model_dir", STORED / "mnist/run")
    pixels = picture((40, 30))
    outputs = formats.FORMATS["onnx"].open(Path("out/model.onnx"))(pixels[None])
    expected = api.load(STORED / "mnist/run")(pixels[::-1])
    assert_predicts({"probabilities": outputs["probabilities"][0]}, expected)


@pytest.mark.parametrize("method", ["serve", "predict", "fixed_size_export"])
def test_a_method_that_nothing_calls_is_not_passed_over(method):
    classes = MnistSettings, type("Own", (MnistTask,), {method: lambda *_: None})
    with pytest.raises(UserError, match=f'Own has `{method}`.*"Serving".*CHANGELOG'):
        export(classes, "saved_model", "out", "--model_dir", STORED / "mnist/run")


@pytest.mark.slow
@pytest.mark.parametrize("form", ["saved_model", "litert"])
def test_a_run_in_16_bits_exports(form):
    export("mnist", form, "out", "--dtype bf16 --model_dir", STORED / "mnist/run")
    [described] = Path("out").glob("*.json")
    limit = 0.05 if form == "saved_model" else 1e-5  # Only a SavedModel stays in 16 bits.
    assert json.loads(described.read_text())["checked"]["float_error"] < limit


def test_the_comparison_counts_labels_and_scales_floats():
    def compare(found, expected, tolerance):
        return checking.compare([({"a": found}, {"a": expected})], tolerance, "It")

    labels = np.zeros(2000, int)
    assert compare(labels + (np.arange(2000) < 2), labels, 0).unequal_part == 1e-3
    with pytest.raises(UserError, match=r"0\.1% of its a differs"):
        compare(labels + (np.arange(2000) < 3), labels, 0)
    boxes = np.float64([0, 500])
    assert compare(boxes + 0.05, boxes, 1e-3).float_error == pytest.approx(1e-4)
    for wrong in (boxes + 1, boxes * np.nan, boxes[:1]):
        with pytest.raises(UserError):
            compare(wrong, boxes, 1e-3)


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
@pytest.mark.parametrize("model", ["resnet", "unet", "detr"])
def test_a_saved_model_takes_files_of_several_sizes_as_bytes(model):
    names = write_images(Path("images"))
    export(model, "saved_model", "out", "--model_dir", STORED / model / "run")
    saved = tf.saved_model.load("out")
    signature = saved.signatures["serve_bytes"]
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
