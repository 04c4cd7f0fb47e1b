"""What weights were trained on is never scored as unseen, and what chose them is marked."""

import re
import shutil
from pathlib import Path

import pytest
from PIL import Image

from official.compare import report
from official.compare.runs import Run
from official.errors import UserError
from tests.datasets.writers import save, write_text
from tests.run.support import SHADES, evaluate, names_in, shade, train, write_shades
from tests.support import records, run


def compared(*folders):
    return report.describe([Run.read(Path(folder)) for folder in folders], "accuracy")


def test_the_held_out_images_are_evaluated_when_files_are_added(capsys):
    write_shades("data", 20)
    trained = train()
    save("data/dark/00.bmp", shade("dark", 77))
    shutil.copytree("data", "above/data")
    for results in (
        evaluate(),
        evaluate("--data_dir above"),
        run(SHADES, "--mode eval --pretrained run --data_dir data"),
    ):
        assert results["eval"]["examples"] == 4
        assert results["eval_data"] == trained["eval_data"]
        assert results["trained_on_eval"] is False
    assert "Not evaluated: 1 that the run did not have" in capsys.readouterr().out


def test_other_data_is_scored_whole_except_for_copies_of_training_images(capsys):
    write_shades("data", 10)
    train()
    for name in ("dark", "light"):
        for number in range(10):  # These have the run's names, and are other pictures.
            save(f"other/{name}/{number}.bmp", shade(name, 100 + number))
    assert evaluate("--data_dir other")["eval"]["examples"] == 20
    original = names_in("train")[0]
    shutil.copy(f"data/{original}", "other/dark/copy.bmp")
    assert evaluate("--data_dir other")["eval"]["examples"] == 20
    assert f"1 that is also trained on (dark/copy.bmp, as {original})" in capsys.readouterr().out


def test_scores_of_the_training_images_say_so_everywhere(capsys):
    write_shades("data/train", 4)
    write_shades("data/val", 1, start=4)
    assert train()["trained_on_eval"] is False
    plain = Image.open("run/confusion_matrix.png").height
    results = evaluate("--data_dir data/train")
    assert (results["eval"]["examples"], results["trained_on_eval"]) == (8, True)
    assert "Scores: optimistic, since the weights were trained on" in capsys.readouterr().out
    assert Image.open("run/confusion_matrix.png").height > plain
    assert "1.0000*" in compared("run")
    assert "* The scores of run are optimistic" in compared("run")


def test_a_run_from_another_keeps_its_split_and_remembers_what_that_trained_on():
    write_shades("data", 10)
    train()
    write_shades("data", 10, start=10)
    train("--pretrained run", folder="second")
    held_out, trained = set(names_in("held_out", "second")), set(names_in("train", "second"))
    assert set(names_in("held_out")) < held_out
    assert set(names_in("train")) < trained

    write_shades("other", 5, start=50)
    train("--pretrained second", folder="third", data="other")
    results = evaluate("--data_dir data", folder="third")
    assert results["eval"]["examples"] == len(held_out)


def test_copies_of_evaluation_images_are_left_out_of_training_and_counted(capsys):
    write_shades("data/train", 8)
    for name in ("dark", "light"):
        for number in range(2):
            save(f"data/val/{name}/extra_{number}.bmp", shade(name, number))
    results = train("-te 1")
    assert (records("run", "train")[0]["examples"], results["eval"]["examples"]) == (12, 4)
    assert "Left out of training: 4 that are also evaluated" in capsys.readouterr().out
    assert names_in("overlap") == [f"train/{c}/{n}.bmp" for c in ("dark", "light") for n in (0, 1)]
    assert train("-te 2")["step"] == 4


def test_an_evaluation_split_that_repeats_the_training_data_gives_way_to_a_hold_out():
    write_shades("data/train", 10)
    write_shades("data/val", 10)
    for results in (train(), train("-te 4"), evaluate()):
        assert (results["eval"]["examples"], results["trained_on_eval"]) == (2, False)


def write_patients(split_of):
    rows = ["image,patient_id,label,split"]
    for number in range(24):
        name = ("dark", "light")[number % 2]
        save(f"data/images/{number}.bmp", shade(name, number))
        rows.append(f"{number}.bmp,P{number // 4},{name},{split_of(number)}")
    write_text("data/labels.csv", "\n".join(rows))


def test_a_patient_of_the_evaluation_split_is_not_trained_on():
    write_patients(lambda number: "val" if number < 2 else "train")
    train("-te 1")
    assert names_in("overlap") == ["images/2.bmp", "images/3.bmp"]


def test_a_split_that_ignores_the_patients_needs_a_word_from_the_user():
    write_patients(lambda number: "val" if number % 4 == 0 else "train")
    with pytest.raises(UserError, match=r"18 of the 18 training images .* --group_by none"):
        train()
    assert train("--group_by none")["eval"]["examples"] == 6


def write_misleading_test_split():
    """Its labels are swapped, so a run that watched it would never reach an accuracy of 1."""
    write_shades("data/train", 10)
    for name, other in (("dark", "light"), ("light", "dark")):
        for number in range(20, 23):
            save(f"data/test/{name}/{number}.bmp", shade(other, number))


def test_early_stopping_goes_by_training_data_and_the_test_split_is_scored_at_the_end(capsys):
    write_misleading_test_split()
    results = train("-te 50 --stop_threshold 1")
    assert "reached --stop_threshold" in capsys.readouterr().out
    assert {record["examples"] for record in records("run", "eval")} == {2}
    assert all(name.startswith("train/") for name in names_in("held_out"))
    for each in (results, train(), evaluate(), evaluate("--checkpoint best")):
        assert (each["eval"]["examples"], each["eval"]["accuracy"]) == (6, 0)
        assert each["chosen_on_eval"] is False


def test_early_stopping_cannot_be_added_where_only_a_test_split_is_left():
    write_misleading_test_split()
    train("--max_train_steps 1")
    assert len(names_in("train")) == 20
    with pytest.raises(UserError, match="cannot stop early"):
        train("--early_stopping_patience 1")


def test_a_score_of_weights_that_were_chosen_on_the_same_images_is_marked(capsys):
    write_shades("data/train", 8)
    write_shades("data/test", 2, start=8)
    write_shades("other", 2, start=20)
    assert train()["chosen_on_eval"] is False
    assert evaluate()["chosen_on_eval"] is False
    assert evaluate("--checkpoint best --data_dir other")["chosen_on_eval"] is False
    assert "optimistic" not in capsys.readouterr().out
    assert evaluate("--checkpoint best")["chosen_on_eval"] is True
    assert "Scores: optimistic, since the checkpoint was chosen" in capsys.readouterr().out
    from_pretrained = run(SHADES, "--mode eval --pretrained run --checkpoint best --data_dir data")
    assert from_pretrained["chosen_on_eval"] is True

    Path("data/test").rename("data/val")
    assert train("-te 50 --stop_threshold 1", folder="early")["chosen_on_eval"] is True
    assert evaluate(folder="early")["chosen_on_eval"] is True
    assert "* The scores of early are optimistic" in compared("run", "early")


def test_compare_says_how_the_data_of_two_runs_differs():
    write_shades("data", 10)
    train("-te 1", folder="a")
    train("-te 1 --seed 1", folder="b")
    assert "examples" not in compared("a", "b").partition("Beside")[2]

    write_shades("more/train", 10)
    write_shades("more/val", 1, start=10)
    train("-te 1", folder="c", data="more")
    text = compared("a", "c")
    assert "c is evaluated on other examples" in text
    assert "c trains on other examples: 2 are new" in text
    assert "c has trained on 2 of the examples that a evaluates" in text


def test_a_test_split_does_not_take_over_from_a_validation_split_that_is_gone():
    write_misleading_test_split()
    write_shades("data/val", 2, start=30)
    train("--early_stopping_patience 1 --max_train_steps 2")
    shutil.rmtree("data/val")
    with pytest.raises(UserError, match="cannot stop early"):
        train("--max_train_steps 4")


def test_a_third_split_is_scored_without_the_pictures_and_patients_of_training():
    write_shades("data/train", 4)
    write_shades("data/val", 2, start=4)
    write_shades("data/test", 2, start=6)
    save("data/train/dark/a_jpg.rf.1.bmp", shade("dark", 10))
    save("data/test/dark/a_jpg.rf.2.bmp", shade("dark", 11))
    write_text("data/meta.csv", "image,patient_id\ntrain/dark/0.bmp,P\ntest/light/6.bmp,P\n")
    train("-te 1 --group_by patient_id")
    results = evaluate("--data_dir data/test")
    assert (results["eval"]["examples"], results["trained_on_eval"]) == (3, False)


def test_compare_marks_the_logged_scores_of_an_unfinished_run():
    write_patients(lambda number: "train")
    table = Path("data/labels.csv")
    table.write_text(re.sub(r",P\d+", ",P", table.read_text()))
    train("-te 1")
    marked = Run.read(Path("run")).caveat
    Path("run/results.json").unlink()
    assert Run.read(Path("run")).caveat == marked != ""
