"""The detection readers, as a user's own task calls them: with no settings and no model."""

from pathlib import Path

import pytest

from official.datasets import screening
from official.datasets.formats import categories, detection_folders
from official.datasets.formats.detection_source import DetectionSource
from official.datasets.formats.objects import Annotations
from official.errors import UserError
from tests.detr.support import coco_content, write_coco


def source_of(split, masks=False):
    class_names = list(categories.merge([split.annotations]))
    labels = categories.labels_by_id(split.annotations, class_names)
    return DetectionSource(split.annotations.pictures, split.load_image, labels, masks)


def test_a_folder_becomes_examples_without_its_crowds():
    content = coco_content([0, 3])
    content["annotations"][0]["iscrowd"] = 1
    write_coco(Path("data/train"), content)
    dataset = detection_folders.open_splits("data", with_masks=True)
    assert (dataset.description, dataset.eval) == ("data", None)
    assert dataset.train.annotations.count_objects() == 3

    example = source_of(dataset.train, masks=True).peek(1)
    boxes = [annotation["bbox"] for annotation in content["annotations"][1:]]
    assert example["boxes"].numpy().tolist() == [[x, y, x + w, y + h] for x, y, w, h in boxes]
    assert example["labels"].numpy().tolist() == [1, 2]
    assert (example["image"].shape, example["masks"].shape) == ((44, 76, 3), (2, 44, 76))
    assert example["picture"] == 1


def test_evaluation_does_not_read_the_training_split():
    write_coco(Path("data/val"), coco_content([1]))
    write_coco(Path("data/train"), coco_content([1])).write_text("")
    assert detection_folders.open_splits("data", eval_only=True).train is None
    with pytest.raises(UserError, match="json is empty"):
        detection_folders.open_splits("data")


def test_a_file_in_cocos_layout_is_enough_to_find_its_images():
    path = write_coco(Path("data/val2017"), coco_content([1]))
    Path("data/annotations").mkdir()
    path = path.rename("data/annotations/instances_val2017.json")
    dataset = detection_folders.open_splits(None, eval_annotations=path)
    assert source_of(dataset.eval).name(0) == "data/val2017/0.png"


def test_naming_no_data_is_refused():
    with pytest.raises(UserError, match="No data is named"):
        detection_folders.open_splits(None)


def test_skipped_images_are_those_that_screening_finds():
    write_coco(Path("data"), coco_content([1] * 4))
    Path("data/0.png").unlink()
    Path("data/1.png").write_bytes(b"")
    Path("data/2.png").write_bytes(Path("data/3.png").read_bytes())  # It has another size.
    source = source_of(detection_folders.open_splits("data", skip_bad_files=True).train)
    assert screening.unreadable(source, 0, 1, lambda: None) == [0, 1, 2]


def test_categories_are_matched_by_name_and_keep_the_first_splits_id():
    train = Annotations("train", [], {1: "crane", 2: "crane", 5: "dog"})
    val = Annotations("val", [], {0: "dog", 3: "cat"})
    merged = categories.merge([train, val])
    assert list(merged.items()) == [("crane (1)", 1), ("crane (2)", 2), ("cat", 3), ("dog", 5)]
    assert categories.labels_by_id(val, list(merged)) == {0: 3, 3: 2}
    with pytest.raises(UserError, match="val has the category 'cat'"):
        categories.labels_by_id(val, ["dog"])
