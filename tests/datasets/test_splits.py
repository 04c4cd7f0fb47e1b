"""Every reader keeps duplicates on one side, and knows a test split from a validation split."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest
import tifffile

from official.errors import UserError
from tests.datasets.reading import detr, resnet, unet
from tests.datasets.writers import bands, noise, save, write_idx_set, write_text

MASK = bands(0, 1, 0, 1)
VOC = (
    "<annotation><object><name>ant</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>9</xmax>"
    "<ymax>9</ymax></bndbox></object></annotation>"
)


def write_for_resnet(name, number, pixels):
    save(f"{('cat', 'dog')[number % 2]}/{name}", pixels)


def write_for_unet(name, number, pixels):
    save(f"images/{name}", pixels)
    save(f"masks/{Path(name).stem}.png", MASK)


def write_for_detr(name, number, pixels):
    save(f"images/{name}", pixels)
    write_text(f"labels/{Path(name).stem}.txt", "0 0.5 0.5 0.5 0.5")


READERS = {resnet: write_for_resnet, unet: write_for_unet, detr: write_for_detr}
every_reader = pytest.mark.parametrize("read", READERS)


def sides(data):
    """The numbers of the subjects that are trained on, and of those that are evaluated."""
    return [
        {int(re.search(r"shot(\d+)", source.name(i))[1]) for i in range(len(source))}
        for source in (data.train, data.eval)
    ]


def assert_split_by_subject(data, count=20):
    trained, evaluated = sides(data)
    assert not trained & evaluated
    assert len(trained | evaluated) == count
    assert 2 <= len(evaluated) <= 5


@every_reader
def test_exact_copies(read):
    for number in range(20):
        for name in (f"shot{number}.png", f"Copy of shot{number}.png", f"shot{number} (1).png"):
            READERS[read](name, number, noise(number))
    assert_split_by_subject(read())
    assert_split_by_subject(read(group_by="none"))


@every_reader
def test_roboflows_versions_of_a_picture(read):
    for number in range(21):
        for version in range(3):
            mark = hashlib.md5(f"{number} {version}".encode()).hexdigest()
            READERS[read](f"shot{number}_jpg.rf.{mark}.jpg", number, noise(3 * number + version))
    assert_split_by_subject(read(), count=21)
    trained, evaluated = sides(read(group_by="none"))
    assert trained & evaluated


def test_one_stem_in_two_formats():
    for number in range(20):
        for suffix in ("tif", "jpg"):
            write_for_resnet(f"shot{number}.{suffix}", number, noise(number))
    assert_split_by_subject(resnet())


def test_namesakes_in_other_folders_and_the_slices_of_a_stack_are_other_pictures():
    for number in range(40):
        save(f"photos/{('cat', 'dog')[number % 2]}/{number // 2}.png", noise(number))
    assert len(resnet("photos").eval) == 4
    Path("stack").mkdir()
    tifffile.imwrite("stack/train-volume.tif", np.stack([noise(n)[..., 0] for n in range(10)]))
    tifffile.imwrite("stack/train-labels.tif", np.stack([MASK] * 10))
    assert len(unet("stack").eval) == 2


def write_patients(write, title):
    """A patient's images are not next to each other by name."""
    rows = [f"file;{title};site"]
    for image in range(3):
        for number in range(20):
            name = f"{image}_shot{number}.png"
            write(name, number, noise(20 * image + number))
            rows.append(f"{name};{number:0{image + 1}};here")  # As 7, 07 and 007.
    write_text("about.csv", "\n".join(rows))


@every_reader
@pytest.mark.parametrize("title", ["patient_id", "PatientID", "Subject ID", "lesion_id"])
def test_a_table_names_the_patients(read, title):
    write_patients(READERS[read], title)
    data = read()
    assert_split_by_subject(data)
    assert "csv" not in data.account.describe_unused()


@every_reader
def test_group_by_names_any_column(read):
    write_patients(READERS[read], "camera trap")
    with pytest.raises(UserError, match=r"about\.csv speaks of the images.* --group_by"):
        read()
    trained, evaluated = sides(read(ignore_files=("about.csv",)))
    assert trained & evaluated
    assert_split_by_subject(read(group_by="Camera_Trap"))
    Path("about.csv").unlink()
    with pytest.raises(UserError, match=r"has a column 'visit'.* Check --group_by"):
        read(group_by="visit")


def test_the_table_of_labels_may_name_them_and_lie_elsewhere():
    rows = ["image,patient_id,label"]
    for index in range(80):
        name = f"{index % 4}_shot{index // 4}.jpg"
        save(f"data/{name}", noise(index))
        rows.append(f"{name},P{index // 4},{('benign', 'malignant')[index // 4 % 2]}")
    write_text("labels.csv", "\n".join(rows))
    assert_split_by_subject(
        resnet(Path("data").absolute(), labels=str(Path("labels.csv").absolute()))
    )


def test_a_model_that_tells_its_subjects_apart_is_evaluated_on_each():
    rows = ["image,subject_id"]
    for index in range(30):
        save(f"s{index % 3}/{index}.png", noise(index))
        rows.append(f"{index}.png,{index % 3}")
    write_text("about.csv", "\n".join(rows))
    data = resnet()
    assert (len(data.eval), data.groups.by_image) == (3, {})


def images_of(split):
    start = 0 if split == "train" else 10
    return [(f"{number}.png", noise(number)) for number in range(start, start + 10)]


def class_folders(split):
    for index, (name, pixels) in enumerate(images_of(split)):
        save(f"{split}/{index % 2}/{name}", pixels)


def table_column(split):
    rows = Path("all.csv").read_text() if Path("all.csv").exists() else "file,label,split\n"
    for index, (name, pixels) in enumerate(images_of(split)):
        save(f"photos/{name}", pixels)
        rows += f"{name},{index % 2},{split}\n"
    write_text("all.csv", rows)


def tables(split):
    for name, pixels in images_of(split):
        save(f"photos/{name}", pixels)
    rows = [f"{name},{index % 2}" for index, (name, _) in enumerate(images_of(split))]
    write_text(f"{split}.csv", "\n".join(["file,label", *rows]))


def mask_folders(split):
    for name, pixels in images_of(split):
        save(f"{split}/images/{name}", pixels)
        save(f"{split}/masks/{name}", MASK)


def voc_masks(split):
    for name, pixels in images_of(split):
        save(f"JPEGImages/{name}", pixels)
        save(f"SegmentationClass/{name}", MASK)
    stems = [Path(name).stem for name, _ in images_of(split)]
    write_text(f"ImageSets/Segmentation/{split}.txt", "\n".join(stems))


def coco(split):
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "ant"}]}
    for index, (name, pixels) in enumerate(images_of(split)):
        save(f"photos/{name}", pixels)
        content["images"].append({"id": index, "file_name": name})
        box = {"id": index, "image_id": index, "category_id": 1, "bbox": [1, 1, 8, 8]}
        content["annotations"].append(box)
    write_text(f"{split}.json", json.dumps(content))


def yolo_folders(split):
    for name, pixels in images_of(split):
        save(f"{split}/images/{name}", pixels)
        write_text(f"{split}/labels/{Path(name).stem}.txt", "0 0.5 0.5 0.5 0.5")


def yolo_yaml(split):
    folder = "first" if split == "train" else "second"
    for name, pixels in images_of(split):
        save(f"{folder}/images/{name}", pixels)
        write_text(f"{folder}/labels/{Path(name).stem}.txt", "0 0.5 0.5 0.5 0.5")
    write_text("data.yaml", f"names: [ant]\ntrain: first/images\n{split}: {folder}/images\n")


def voc_folders(split):
    for name, pixels in images_of(split):
        save(f"{split}/{name}", pixels)
        write_text(f"{split}/{Path(name).stem}.xml", VOC)


def voc_lists(split):
    for name, pixels in images_of(split):
        save(f"JPEGImages/{name}", pixels)
        write_text(f"Annotations/{Path(name).stem}.xml", VOC)
    stems = [Path(name).stem for name, _ in images_of(split)]
    write_text(f"ImageSets/Main/{split}.txt", "\n".join(stems))


@pytest.mark.parametrize("split", ["val", "test"])
@pytest.mark.parametrize(
    ("read", "write"),
    [
        *((resnet, write) for write in (class_folders, table_column, tables)),
        *((unet, write) for write in (mask_folders, voc_masks)),
        *((detr, write) for write in (coco, yolo_folders, yolo_yaml, voc_folders, voc_lists)),
    ],
)
def test_early_stopping_gets_training_images_only_in_place_of_a_test_split(read, write, split):
    def numbers(source):
        return {int(Path(source.name(index)).stem) for index in range(len(source))}

    write("train")
    write(split)
    assert numbers(read().eval) == set(range(10, 20))
    data = read(early_stopping_patience=2)
    if split == "val":
        assert numbers(data.eval) == set(range(10, 20))
    else:
        assert numbers(data.eval) | numbers(data.train) == set(range(10))
        assert numbers(data.test) == set(range(10, 20))


def test_the_second_split_of_idx_files_is_a_test_split():
    write_idx_set(Path("data"))
    data = resnet("data", stop_threshold=0.9)
    assert (len(data.train), len(data.eval), len(data.test)) == (10, 10, 10)
