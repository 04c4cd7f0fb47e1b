"""Where files could be read in two ways, no guess changes a label or a split."""

import json
import shlex
from pathlib import Path

import pytest

from official.errors import UserError
from tests.datasets.reading import detr, resnet, sizes, unet
from tests.datasets.test_splits import MASK, READERS, every_reader
from tests.datasets.writers import bands, noise, save, write_class_folders, write_text


def write_lines(path, lines):
    write_text(path, "".join(f"{line}\n" for line in lines))


def write_images(folder, count=12):
    paths = [f"{folder}/shot{number}.png" for number in range(count)]
    for path in paths:
        save(path, noise(sum(path.encode()) * 100 + paths.index(path)))
    return paths


def write_table(header, row, count=12):
    paths = write_images("images", count)
    write_lines("labels.csv", [header, *(f"{path},{row(n)}" for n, path in enumerate(paths))])


def write_coco(path, names, **more):
    images = [
        {"id": n, "file_name": name, "width": 16, "height": 16} for n, name in enumerate(names)
    ]
    box = {"category_id": 1, "bbox": [2, 2, 9, 9], **more}
    boxes = [{"id": n, "image_id": n, **box} for n in range(len(names))]
    categories = [{"id": 1, "name": "ant"}]
    write_text(path, json.dumps({"images": images, "annotations": boxes, "categories": categories}))


def write_ten(read):
    for number in range(10):
        READERS[read](f"shot{number}.png", number, noise(number))


def names(source):
    return {source.name(index) for index in range(len(source))}


@pytest.mark.parametrize("folder", ["training_meta", "test_project"])
def test_the_folder_of_a_table_outside_the_data_names_no_split(folder):
    paths = [*write_images("data/train", 8), *write_images("data/val", 4)]
    rows = [f"{path.removeprefix('data/')},{'ab'[n % 2]}" for n, path in enumerate(paths)]
    write_lines(f"{folder}/labels.csv", ["image,label", *rows])
    assert names(resnet("data", labels=f"{folder}/labels.csv").eval) == set(paths[8:])


@pytest.mark.parametrize("with_labels", [False, True])
def test_what_the_training_list_leaves_out_is_not_used(with_labels):
    cats, dogs, _ = (write_images(name, 6) for name in ("cat", "dog", "junk"))
    for split, part in {"train": slice(3), "val": slice(3, 4)}.items():
        pairs = [(path, label) for label, paths in enumerate([cats, dogs]) for path in paths[part]]
        write_lines(f"{split}.txt", [f"{p} {label}" if with_labels else p for p, label in pairs])
    data = resnet()
    assert names(data.train) == {*cats[:3], *dogs[:3]}
    assert data.facts["class_names"] == ["cat", "dog"]


def test_the_lists_of_one_export_do_not_hold_for_another():
    for export in ("first", "second"):
        for path in write_images(f"{export}/images", 4):
            save(path.replace("images", "masks"), MASK)
    write_lines("first/train.txt", ["first/images/shot0.png", "first/images/shot1.png"])
    write_lines("first/val.txt", ["first/images/shot2.png"])
    assert sizes(unet()) == (2 + 4, 1)


@every_reader
@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("splits.json", json.dumps({"train": ["shot3", "shot4"], "val": ["shot0", "shot1"]})),
        ("license_plates_val.txt", "shot0.png\nshot1.png\n"),
        ("holdout.csv", "image,patient_id\nshot0.png,1\nshot1.png,2\n"),
    ],
)
def test_what_may_be_a_split_stops_the_run(read, file, content):
    write_ten(read)
    write_text(file, content)
    with pytest.raises(UserError, match=f"{file} speaks of the images"):
        read()


def test_a_list_of_voc_under_an_unknown_name_stops_the_run():
    for task in ("first", "second"):
        for path in write_images(f"{task}/JPEGImages", 5):
            save(path.replace("JPEGImages", "SegmentationClass"), MASK)
        write_lines(f"{task}/ImageSets/Segmentation/default.txt", [f"shot{n}" for n in range(5)])
    assert sum(sizes(unet())) == 10
    write_lines("first/ImageSets/Segmentation/minival.txt", ["shot0", "shot1"])
    with pytest.raises(UserError, match=r"minival\.txt speaks of the images"):
        unet()


def test_a_validation_table_with_another_title_stops_the_run():
    rows = [f"{path},{'ab'[n % 2]}" for n, path in enumerate(write_images("images"))]
    write_lines("train.csv", ["image,animal", *rows[:8]])
    write_lines("val.csv", ["image,kind", *rows[8:]])
    with pytest.raises(UserError, match=r"val\.csv speaks of the images"):
        resnet()
    assert sizes(resnet(eval_labels="val.csv")) == (8, 4)


@every_reader
def test_the_advice_sets_aside_no_file_that_is_in_use(read):
    write_ten(read)
    write_lines("val.txt", ["shot0.png", "shot1.png", "shot2.png"])
    for name in ("all", "night", "rain"):
        write_lines(f"{name}.txt", ["shot4.png", "shot5.png"])
    with pytest.raises(UserError) as refusal:
        read()
    assert shlex.split(refusal.value.advice)[-1] == "all.txt"


def test_lists_of_pairs_keep_the_classes_of_a_published_data_set():
    lines = []
    for path in write_images("images", 6):
        mask = path.replace("images", "annotations/trimaps")
        save(mask, bands(1, 2, 3, 1))
        lines.append(f"{path} {mask}")
    write_lines("val.txt", lines[:2])
    data = unet()
    assert data.facts["class_names"] == ["pet", "background", "border"]
    assert sizes(data) == (4, 2)


def test_a_split_without_any_label_is_not_scored():
    write_table(
        "image,label,split",
        lambda n: f"{('cat', 'dog', 'cat|dog')[n % 3]},train" if n < 9 else ",test",
    )
    assert sum(sizes(resnet())) == 9


def test_a_column_beside_one_hot_columns_is_asked_about():
    write_table("image,cat,dog,is_blurry", lambda n: f"{n % 2},{1 - n % 2},{int(n < 3)}")
    with pytest.raises(UserError, match="--label_column cat,dog"):
        resnet()
    assert resnet(label_column="cat,dog").facts["class_names"] == ["cat", "dog"]
    assert resnet(label_column="cat,dog,is_blurry").facts["multi_label"]


def test_columns_of_classes_beside_a_column_of_patients():
    write_table("image,A,B,C,PatientID", lambda n: f"{n % 2},{n % 3 % 2},{n // 6},p{n}")
    assert resnet().facts["class_names"] == ["A", "B", "C"]


def test_a_semicolon_divides_only_names_that_recur():
    write_table("image,label", lambda n: ("R&amp;D", "Sales", "HR")[n % 3])
    assert resnet().facts["class_names"] == ["HR", "R&amp;D", "Sales"]
    write_table("image,label", lambda n: ("wet;cold", "dry")[n % 2])
    with pytest.raises(UserError, match="could be one class or 2"):
        resnet()


def test_numbered_labels_go_by_the_class_list_of_their_folder():
    for split, classes in {"train": ["cat", "dog"], "val": ["dog", "cat"]}.items():
        rows = [f"shot{n}.png,{n % 2}" for n in range(len(write_images(split, 4)))]
        write_lines(f"{split}/labels.csv", ["image,label", *rows])
        write_lines(f"{split}/classes.txt", classes)
    data = resnet()
    assert data.facts["class_names"] == ["cat", "dog"]
    for source, first in ((data.train, 0), (data.eval, 1)):
        index = next(i for i in range(4) if source.name(i).endswith("shot0.png"))
        assert source.as_read().peek(index)["label"] == first


@pytest.mark.parametrize(
    ("third", "is_split"),
    [("crash_test_dummies", False), ("test", True), ("garden_val", True), ("test-kitchen", True)],
)
def test_a_word_in_one_folders_name_makes_no_split(third, is_split):
    paths = [path for name in ("kitchen", "garden", third) for path in write_images(name, 6)]
    write_coco("annotations.json", paths)
    assert (names(detr().eval) == set(paths[12:])) == is_split


def test_one_coco_file_for_both_uses_and_a_box_mode_as_text():
    write_coco("all.json", write_images("images", 5), bbox_mode="BoxMode.XYWH_ABS")
    assert sizes(detr(train_annotations="all.json", eval_annotations="all.json")) == (5, 5)


def test_darknet_lists_images_from_a_folder_without_labels():
    labelled, backgrounds = write_images("obj", 6), write_images("neg", 2)
    for path in labelled:
        write_text(Path(path).with_suffix(".txt"), "0 0.5 0.5 0.5 0.5")
    write_lines("train.txt", [*labelled[:4], *backgrounds])
    write_lines("test.txt", labelled[4:])
    assert names(detr().train) == {*labelled[:4], *backgrounds}


def test_cells_that_name_no_split():
    write_table("image,dx,dataset", lambda n: f"{'ab'[n % 2]},{('vienna', 'cairns')[n // 6]}")
    assert sum(sizes(resnet())) == 12
    splits = ["train"] * 6 + ["test"] * 4
    write_table("image,label,split", lambda n: f"{n % 2},{splits[n]}" if n < 10 else ",unlabeled")
    assert sizes(resnet()) == (6, 4)


def test_a_numbered_class_list_beside_numbered_images():
    write_class_folders(Path(), train=5)
    save("train/cat/0.png", noise(100))
    save("train/dog/1.png", noise(101))
    write_lines("labels.txt", ["0 cat", "1 dog"])
    assert resnet().facts["class_names"] == ["cat", "dog"]


def test_a_title_that_is_the_name_of_an_image():
    for number in range(4):
        save(f"case{number}/images/image.png", noise(number))
        save(f"case{number}/masks/image.png", MASK)
    write_lines("info.csv", ["image,notes", "first,blurred"])
    assert sum(sizes(unet())) == 4
