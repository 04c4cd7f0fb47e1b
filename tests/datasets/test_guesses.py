"""Where files could be read in two ways, no guess changes a label or a split."""

import json
import shlex
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import tensorflow as tf

from official.datasets import pipeline
from official.datasets.formats import detection_folders, searches
from official.errors import UserError
from official.migrate.v0_3.search import SecondSearch
from tests.datasets.reading import as_read, detr, resnet, sizes, unet
from tests.datasets.test_splits import MASK, READERS, every_reader
from tests.datasets.writers import (
    bands,
    noise,
    save,
    write_class_folders,
    write_idx_set,
    write_text,
)
from tests.resnet.support import write_shard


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


def as_released(read, *arguments, **flags):
    with searches.using(SecondSearch()):
        return read(*arguments, **flags)


def write_voc(image):
    box = "<xmin>2</xmin><ymin>2</ymin><xmax>9</xmax><ymax>9</ymax>"
    thing = f"<object><name>ant</name><bndbox>{box}</bndbox></object>"
    write_text(Path(image).with_suffix(".xml"), f"<annotation>{thing}</annotation>")


def write_labelme(image):
    shape = {"label": "ant", "shape_type": "rectangle", "points": [[2, 2], [9, 9]]}
    write_text(Path(image).with_suffix(".json"), json.dumps({"shapes": [shape]}))


@pytest.mark.parametrize("annotate", [write_voc, write_labelme])
def test_the_name_of_an_images_own_file_names_no_split(annotate):
    flat = ["flat/crash_test_1", "flat/crash_test_2", "flat/crash_test_3", "flat/a", "flat/b"]
    for number, stem in enumerate(["in/train/a", "in/train/test_01", "in/val/train_001", *flat]):
        annotate(save(f"{stem}.png", noise(number)))
    data = detr("in")
    assert names(data.train) == {"in/train/a.png", "in/train/test_01.png"}
    assert names(data.eval) == {"in/val/train_001.png"}
    assert sizes(detr("flat")) == (4, 1)
    assert sum(sizes(detr("in/train"))) == 2


def test_a_folder_that_ends_in_a_splits_name_is_asked_about():
    paths = [path for name in ("kitchen", "garden", "final_val") for path in write_images(name, 2)]
    write_coco("annotations.json", paths)
    with pytest.raises(UserError, match=r"final_val .* Call it val"):
        detr()
    write_lines("val.txt", paths[:1])
    assert sizes(detr()) == (5, 1)


def write_categories(folder, name_by_id, used):
    paths = write_images(folder, len(used))
    write_coco(path := Path(folder, "coco.json"), [Path(path).name for path in paths])
    content = json.loads(path.read_text())
    content["categories"] = [{"id": id, "name": name} for id, name in name_by_id.items()]
    for annotation, id in zip(content["annotations"], used, strict=True):
        annotation["category_id"] = id
    path.write_text(json.dumps(content))


def test_categories_of_one_name_are_the_same_classes_in_all_files():
    cranes = {1: "crane", 2: "crane"}
    for folder, used in {"train/a": [1, 2], "train/b": [2], "val": [2]}.items():
        write_categories(folder, cranes, used)
    data = detr()
    assert data.facts["class_names"] == ["crane (1)", "crane (2)"]
    assert np.concatenate(as_read(data, "labels")).tolist() == [0, 1, 1, 1]
    write_categories("val", {7: "crane"}, [7])
    with pytest.raises(UserError, match="several categories called 'crane'"):
        detr()


def test_one_file_with_two_spellings_of_a_class_stops_the_run():
    write_categories("images", {1: "A", 2: "a", 3: "red_ant", 4: "Red ant"}, [1, 2, 3, 4])
    with pytest.raises(UserError, match=r"'red_ant' in .* 'Red ant' in"):
        detr()


@pytest.mark.parametrize(
    "folders",
    [
        ("red_ant", "Red ant", "bee"),
        ("train/red_ant", "train/bee", "val/Red ant"),
        ("red_ant/train", "bee/train", "Red ant/val"),
    ],
)
def test_class_folders_with_two_spellings_of_a_class_stop_the_run(folders):
    for folder in folders:
        write_images(folder)
    with pytest.raises(UserError, match="Spell them alike") as refusal:
        resnet()
    assert "'red_ant'" in refusal.value.cause and "'Red ant'" in refusal.value.cause


def test_class_folders_of_a_capital_and_a_small_letter_are_two_classes():
    write_images("A")
    write_images("a")
    assert resnet().facts["class_names"] == ["A", "a"]


def test_boxes_past_the_edge_are_refused_without_the_command_line_too():
    write_coco("coco.json", write_images("images", 5), bbox=[9, 9, 30, 5])
    with pytest.raises(UserError, match="--clip_boxes"):
        detection_folders.open_splits(".")


def test_a_split_column_that_no_table_has_stops_the_run():
    write_table("image,label,phase", lambda n: f"{n % 2},{'val' if n < 4 else 'train'}")
    with pytest.raises(UserError, match=r"column 'phaze'.* --split_column"):
        resnet(split_column="phaze")
    assert sizes(resnet(split_column="phase")) == (8, 4)


def test_two_columns_of_splits_must_agree():
    def write(header, first, num_valid):
        write_table(header, lambda n: f"{n % 2},{first[n >= 4]},{n < num_valid}")

    write("image,label,dataset,is_valid", ("vienna", "cairns"), 6)
    assert sizes(resnet()) == (6, 6)
    write("image,label,split,is_valid", ("val", "train"), 4)
    assert sizes(resnet()) == (8, 4)
    write("image,label,split,is_valid", ("val", "train"), 6)
    with pytest.raises(UserError, match=r"split or is_valid.* --split_column"):
        resnet()
    assert sizes(resnet(split_column="is_valid")) == (6, 6)
    assert sizes(as_released(resnet)) == (8, 4)


def test_the_parts_of_a_split_add_up_and_its_versions_do_not():
    write_class_folders(Path(), train_part1=3, train_part2=2, val=1)
    assert sizes(resnet()) == (10, 2)
    assert sizes(as_released(resnet)) == (6, 2)
    write_class_folders(Path(), val_small=1)
    with pytest.raises(UserError, match=r"val and val_small .* --ignore_files"):
        resnet()


def test_a_yolo_split_without_labels_stops_the_run():
    for path in write_images("images/train", 5):
        write_text(Path(path.replace("images", "labels")).with_suffix(".txt"), "0 0.5 0.5 0.5 0.5")
    save("images/test/secret.png", noise(1))
    save("images/val/other.png", noise(2))
    with pytest.raises(UserError, match=r"images/val is the val split.* --ignore_files"):
        detr()
    assert sum(sizes(detr(ignore_files=("images/val",)))) == 5


def write_records(path, pixels, **labels):
    image = tf.train.BytesList(value=[tf.io.encode_png(pixels).numpy()])
    with tf.io.TFRecordWriter(path) as writer:
        for row in zip(*labels.values(), strict=True):
            example = tf.train.Example()
            example.features.feature["image"].bytes_list.CopyFrom(image)
            for name, label in zip(labels, row, strict=True):
                example.features.feature[name].int64_list.value.append(label)
            writer.write(example.SerializeToString())


def write_tfds(**labels):
    features = {"image": {"type": "tfds.Image"}} | {n: {"type": "tfds.ClassLabel"} for n in labels}
    write_text("features.json", json.dumps({"features": features}))
    write_text("dataset_info.json", "{}")
    for seed, split in enumerate(["train", "validation"]):
        write_records(f"pets-{split}.tfrecord-00000-of-00001", noise(seed), **labels)


def test_the_flag_chooses_among_the_labels_of_tensorflow_datasets():
    write_tfds(species=[0, 0, 1], breed=[2, 0, 1])
    for flags in ({}, {"label_column": "bread"}):
        with pytest.raises(UserError, match=r"species, breed.* --label_column"):
            resnet(**flags)
    assert as_read(resnet(label_column="breed"), "label") == [2, 0, 1] * 2
    assert as_read(as_released(resnet, label_column="breed"), "label") == [0, 0, 1] * 2


def test_only_the_records_without_a_label_are_left_out():
    write_tfds(label=[1, -1, 0])
    assert as_read(resnet(), "label") == [1, 0] * 2


def test_validation_records_without_the_label_stop_the_run():
    write_shard(Path("data/train.tfrec"), "image", "label", [0, 1, 0])
    write_shard(Path("data/val.tfrec"), "image", "target", [0, 1])
    with pytest.raises(UserError, match=r"val\.tfrec .* lacks the feature label"):
        resnet("data")
    assert sum(sizes(as_released(resnet, "data"))) == 3


@pytest.mark.parametrize("channels", [1, 3])
def test_twelve_bits_in_records_are_not_read_as_black(channels):
    for split, white in {"train": 4095, "val": 65535}.items():
        pixels = np.full([16, 16, channels], white, np.uint16)
        write_records(f"{split}.tfrec", pixels, label=[0, 1])
    data = resnet()
    assert "--convert_images" in str(pipeline.find_fault(data.train, 0))
    assert data.eval.as_read().peek(0)["image"].numpy().min() == 255
    assert pipeline.find_fault(resnet(convert_images=True).train, 0) is None


def test_two_packed_formats_need_the_flag():
    write_idx_set(Path("data"))
    write_shard(Path("data/train.tfrec"), "image", "label", [0, 1, 0])
    with pytest.raises(UserError, match="--data_format records or --data_format idx"):
        resnet("data")
    assert sizes(resnet("data", data_format="idx")) == (20, 10)


@pytest.mark.parametrize("title", ["caption", "target"])
def test_a_column_that_seldom_repeats_must_be_named(title):
    write_table(f"image,{title}", lambda n: f"photo{n % 20}", count=24)
    with pytest.raises(UserError, match=r"20 classes for 24 images.* --label_column"):
        resnet()
    assert len(resnet(label_column=title).facts["class_names"]) == 20


def test_a_column_that_seldom_repeats_must_have_a_title():
    rows = [f"{path},photo{n % 20}" for n, path in enumerate(write_images("images", 24))]
    write_lines("labels.csv", rows)
    with pytest.raises(UserError, match=r"20 classes for 24 images.* image,label"):
        resnet()
    write_lines("labels.csv", ["image,label", *rows])
    assert len(resnet(label_column="label").facts["class_names"]) == 20


def test_the_classes_of_evaluation_need_not_repeat():
    for split, count in {"train": 48, "val": 24}.items():
        paths = write_images(f"{split}_images", count)
        write_lines(f"{split}.txt", [f"{path} c{n % 20}" for n, path in enumerate(paths)])
    assert sizes(resnet()) == (48, 24)


def test_a_second_sheet_of_other_images_stops_the_run():
    rows = [[path, "ab"[n % 2]] for n, path in enumerate(write_images("images"))]
    workbook = openpyxl.Workbook()
    for title, part in {"train": rows[:8], "val": rows[8:]}.items():
        sheet = workbook.create_sheet(title)
        for row in [["image", "label"], *part]:
            sheet.append(row)
    workbook.save("labels.xlsx")
    with pytest.raises(UserError, match="'val' names other images"):
        resnet()


def test_a_line_that_may_be_a_comment_is_no_class():
    write_ten(unet)
    write_lines("classes.txt", ["#names", "road"])
    with pytest.raises(UserError, match=r"'#names' .* a comment or a class"):
        unet()
