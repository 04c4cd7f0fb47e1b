"""Where the labels of a folder of images are: in a table, in the folders' names, or in records."""

import gzip
from pathlib import Path

import openpyxl
import pytest

from official.errors import UserError
from official.resnet import data as resnet_data
from tests.datasets.reading import resnet, sizes
from tests.datasets.writers import noise, save, write_text
from tests.resnet.support import write_shard


def photos(folder, count=4, suffix="jpg"):
    for number in range(count):
        save(f"{folder}/{number}.{suffix}", noise(number))


def classes(data):
    """The class of each file, by its path."""
    return {
        source.name(index): data.facts["class_names"][source.peek(index)["label"]]
        for source in (data.train, data.eval)
        for index in range(len(source))
    }


EXPECTED = {f"train_images/{n}.jpg": name for n, name in enumerate(["healthy", "rust"] * 2)}


@pytest.mark.parametrize(
    ("file", "header", "row"),
    [
        ("train.csv", "image_id,label", "{n}.jpg,{name}"),
        ("train.csv", "label;id", "{name};{n}"),
        ("train.csv", "", "{n}.jpg,{name}"),
        ("train.csv", ",file,label_id,label_name", "{n},train_images/{n}.jpg,{odd},{name}"),
        ("train.csv", "image_id,healthy,rust", "{n},{even},{odd}"),
        ("train.csv", "image_id,healthy,rust,remark", "{n},{even}.000000e+00,{odd},seen {n}"),
        ("train.csv", "file,label,weight\n-,-,(g)", "{n}.jpg,{name},1{n}.5"),
        ("train.tsv", "Leaves\n\nFile Name\tClass", "C:\\leaves\\{n}.JPG\t {name} "),
        ("train.jsonl", "", '{{"file_name": "{n}.jpg", "label": "{name}"}}'),
    ],
)
def test_a_table_beside_the_folders(file, header, row):
    photos("train_images")
    photos("test_images", 5)
    write_text("sample_submission.csv", "image_id,label\n0.jpg,rust\n")
    names = enumerate(EXPECTED.values())
    rows = [row.format(n=n, name=name, odd=n % 2, even=1 - n % 2) for n, name in names]
    write_text(file, "\n".join([header, *rows]))
    data = resnet()
    assert classes(data) == EXPECTED
    assert data.account.unused["image"] == {"test_images/": 5}


def test_a_workbook_with_a_cover(caplog):
    photos("train_images")
    workbook = openpyxl.Workbook()
    workbook.active.append(["Leaves of 2024"])
    for title, count in (("Draft", 2), ("Final", 4)):
        sheet = workbook.create_sheet(title)
        for row in [("image", "label"), *enumerate(EXPECTED.values())][: count + 1]:
            sheet.append(row)
    workbook.save("labels.xlsx")
    assert classes(resnet()) == EXPECTED
    assert "'Final' is read, and not 'Draft'" in caplog.text


@pytest.mark.parametrize(
    ("cell", "names", "warning"),
    [
        ("1.0e+00", ["0", "1"], ""),
        ("\uff11", ["0", "1"], ""),
        ("", ["0", "1"], "have no label"),
        ("1?", ["0", "1", "1?"], "'1?' in line 12 of labels.csv is read as a class"),
        ("NA", ["0", "1", "NA"], "'NA' in line 12 of labels.csv is read as a class"),
    ],
)
def test_an_odd_cell_among_numbers(cell, names, warning, caplog):
    photos("images", 11)
    rows = [f"{number}.jpg,{number % 2}" for number in range(10)]
    write_text("labels.csv", "\n".join(["file,label", *rows, f"10.jpg,{cell}"]))
    assert resnet().facts["class_names"] == names
    assert warning in caplog.text


def test_folders_that_look_like_splits_are_no_classes():
    photos("train_images")
    photos("test_images")
    with pytest.raises(UserError, match=r"named like splits.* --labels.* --data_format folders"):
        resnet()
    assert resnet(data_format="folders").facts["class_names"] == ["test_images", "train_images"]


def test_a_table_in_each_split():
    for split, labels in (("train", "0101"), ("test", "1100")):
        photos(split)
        rows = [f"{number}.jpg,{label}" for number, label in enumerate(labels)]
        write_text(f"{split}/metadata.csv", "\n".join(["file_name,label", *rows]))
    found = classes(resnet())
    assert (sizes(resnet()), "".join(found[path] for path in sorted(found))) == ((4, 4), "11000101")


def test_two_columns_that_could_be_the_labels_are_named_with_the_flag():
    photos("images")
    write_text("meta.csv", "file,sex,age\n0.jpg,f,old\n1.jpg,m,old\n2.jpg,f,young\n3.jpg,m,young\n")
    with pytest.raises(UserError, match=r"sex or age\. Give --label_column"):
        resnet()
    assert resnet(label_column="Age").facts["class_names"] == ["old", "young"]


def test_a_table_and_folders_that_differ_are_named_with_the_flag():
    photos("cat", 2)
    photos("dog", 2)
    write_text("labels.csv", "file,label\ncat/0.jpg,a\ncat/1.jpg,b\ndog/0.jpg,a\ndog/1.jpg,b\n")
    with pytest.raises(UserError, match="--data_format table or --data_format folders"):
        resnet()
    assert resnet(data_format="table").facts["class_names"] == ["a", "b"]


@pytest.mark.parametrize(
    ("last_row", "message"),
    [
        ("9.jpg,cat", r"Line 4 of \S*labels\.csv names 9\.jpg"),
        ("0.jpg,dog", "is 'cat' in line 2 .* but 'dog' in line 4"),
        ("2.jpg,#DIV/0!", "line 4 .* is a spreadsheet's error"),
        ("lost one,cat", r"Line 4 of \S*labels\.csv names lost one"),
        ("2.jpg,Cat", "'cat' in line 2 .* 'Cat' in line 4"),
    ],
)
def test_faults_in_a_table_are_named_by_line(last_row, message):
    photos("images")
    write_text("labels.csv", f"file,label\n0.jpg,cat\n1.jpg,dog\n{last_row}\n")
    with pytest.raises(UserError, match=message):
        resnet()


def test_a_val_folder_without_classes_needs_a_flag():
    photos("train/cat", 10)
    photos("train/dog", 10)
    photos("val", 2, "JPEG")
    with pytest.raises(UserError, match=r"val has no class folders.* --eval_labels"):
        resnet()
    assert sizes(resnet(ignore_files=("val",))) == (18, 2)
    write_text("solution.csv", "id,label\nval/0,dog\nval/1,cat\n")
    data = resnet(eval_labels="solution.csv")
    assert (sizes(data), classes(data)["val/0.JPEG"]) == ((20, 2), "dog")


def test_letters_above_the_classes():
    names = ["airfield", "alley", "bakery", "beach"]
    for name in names:
        photos(f"train/{name[0]}/{name}", 1)
        photos(f"val/{name[0]}/{name}", 1)
    assert resnet().facts["class_names"] == names


def test_other_folders_inside_the_classes_are_pointed_out(caplog):
    for folder in ("cat/tabby", "cat/manx", "dog/pug"):
        photos(folder, 2)
    assert resnet().facts["class_names"] == ["cat", "dog"]
    assert "--class_depth 2" in caplog.text
    assert resnet(class_depth=2).facts["class_names"] == ["cat/manx", "cat/tabby", "dog/pug"]


def test_splits_inside_the_classes():
    for name in ("cat", "dog"):
        photos(f"{name}/train", 10)
        photos(f"{name}/test", 6)
    data = resnet()
    assert (sizes(data), data.facts["class_names"]) == ((20, 12), ["cat", "dog"])
    assert data.account.taken == {"train": ["*/train/"], "eval": ["*/test/"]}


def test_masks_beside_the_images_are_no_examples():
    for name in ("benign", "malignant"):
        for ending in ("1", "2", "1_mask", "2_mask", "1_mask_1"):
            save(f"{name}/{ending}.png", noise())
    assert {Path(path).stem for path in classes(resnet())} == {"1", "2"}


@pytest.mark.parametrize("name", ["{}.tfrecords", "flowers_{}.record", "{}/part-0", "{}"])
def test_records_of_any_name(name):
    write_shard(Path("data", name.format("train")), "image/encoded", "image/class/label", [0, 1, 0])
    write_shard(Path("data", name.format("val")), "image/encoded", "image/class/label", [1])
    data = resnet("data")
    assert (sizes(data), data.eval.peek(0)["label"]) == ((3, 1), 1)


def test_compressed_records_are_refused_for_that_reason():
    path = Path("data/train.tfrecords")
    write_shard(path, "image", "label", [0, 1])
    path.write_bytes(gzip.compress(path.read_bytes()))
    with pytest.raises(UserError, match="compressed"):
        resnet("data")


def write_table(path, header, *cells):
    write_text(path, "\n".join([header, *(f"{n}.jpg,{cell}" for n, cell in enumerate(cells))]))


@pytest.mark.parametrize(("title", "flags"), [("label", {}), ("grade", {"label_column": "grade"})])
def test_a_contests_test_table_gives_no_labels(title, flags):
    photos("train")
    photos("test")
    write_table("train.csv", f"id,site,{title}", "arm,0", "leg,0", "arm,1", "leg,1")
    write_table("test.csv", "id,site", "arm", "leg", "arm", "leg")
    data = resnet(**flags)
    assert (data.facts["class_names"], sizes(data)) == (["0", "1"], (2, 2))
    assert data.account.unused[".csv file"] == {"test.csv": 1}


def test_a_class_may_be_called_like_a_column_of_labels():
    photos("images", 6)
    write_table("labels.csv", "file,uphill,level,downhill", *["1,0,0", "0,1,0", "0,0,1"] * 2)
    assert resnet().facts["class_names"] == ["downhill", "level", "uphill"]


def test_splits_as_true_and_false():
    photos("images", 5)
    rows = ["a,True", "a,False", "b,False", "a,False", "b,False"]
    write_table("labels.csv", "name,label,is_valid", *rows)
    assert (sizes(resnet()), resnet().eval.name(0)) == ((4, 1), "images/0.jpg")


def test_splits_as_numbers_are_refused_with_the_flag():
    photos("images")
    write_table("labels.csv", "name,label,split", "a,0", "a,0", "b,0", "b,1")
    with pytest.raises(UserError, match=r"split '0' in line 2 .* --split_column none"):
        resnet()
    assert sum(sizes(resnet(split_column="none"))) == 4


@pytest.mark.parametrize(
    ("train", "evaluation"), [("trainset", "testset"), ("TrainData", "TestData"), ("train", "eval")]
)
def test_other_names_of_splits(train, evaluation):
    for name in ("with_mask", "without_mask"):
        photos(f"{train}/{name}", 3)
        photos(f"{evaluation}/{name}", 2)
    assert sizes(resnet()) == (6, 4)
    assert resnet(train).facts["class_names"] == ["with_mask", "without_mask"]


def test_a_second_copy_of_the_classes_is_no_class():
    for folder in ("ill", "well", "cells/ill", "cells/well"):
        photos(folder)
    with pytest.raises(UserError, match=r"cells repeats those beside it.* --ignore_files"):
        resnet()
    data = resnet(ignore_files=("cells",))
    assert (data.facts["class_names"], sum(sizes(data))) == (["ill", "well"], 8)


def test_a_class_that_has_only_folders_needs_a_flag():
    for folder in ("flowers/rose", "flowers/tulip", "samples"):
        photos(folder)
    with pytest.raises(UserError, match=r"flowers could be one class.* --class_depth 1"):
        resnet()
    assert resnet(class_depth=1).facts["class_names"] == ["flowers", "samples"]


@pytest.mark.parametrize("names", ["Ca K Na", "EU NA SA", "None Mild null", "nan n/a other"])
def test_only_an_empty_cell_is_no_label(names):
    photos("images", 9)
    write_table("labels.csv", "image,label", *names.split() * 3)
    data = resnet()
    assert (sorted(data.facts["class_names"]), sum(sizes(data))) == (sorted(names.split()), 9)


def test_records_beside_other_labels_are_named_with_the_flag():
    write_shard(Path("train.tfrec"), "image", "label", [0, 1, 0, 1, 0])
    photos("images")
    write_table("train.csv", "image,label", *"abab")
    with pytest.raises(UserError, match="--data_format records or --data_format table"):
        resnet()
    assert resnet(data_format="records").facts["class_names"] == ["0", "1"]
    assert resnet(data_format="table").facts["class_names"] == ["a", "b"]


def test_a_table_adds_a_flat_val_to_class_folders_under_their_names():
    photos("train/cat", 2)
    photos("train/dog", 2)
    save("val/7.jpg", noise(7))
    save("val/8.jpg", noise(8))
    rows = ["file,label", "train/cat/0.jpg,1", "train/dog/0.jpg,0", "val/7.jpg,0", "val/8.jpg,1"]
    write_text("labels.csv", "\n".join(rows))
    data = resnet()
    assert sizes(data) == (4, 2)
    assert (classes(data)["val/7.jpg"], classes(data)["val/8.jpg"]) == ("dog", "cat")


@pytest.mark.parametrize("first", [0, 1])
def test_a_thousand_numbered_classes_are_not_imagenets(first):
    save("one.png", noise())
    for number in range(first, first + 1000):
        Path(f"data/{number}").mkdir(parents=True)
        Path(f"data/{number}/a.png").hardlink_to("one.png")
    published = {"class_names": [f"thing {label}" for label in range(1000)]}
    with pytest.raises(UserError, match=r"not among the 1000 .* --class_list"):
        resnet("data", published)
    assert not resnet_data.are_same([str(first + label) for label in range(1000)], published)

    lines = [f"{first + label} {name}" for label, name in enumerate(published["class_names"])]
    write_text("names.txt", "\n".join(lines))
    source = resnet("data", published, class_list="names.txt").unsplit
    for index in (0, 3, 999):
        assert source.peek(index)["label"] == int(Path(source.name(index)).parent.name) - first
