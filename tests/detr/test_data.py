import json
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from pycocotools import mask as rle

from official.datasets.cropping import Encoded
from official.datasets.formats import coco
from official.detr import average_precision, data, transforms
from official.detr.settings import DetrSettings
from official.errors import UserError
from official.outputs.console import Console
from tests.datasets.writers import save
from tests.detr.support import coco_content, write_coco
from tests.support import ROOT


def load(folder=".", known=None, **flags):
    return data.load(
        DetrSettings.create({"data_dir": str(Path(folder).absolute()), "image_size": 40, **flags}),
        known,
    )


def first(found):
    return {name: value.numpy() for name, value in next(found.samples(1)).items()}


def one_image(boxes, size=(100, 100), **more):
    content = coco_content([len(boxes)], ids=[1])
    content["images"][0] |= {"height": size[0], "width": size[1]}
    for annotation, box in zip(content["annotations"], boxes, strict=True):
        annotation |= {"bbox": box, **more}
    return content


def test_boxes_of_no_size_are_reported_by_id_and_others_clipped(capsys):
    Console().begin("")
    write_coco(Path("val"), one_image([[10, 10, 0, 5], [10, 10, -5, 5], [90, 90, 20, 20]]))
    np.testing.assert_allclose(first(load())["boxes"], [[0.95, 0.95, 0.1, 0.1]], atol=1e-6)
    assert "with ids 0, 1." in capsys.readouterr().err


@pytest.mark.parametrize("ids", [[0, 1, 2], [1, 2], [1, 7, 90]])
def test_a_perfect_detector_has_ap_1_with_any_ids_and_an_unused_parent(ids):
    content = coco_content([len(ids)], ids)
    content["categories"].insert(0, {"id": 99, "name": "parent"})
    write_coco(Path("val"), content)
    found = load()
    assert found.facts["category_ids"] == ids
    rows = {
        "picture": np.array([0]),
        "labels": first(found)["labels"][None],
        "boxes": np.array([[annotation["bbox"] for annotation in content["annotations"]]]),
        "scores": np.ones((1, len(ids))),
    }
    truth = (found.extras.pictures, found.extras.labels, found.facts["class_names"])
    assert average_precision.summarize(*truth, rows)["ap"] == pytest.approx(1)
    nothing = {name: values[:, :0] if values.ndim > 1 else values for name, values in rows.items()}
    assert average_precision.summarize(*truth, nothing)["ap"] == 0


def test_splits_that_number_their_categories_differently_go_by_name():
    write_coco(Path("train"), coco_content([2], [1, 2]))
    other = coco_content([1], [1])
    other["categories"][0]["name"] = "class 2"
    write_coco(Path("val"), other)
    assert first(load())["labels"].tolist() == [1]


def test_a_foreign_path_is_found_by_base_name_and_never_followed():
    content = one_image([[1, 1, 9, 9]])
    path = write_coco(Path("data/val"), content)
    Path("data/val/0.png").rename("data/a.png")
    content["images"][0]["file_name"] = "..\\..\\upload\\4\\a.png"
    path.write_text(json.dumps(content))
    assert load("data").eval.name(0).endswith("data/a.png")
    Path("data/a.png").rename("a.png")
    for outside in ("../../a.png", str(Path("a.png").absolute())):
        content["images"][0]["file_name"] = outside
        path.write_text(json.dumps(content))
        with pytest.raises(UserError, match="not in the data folder"):
            load("data")


def test_boxes_follow_exif_and_a_contradicting_size_is_reported():
    content = one_image([[0, 0, 20, 30]], size=(60, 20))
    path = write_coco(Path("val"), content)
    exif = Image.Exif()
    exif[0x0112] = 6
    save(Path("val/0.png"), np.uint8([[255] * 30 + [0] * 30] * 20), exif=exif)
    example = first(load(image_size=36))
    assert (example["image"][:28].min(), example["image"][32:].max()) == (255, 0)
    assert example["boxes"].tolist() == [[0.5, 0.25, 1, 0.5]]
    content["images"][0] |= {"height": 20, "width": 60}
    path.write_text(json.dumps(content))
    with pytest.raises(UserError, match=r"shows as 20 x 60, but .* 60 x 20"):
        load()


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"iscrowd": 1}, {}, "Every annotation in .* has iscrowd 1"),
        ({}, {"num_queries": 1, "pretrained": "none"}, r"0\.png has 2 boxes"),
        ({"image_id": 5}, {}, "no image has its image_id"),
        ({"category_id": 5}, {}, "no category has its category_id"),
        ({"bbox": [1, 2, 3]}, {}, "cannot be used"),
        ({"segmentation": []}, {"masks": True}, "has no segmentation"),
    ],
)
def test_faults_are_named(change, flags, message):
    write_coco(Path("train"), one_image([[1, 1, 9, 9]] * 2, **change))
    with pytest.raises(UserError, match=message):
        load(**flags)


def as_strings(value):
    if isinstance(value, dict):
        return {key: as_strings(item) for key, item in value.items()}
    return [as_strings(item) for item in value] if isinstance(value, list) else str(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("rewrite", [dict, as_strings])
def test_the_same_file_saved_another_way(encoding, rewrite):
    content = coco_content([3, 1])
    content["categories"][0]["name"] = "café"
    path = write_coco(Path("val"), content)
    clean = load(masks=True)
    for image in content["images"]:
        del image["width"], image["height"]
    for annotation in content["annotations"]:
        del annotation["id"], annotation["bbox"]
    path.write_text(
        json.dumps(rewrite(content), indent=1, ensure_ascii=False), encoding, newline="\r\n"
    )
    found = load(masks=True)
    assert (found.facts, found.eval.fingerprint()) == (clean.facts, clean.eval.fingerprint())
    assert np.array_equal(first(found)["masks"], first(clean)["masks"])


def test_polygons_and_both_run_length_forms_give_one_mask():
    mask = np.zeros((4, 5), np.uint8, "F")
    mask[1:3, 1:3] = 1
    forms = [[[1, 1, 3, 1, 3, 3, 1, 3]], {"size": [4, 5], "counts": [5, 2, 2, 2, 9]}]
    forms.append({"size": [4, 5], "counts": rle.encode(mask)["counts"].decode()})
    for form in forms:
        path = write_coco(Path("val"), one_image([[1, 1, 2, 2]], (4, 5), segmentation=form))
        assert np.array_equal(
            coco.read(path, with_masks=True).pictures[0].things[0].mask(4, 5), mask
        )


@pytest.mark.parametrize("seed", range(8))
def test_boxes_and_masks_stay_on_their_object_under_augmentation(seed):
    mask = np.zeros((90, 120), np.uint8)
    mask[20:70, 10:75] = 1
    example = {
        "image": tf.constant(255 * mask[..., None].repeat(3, 2)),
        "masks": tf.constant(mask[None]),
        "boxes": tf.constant([[10.0, 20, 75, 70]]),
        "labels": tf.constant([0]),
    }
    found = transforms.prepare(example, tf.constant([0, seed]), DetrSettings(image_size=160))
    for grid, tolerance in ((found["image"][..., 0] / 255, 0.015), (found["masks"][0], 0.05)):
        places = np.argwhere(grid.numpy() > 0.5)[:, ::-1]
        low, high = (
            corner / np.array(grid.shape[::-1]) for corner in (places.min(0), places.max(0) + 1)
        )
        np.testing.assert_allclose(
            found["boxes"][0], [*(low + high) / 2, *high - low], atol=tolerance
        )


@pytest.mark.parametrize("orientation", [1, 6])
def test_boxes_stay_on_their_object_in_a_photograph_that_is_decoded_smaller(orientation):
    upright = np.zeros((360, 480), np.uint8)
    upright[80:280, 40:300] = 255
    exif = Image.Exif()
    exif[0x0112] = orientation
    stored = np.rot90(upright) if orientation == 6 else upright
    content = tf.constant(save(Path("a.jpg"), stored, exif=exif).read_bytes())
    objects = {"boxes": tf.constant([[40.0, 80, 300, 280]]), "labels": tf.constant([0])}
    for seed in range(8):
        example = {"image": Encoded(content, tf.constant("a.jpg")), **objects}
        found = transforms.prepare(example, tf.constant([0, seed]), DetrSettings(image_size=80))
        assert found["original_size"].numpy().tolist() == [360, 480]
        grey = found["image"].numpy()[..., 0]
        places = np.argwhere(grey > 127)[:, ::-1]
        low, high = places.min(0) / grey.shape[::-1], (places.max(0) + 1) / grey.shape[::-1]
        expected = [*(low + high) / 2, *high - low]
        np.testing.assert_allclose(found["boxes"][0], expected, atol=1.5 / min(grey.shape))


def test_input_sizes_are_the_references():
    reference = json.loads((ROOT / "tests/reference/detr.json").read_text())["input_sizes"]
    for size, resized in reference.items():
        sides = tf.constant([int(side) for side in size.split("x")])
        assert transforms.size_for(sides, 800).numpy().tolist() == resized, size


CVAT_IMAGE = {"license": 0, "flickr_url": "", "coco_url": "", "date_captured": 0}
# What each tool adds to an image and to an annotation, and its first id.
EXPORTS = {
    "CVAT's boxes": (
        CVAT_IMAGE,
        {"segmentation": [], "attributes": {"lane": "1", "occluded": False, "rotation": 0.0}},
        1,
    ),
    "CVAT's polygons": (
        CVAT_IMAGE | {"date_captured": ""},
        {"segmentation": [[1.25, 2.0000019, 10.75, 2.5, 10.75, 8.9999981]]},
        1,
    ),
    "Label Studio": ({}, {"segmentation": [], "ignore": 0}, 0),
    "Roboflow": ({"license": 1, "date_captured": "2024-01-02T03:04:05+00:00"}, {}, 0),
}


def exported_by(tool, counts):
    image_fields, annotation_fields, first_id = EXPORTS[tool]
    content = coco_content(counts, ids=[first_id, first_id + 1])
    for image in content["images"]:
        image |= image_fields | {"id": image["id"] + first_id}
    for annotation in content["annotations"]:
        annotation |= {"bbox": [1.25, 2, 9.5, 7.0], "area": 66.5, "iscrowd": 0} | annotation_fields
        annotation["image_id"] += first_id
    for category in content["categories"]:
        category["supercategory"] = ""
    return {"licenses": [{"id": 0, "name": "", "url": ""}], "info": {"year": ""}} | content


@pytest.mark.parametrize("tool", EXPORTS)
def test_what_annotation_tools_export(tool):
    found = coco.read(write_coco(Path("data"), exported_by(tool, [2, 0, 3])), with_masks=True)
    assert [len(picture.things) for picture in found.pictures] == [2, 0, 3]
    assert len(found.categories) == 2


@pytest.mark.parametrize(
    ("image_folder", "file", "splits"),
    [
        ("{}", "{}/_annotations.coco.json", {"train": 3, "valid": 2, "test": 1}),  # Roboflow
        ("images/{}", "annotations/instances_{}.json", {"train": 3, "val": 2}),  # Datumaro
        ("{}", "annotations/{}.json", {"train": 3, "val": 2}),
        ("{}", "annotations/instances_{}.json", {"val2017": 2}),  # COCO
    ],
)
def test_usual_folders(image_folder, file, splits):
    for split, count in splits.items():
        path = Path(file.format(split))
        written = write_coco(Path(image_folder.format(split)), exported_by("Roboflow", [2] * count))
        path.parent.mkdir(exist_ok=True)
        written.rename(path)
    found, num_train = load(), splits.get("train", 0)
    assert (len(found.train or ()), len(found.eval)) == (num_train, 2)
    assert f"{2 * (num_train + 2)} boxes in 2 classes" in found.description
    assert first(found)["count"] > 0


def test_a_missing_image_is_not_replaced_by_its_namesake_in_another_split():
    for split in ("train", "val"):
        write_coco(Path(split), coco_content([1, 1]))
    Path("val/1.png").unlink()
    with pytest.raises(UserError, match="not in the data folder"):
        load()


def test_naming_one_file_leaves_the_other_to_be_found():
    for name, counts in (("train", [1] * 3), ("val_a", [1]), ("val_b", [1] * 2)):
        path = write_coco(Path("data"), coco_content(counts), f"{name}.json")
    with pytest.raises(UserError, match="Name one with --eval_annotations"):
        load("data")
    found = load("data", eval_annotations=str(path.absolute()))
    assert (len(found.train), len(found.eval)) == (3, 2)
