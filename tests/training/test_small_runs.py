"""What is everyone's first run: few examples, few steps and small images."""

import csv
import dataclasses
import io
import json
import signal
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

from official.engine.tracing import graphs
from official.internals import graph_hooks
from official.layers import BatchNorm
from official.outputs import console, example_table
from official.portable import portable_ops
from official.training import class_report, classification, multi_label
from official.training.optional_flags import BatchNormFlags
from tests.datasets.writers import save, write_class_folders
from tests.support import classes_of, processes, run
from tests.support.processes import PYTHON
from tests.support.toy import ToySettings, source, toy


def rows_of(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_resnet_that_fits_easy_images_scores_their_like():
    random = np.random.RandomState(0)
    for split, count in (("train", 64), ("val", 16)):
        for name, level in (("dark", 60), ("light", 190)):
            for index in range(count):
                pixels = random.normal(level, 20, [32, 32, 3]).clip(0, 255)
                save(Path("easy", split, name, f"{index}.png"), np.uint8(pixels))
    flags = "--data_dir easy --batch_size 32 --train_epochs 8 --epochs_between_evals 8"
    assert run("resnet", flags, "--model_dir easy/run")["eval"]["accuracy"] == 1

    rows = rows_of("easy/run/scores_by_example.csv")
    assert len(rows) == 32
    for row in rows:
        assert row["example"].split("/")[1] == row["label"] == row["predicted"]
        assert row[f"probability_{row['label']}"] == row["label_probability"]
    # The run's own table and pictures do not pass for data.
    assert run("resnet", "--mode eval --model_dir easy/run")["eval"]["examples"] == 32


def test_moving_averages_forget_their_start():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Flags(ToySettings, BatchNormFlags):
        pass

    def model():
        return keras.Sequential([keras.Input([1]), BatchNorm(momentum=0.99)])

    data = source(x=[[99.9], [100.1]])
    _, task = toy(lambda model, batch: 0 * model(batch["x"], training=True), data, model=model)
    run((Flags, task), "-te 3 -bs 2 --bn_group_size 2 --micro_batch_size 2")
    [norm] = task.last.model.layers
    assert norm.moving_mean.numpy() == pytest.approx(100)
    assert norm.moving_variance.numpy() == pytest.approx(0.02, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_our_readers_have_only_ops_that_are_known_to_be_portable(suffix):
    write_class_folders(Path("resnet"), train=2, val=2)
    for index in range(4):
        save(Path(f"unet/images/{index}.{suffix}"), np.full([16, 16, 3], 50 * index, np.uint8))
        save(Path(f"unet/masks/{index}.png"), np.eye(16, dtype=np.uint8))
    for model in ("resnet", "unet"):
        settings, task = classes_of(model)
        data = task.load_data(settings.create({"data_dir": model}), None)
        for examples in (data.train, data.eval):
            specs = tf.TensorSpec([], tf.int64), tf.TensorSpec([2], tf.int64)
            nodes = graph_hooks.all_nodes(graphs.trace(examples.example, *specs).graph)
            assert not portable_ops.unknown(nodes)


@pytest.mark.slow
def test_a_loss_on_boundaries_is_the_same_in_any_tiles(monkeypatch):
    from official.unet import losses

    class Boundary(losses.Term):
        def sum_over_pixels(self, pixels):
            steps = pixels.one_hot[:, :, 1:, 1] - pixels.one_hot[:, :, :-1, 1]
            return tf.reduce_sum(tf.abs(steps), axis=[1, 2])

        def normalizer(self, masks, class_pixels):
            return tf.ones_like(class_pixels[:, 0])

    monkeypatch.setitem(losses.TERMS, "boundary", Boundary)
    stripes = np.tile(np.uint8([0, 1]), [20, 20])  # Each of 20 rows has 39 steps.
    for shade, split in enumerate(("train", "val")):
        save(Path(split, "images/a.png"), stripes * 200 + shade)
        save(Path(split, "masks/a.png"), stripes)
    flags = "--data_dir . --depth 1 --base_filters 2 --crop_size 16 --max_train_steps 1"
    whole = run("unet", flags, "--model_dir run")["eval"]
    tiled = run("unet", "--mode eval --model_dir run --tile_size 8")["eval"]
    assert whole["loss_boundary"] == tiled["loss_boundary"] == 20 * 39
    assert tiled["loss"] == pytest.approx(whole["loss"], rel=1e-6)

    [row] = rows_of("run/scores_by_example.csv")
    assert float(row["dice"]) == pytest.approx(tiled["per_image_dice"], abs=1e-6)
    assert float(row["pixel_accuracy"]) == pytest.approx(tiled["pixel_accuracy"], abs=1e-6)
    assert Image.open("run/worst_mistakes.png").height > 128


FIT_FOR_EVER = """
import keras, numpy as np
from official import api
model = keras.Sequential([keras.layers.Dense(1)])
model.compile("sgd", "mse")
tell = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: print("training", flush=True))
api.fit(model, np.ones([8, 1]), np.ones(8), epochs=10**6, callbacks=[tell], num_workers=2)
"""


@pytest.mark.slow
def test_a_killed_script_leaves_no_temporary_folder(tmp_path_factory):
    Path("script.py").write_text(FIT_FOR_EVER)
    temporary = tmp_path_factory.mktemp("t")
    with processes.Process(PYTHON, "script.py", env={"TMPDIR": str(temporary)}) as script:
        script.wait_for("training")
        assert len(list(temporary.glob("samestep-*"))) == 2
        script.popen.send_signal(signal.SIGKILL)
        script.finish(30)
    assert not list(temporary.glob("samestep-*"))


def test_a_classifiers_mistakes_are_ranked_by_confidence():
    logits = tf.math.log([[0.9, 0.1], [0.3, 0.7], [0.8, 0.2]])
    records = classification.records(logits, tf.constant([0, 0, 1]))
    report = class_report.of_examples({k: np.array(v) for k, v in records.items()}, ["cat", "dog"])
    assert list(report.columns["predicted"]) == ["cat", "dog", "cat"]
    np.testing.assert_allclose(report.columns["label_probability"], [0.9, 0.3, 0.2], rtol=1e-6)
    np.testing.assert_allclose(report.wrongness, [0, 0.7, 0.8], rtol=1e-6)
    drawing = report.draw(2, {"image": np.zeros([2, 2, 3])})
    assert drawing.caption == "dog, taken for cat (80%)"


def test_several_labels_share_a_cell():
    records = {"logits": np.array([[2.0, 0], [1, 3]]), "has_class": np.array([[1, 0], [1, 0]])}
    report = multi_label.of_examples(records, ["cat", "dog"])
    assert list(report.columns["predicted"]) == ["cat", "cat|dog"]
    assert (report.columns["probability_dog"][0], list(report.wrongness)) == (0.5, [0, 3])


def test_no_name_in_the_table_is_a_formula():
    names = ["=1+1", "@a", "-2+3", "-1", 'a,"b"\nc', "kočka"]
    content = example_table.as_csv({"name": names, "score": [float("nan"), *[-0.5] * 5]})
    rows = list(csv.DictReader(io.StringIO(content.decode(), newline="")))
    assert [row["name"] for row in rows] == ["'=1+1", "'@a", "'-2+3", *names[3:]]
    assert [row["score"] for row in rows[:2]] == ["", "-0.5"]


@pytest.mark.slow
def test_a_run_that_was_killed_before_its_results_writes_them_all():
    flags = "--max_train_steps 1 --batch_size 8 --model_dir run"
    first = run("mnist", flags)
    table = Path("run/scores_by_example.csv").read_bytes()
    for name in ("scores_by_example.csv", "results.json"):
        Path("run", name).unlink()
    run("mnist", flags)
    assert Path("run/scores_by_example.csv").read_bytes() == table
    assert json.loads(Path("run/results.json").read_text())["eval"] == first["eval"]
    right = [row["label"] == row["predicted"] for row in rows_of("run/scores_by_example.csv")]
    assert np.mean(right) == first["eval"]["accuracy"]


@pytest.mark.slow
def test_a_subclass_may_record_other_things():
    settings, template = classes_of("mnist")

    class Recording(template):
        def forward(self, batch, training):
            outputs = super().forward(batch, training)
            return dataclasses.replace(outputs, records={"loss": outputs.losses["cross_entropy"]})

    results = run((settings, Recording), "--use_synthetic_data --max_train_steps 0 --model_dir run")
    assert results["eval"] and not Path("run/scores_by_example.csv").exists()


def test_the_console_shows_the_terms_of_a_loss_that_has_several():
    one = {"examples": 4, "loss": 3, "loss_dice": 1, "accuracy": 0.5}
    assert console.describe(one) == "loss 3.0000  accuracy 0.5000"
    two = one | {"loss_l1": 2}
    assert console.describe(two) == "loss 3.0000 (dice 1.0000, l1 2.0000)  accuracy 0.5000"
