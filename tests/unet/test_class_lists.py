"""Masks go by the class list that is nearest to them, and lists are joined by name."""

import numpy as np
import pytest

from official.errors import UserError
from tests.datasets.reading import as_read, unet
from tests.datasets.writers import bands, noise, read_in_graph, save, write_text


def write(folder, names, shown=("sky", "road", "car"), values=None):
    """Each mask has a band of each class that is `shown`."""
    values = values or range(len(names))
    for number in range(2):
        save(f"{folder}/images/{number}.png", noise(len(folder) * 9 + number)[:, : 4 * len(shown)])
        save(f"{folder}/masks/{number}.png", bands(*(values[names.index(name)] for name in shown)))
    write_text(f"{folder}/classes.txt", "\n".join(names))


def shown_in(data):
    names = data.facts["class_names"]
    return {tuple(names[label] for label in mask[0, ::4]) for mask in as_read(data, "mask")}


@pytest.mark.parametrize("values", [(0, 1, 2), (1, 2, 3), (0, 128, 255)])
@pytest.mark.parametrize(
    "flags", [{}, {"class_list": "train/classes.txt"}, {"class_list": "val/classes.txt"}]
)
def test_another_order_swaps_no_classes(values, flags):
    write("train", ["sky", "road", "car"], values=values)
    write("val", ["car", "sky", "road"], values=values)
    data = unet(**flags)
    assert shown_in(data) == {("sky", "road", "car")}
    np.testing.assert_equal(read_in_graph(data.eval)[0]["mask"], as_read(data, "mask")[0])


def test_nor_does_it_when_weights_are_evaluated_on_another_folder():
    write("first", ["sky", "road", "car"])
    write("second", ["road", "car", "sky"])
    facts = unet("first").facts
    assert shown_in(unet("second", facts)) == {("sky", "road", "car")}

    write("third", ["sky", "road", "bus"], shown=("sky", "bus"))
    with pytest.raises(UserError, match=r"classes\.txt has the class 'bus', which these weights"):
        unet("third", facts)


def test_a_class_that_only_one_list_has_is_added():
    write("a", ["sky", "road"], shown=("sky", "road"))
    write("b", ["sky", "car"], shown=("sky", "car"))
    data = unet()
    assert data.facts["class_names"] == ["sky", "road", "car"]
    assert shown_in(data) == {("sky", "road"), ("sky", "car")}


def test_a_list_that_is_reordered_changes_the_labels_in_the_manifest():
    write(".", ["sky", "road", "car"])
    before = unet()
    write_text("classes.txt", "sky\ncar\nroad")
    after = unet(known=before.facts)
    assert before.eval.manifest_entries().digest() != after.eval.manifest_entries().digest()


def test_a_named_list_replaces_the_copies_in_the_splits():
    write("data/train", ["sky", "road", "car"])
    write("data/val", ["sky", "road", "car"])
    write_text("german.txt", "Himmel\nWeg\nAuto")
    assert shown_in(unet("data", class_list="german.txt")) == {("Himmel", "Weg", "Auto")}


def test_an_empty_list_is_not_replaced_by_another():
    write("train", ["sky", "road", "car"])
    write("val", ["car", "sky", "road"])
    write_text("val/classes.txt", "")
    with pytest.raises(UserError, match=r"val/classes\.txt lists no classes"):
        unet()
