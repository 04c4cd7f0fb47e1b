"""Images that have several classes: their tables, their scores, and a run from start to export."""

import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from scipy.special import expit
from sklearn import metrics

from official import api
from official.errors import UserError
from official.training import multi_label
from tests.datasets.exports import write_rows
from tests.datasets.reading import resnet
from tests.datasets.writers import noise, save, write_text
from tests.support import run

SETS = [("cat",), ("dog",), ("cat", "dog"), ("dog", "eel"), ("cat", "dog", "eel"), ()] * 2
FORMS = {
    "bar": lambda names: "|".join(names),
    "semicolon": lambda names: "; ".join(reversed(names)),
    "comma": lambda names: ", ".join(names),
    "space": lambda names: " ".join(names),
    "json": lambda names: json.dumps(names),
    "python": lambda names: str(list(names)),
}


def write(rows, header=("image", "labels")):
    for number in range(len(SETS)):
        save(f"images/{number}.png", noise(number))
    write_rows("labels.csv", [header, *rows])


def sets_of(data):
    source, names = data.unsplit, np.array(data.facts["class_names"])
    by_number = {
        int(Path(source.name(i)).stem): tuple(
            sorted(names[source.peek(i)["has_class"].numpy() > 0])
        )
        for i in range(len(source))
    }
    return [by_number[number] for number in sorted(by_number)]


@pytest.mark.parametrize("form", FORMS)
def test_cells_with_several_names(form):
    write([(f"{number}.png", FORMS[form](names)) for number, names in enumerate(SETS)])
    flags = {}
    if form in ("comma", "space"):
        with pytest.raises(UserError, match=rf"line 4 .* none, or --label_separator {form}"):
            resnet()
        assert len(resnet(label_separator="none").facts["class_names"]) == 5
        flags = {"label_separator": form}
    assert sets_of(resnet(**flags)) == SETS


def test_a_column_for_each_class_and_a_row_for_each_name():
    titles = ["eel", "dog", "cat"]
    write(
        [(n, *(int(t in names) for t in titles)) for n, names in enumerate(SETS)], ["id", *titles]
    )
    assert sets_of(resnet()) == SETS
    write([(f"{n}.png", name) for n, names in enumerate(SETS) for name in names or [""]])
    with pytest.raises(UserError, match="--label_separator bar"):
        resnet()
    assert sets_of(resnet(label_separator="bar")) == SETS


@pytest.mark.parametrize("names", [["fox", "red fox", "sea lion"], ["tench, Tinca tinca", "cock"]])
def test_names_of_several_words_stay_whole(names, caplog):
    write([(f"{number}.png", names[number % len(names)]) for number in range(len(SETS))])
    assert sorted(resnet().facts["class_names"]) == sorted(names)
    assert not caplog.text


def test_few_words_that_make_many_names_are_asked_about():
    cells = [
        f"{sky} {land}" for sky in ("clear", "haze", "cloudy") for land in ("road", "farm", "lake")
    ]
    write([(f"{number}.png", cell) for number, cell in enumerate(cells)])
    with pytest.raises(UserError, match="could be one class or 2"):
        resnet()


def test_weights_take_other_data_by_name_or_refuse_it():
    write([(f"{number}.png", "|".join(names)) for number, names in enumerate(SETS)])
    known = {"class_names": ["eel", "ant", "dog", "cat"], "multi_label": True}
    assert sets_of(resnet(known=known)) == SETS
    with pytest.raises(UserError, match="have several classes, but these weights give each one"):
        resnet(known={"class_names": known["class_names"]})
    write([(f"{number}.png", ("dog", "eel")[number % 2]) for number in range(len(SETS))])
    assert sets_of(resnet(known=known)) == [("dog",), ("eel",)] * 6


@pytest.mark.parametrize("seed", range(5))
def test_the_scores_are_scikit_learns(seed):
    random = np.random.RandomState(seed)
    truth = (random.rand(40, 4) < [0.5, 0.3, 0.2, 0]).astype(int)
    logits = np.round(random.randn(40, 4) + truth, 1)  # Some are tied.
    records = {"logits": logits, "has_class": truth, "id": np.arange(40)}
    summary = multi_label.summarize(records, list("abcd"), str)
    assert summary["mean_ap"] == pytest.approx(
        metrics.average_precision_score(truth[:, :3], logits[:, :3])
    )
    assert summary["f1"] == pytest.approx(
        metrics.f1_score(truth[:, :3], logits[:, :3] > 0, average="macro")
    )
    assert summary["micro_f1"] == pytest.approx(
        metrics.f1_score(truth, logits > 0, average="micro")
    )
    assert summary["per_class"]["d"]["ap"] is None

    weights = [1.0, 2.0, 3.0, 4.0]
    outputs = multi_label.outputs(tf.constant(logits), tf.constant(truth), weights=weights)
    losses = -truth * weights * np.log(expit(logits)) - (1 - truth) * np.log(expit(-logits))
    np.testing.assert_allclose(
        outputs.losses["binary_cross_entropy"], losses.sum(axis=1), rtol=1e-5
    )
    assert int(outputs.metrics["accuracy"]) == (truth == (logits > 0)).all(axis=1).sum()


@pytest.mark.slow
def test_a_run_reports_its_mistakes():
    write([[f"images/{number}.png", "|".join(names)] for number, names in enumerate(SETS)])
    flags = "--data_dir . --model_dir run --resnet_size 9 --image_size 8 -bs 4 -te 1 -lr 0"
    scores = run("resnet", flags)["eval"]
    assert len(scores["worst_mistakes"]) == scores["examples"] * (1 - scores["accuracy"]) > 0
    assert Path("run/worst_mistakes.png").exists()


@pytest.mark.slow
def test_a_run_learns_predicts_and_exports():
    """Each of red, green and blue is a class, and an image has those that are bright."""
    rows = ["image,labels,split"]
    for number in range(56):
        is_bright = [number >> bit & 1 for bit in range(3)]
        save(f"data/{number}.png", noise(number, 8) // 4 + np.uint8(is_bright) * np.uint8(190))
        names = "|".join(np.compress(is_bright, ["red", "green", "blue"]))
        rows.append(f"{number}.png,{names},{'val' if number < 8 else 'train'}")
    write_text("data/labels.csv", "\n".join(rows))
    flags = "--resnet_size 9 --image_size 8 -bs 8 -te 8 -lr 0.02 --shift 0 --epochs_between_evals 8"
    scores = run("resnet", "--data_dir data --model_dir run", flags)["eval"]
    assert (scores["mean_ap"], scores["f1"], list(scores["per_class"])) == (
        1,
        1,
        ["blue", "green", "red"],
    )

    predicted = api.load("run")([Path("data/5.png"), Path("data/0.png")])
    assert [each["labels"] for each in predicted] == [["blue", "red"], []]
    for form in ("keras", "saved_model"):  # An export is kept only if it gives what is predicted.
        run("resnet", "--mode export --model_dir run --export_dir", form, "--export_format", form)
    served = tf.saved_model.load("saved_model").signatures["serve_bytes"]
    assert served(tf.constant([Path("data/5.png").read_bytes()]))["has_class"].numpy().tolist() == [
        [1, 0, 1]
    ]
