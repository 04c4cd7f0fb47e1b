"""YOLO, VOC and the dialects of COCO give the same boxes, and impossible ones are reported."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from official.datasets import images
from official.datasets.formats import detection_folders, pictures
from official.datasets.formats.detection_source import DetectionSource
from official.datasets.formats.objects import Annotations, Picture
from official.detr import average_precision
from official.errors import UserError
from tests.datasets import image_kinds
from tests.datasets.reading import detr, sizes, unet
from tests.datasets.writers import noise, save, write_text
from tests.detr.support import coco_content, write_coco
from tests.reference import photographs


def objects(folder=".", **options):
    """For each split and image's name, its objects as (class, box)."""
    dataset = detection_folders.open_splits(folder, **options)
    splits = {"train": dataset.train, "val": dataset.eval}
    return {
        (split, Path(picture.file_name).name): [
            (images.annotations.categories[thing.category], thing.box) for thing in picture.things
        ]
        for split, images in splits.items()
        if images
        for picture in images.annotations.pictures
    }


def assert_same_objects(actual, expected):
    assert actual.keys() == expected.keys()
    for key, things in expected.items():
        assert [name for name, _ in actual[key]] == [name for name, _ in things]
        boxes = [[box for _, box in each] for each in (actual[key], things)]
        np.testing.assert_allclose(*boxes, atol=0.5)


def yolo_line(label, box, width, height):
    x, y, w, h = box
    fractions = (x + w / 2) / width, (y + h / 2) / height, w / width, h / height
    return " ".join([str(label), *(f"{fraction:.6f}" for fraction in fractions)])


def voc_document(file_name, things, width, height):
    elements = [
        f"<object><name>{name}</name><difficult>0</difficult><bndbox><xmin>{x}</xmin><ymin>{y}</ymin>"
        f"<xmax>{x + w}</xmax><ymax>{y + h}</ymax></bndbox></object>"
        for name, (x, y, w, h) in things
    ]
    size = f"<size><width>{width}</width><height>{height}</height><depth>3</depth></size>"
    return f"<annotation><filename>{file_name}</filename>{size}{''.join(elements)}</annotation>"


def convert(coco_files, image_named):
    """Writes the folders `yolo` and `voc` from plain JSON, without the readers' help."""
    for split, path in coco_files.items():
        content = json.loads(path.read_text())
        names = {category["id"]: category["name"] for category in content["categories"]}
        for image in content["images"]:
            name, sides = Path(image["file_name"]).name, (image["width"], image["height"])
            own = [a for a in content["annotations"] if a["image_id"] == image["id"]]
            lines = [yolo_line(list(names).index(a["category_id"]), a["bbox"], *sides) for a in own]
            things = [(names[a["category_id"]], a["bbox"]) for a in own]
            write_text(Path(f"yolo/labels/{split}/{name}").with_suffix(".txt"), "\n".join(lines))
            xml_path = Path(f"voc/{split}/{name}").with_suffix(".xml")
            write_text(xml_path, voc_document(name, things, *sides))
            for folder in (f"yolo/images/{split}", f"voc/{split}"):
                Path(folder).mkdir(parents=True, exist_ok=True)
                shutil.copyfile(image_named(split, name), f"{folder}/{name}")
    names = list(names.values())
    write_text("yolo/data.yaml", f"train: ../images/train\nval: ../images/val\nnames: {names}\n")


def test_generated_boxes_are_the_same_in_all_formats():
    counts = {"train": [3, 0, 5], "val": [1, 4]}
    files = {
        split: write_coco(Path("coco", split), coco_content(counts[split])) for split in counts
    }
    convert(files, lambda split, name: Path("coco", split, name))
    for folder in ("yolo", "voc"):
        assert_same_objects(objects(folder), objects("coco"))


def write_yolo(lines="1 0.3 0.4 0.4 0.2\n", names="{0: ant, 1: bee}"):
    write_text("data.yaml", f"path: /gone\ntrain: images/train\nval: images/val\nnames: {names}\n")
    for split in ("train", "val"):
        for number in range(3):
            save(f"images/{split}/{number}.jpg", noise(number, side=100))
        write_text(f"labels/{split}/0.txt", lines)
        write_text(f"labels/{split}/1.txt", "")


def test_a_yolo_image_without_a_file_has_no_objects(caplog):
    write_yolo()
    assert sizes(detr()) == (3, 3)
    assert objects()["val", "0.jpg"] == [("bee", pytest.approx((10, 30, 40, 20)))]
    assert objects()["val", "2.jpg"] == []
    assert "1 of 3 images have no file" in caplog.text


def test_a_yolo_polygon_gives_a_box_and_a_mask():
    write_yolo("0 0.1 0.3 0.5 0.3 0.5 0.5 0.1 0.5\n", names="[no, '007']")
    example = detr(masks=True).extras.peek(0)
    assert objects()["val", "0.jpg"] == [("no", pytest.approx((10, 30, 40, 20)))]
    assert np.sum(example["masks"]) == 40 * 20


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("1 30 40 40 20", "not fractions"),
        ("2 0.3 0.4 0.4 0.2", "class 2 is not among the 2 names"),
        ("1 0.3 0.4 0.4 0.2 0.97", "5 numbers after the class"),
        ("bee 0.3 0.4 0.4 0.2", "more than numbers"),
    ],
)
def test_a_faulty_yolo_line_is_named(line, message):
    write_yolo(f"0 0.5 0.5 0.1 0.1\n{line}\n")
    with pytest.raises(UserError, match=rf"Line 2 of \S*0\.txt .*{message}"):
        detr()


def test_yaml_runs_nothing_and_xml_expands_nothing():
    write_yolo(names="!!python/object/apply:os.mkdir [made, bee]")
    assert detr().facts["class_names"] == ["bee"]
    assert not Path("made").exists()

    document = voc_document("0.jpg", [("&a;", (1, 1, 5, 5))], 100, 100)
    write_text("images/train/0.xml", f'<!DOCTYPE annotation [<!ENTITY a "ant">]>{document}')
    with pytest.raises(UserError, match=r"0\.xml is not plain, valid XML"):
        detr(data_format="voc")


def test_two_formats_in_one_folder_are_named_with_the_flag():
    write_yolo()
    write_text("images/train/0.xml", voc_document("0.jpg", [("wasp", (1, 1, 5, 5))], 100, 100))
    with pytest.raises(UserError, match="--data_format voc or --data_format yolo"):
        detr()
    assert detr(data_format="yolo").facts["class_names"] == ["bee"]
    assert objects(data_format="voc") == {("train", "0.jpg"): [("wasp", (1, 1, 5, 5))]}


def write_one_file(things, entries=None, side=100, name="annotations.json"):
    """Two images with the same objects."""
    entries = entries or [{"file_name": f"{number}.jpg"} for number in range(2)]
    content = {"images": [], "annotations": [], "categories": [{"id": 1, "name": "cell"}]}
    for number, entry in enumerate(entries):
        save(f"images/{number}.jpg", noise(number, side))
        content["images"].append({"id": number, "width": side, "height": side, **entry})
        for thing in things:
            ids = {"id": len(content["annotations"]), "image_id": number, "category_id": 1}
            content["annotations"].append(ids | thing)
    write_text(name, json.dumps(content))


BOX = [{"bbox": [10, 10, 20, 20]}]


def test_lvis_names_its_images_by_url():
    write_one_file(BOX, [{"coco_url": f"http://example.invalid/val2017/{n}.jpg"} for n in range(2)])
    assert objects()["train", "1.jpg"] == [("cell", (10, 10, 20, 20))]


def test_a_file_called_labels_is_read():
    write_one_file(BOX, name="labels_train.json")
    assert len(objects()) == 2


def test_run_lengths_give_a_missing_box():
    write_one_file([{"segmentation": {"size": [100, 100], "counts": [1000, 2000, 7000]}}])
    assert objects()["train", "0.jpg"] == [("cell", (10, 0, 20, 100))]


@pytest.mark.parametrize(
    ("thing", "message"),
    [
        ({"bbox": [0.2, 0.3, 0.4, 0.5]}, "smaller than a pixel"),
        ({"bbox": [60, 60, 90, 90]}, r"\[left, top, right, bottom\], as most would pass"),
        ({"bbox": [10, 10, 30, 30], "area": 400}, r"\[left, top, right, bottom\], by their areas"),
    ],
)
def test_boxes_that_cannot_be_cocos_are_refused(thing, message):
    write_one_file([thing] * 2)
    with pytest.raises(UserError, match=message):
        objects()


def test_a_missing_image_is_not_replaced_by_its_namesake():
    write_one_file(BOX, [{"file_name": "cam1/0.jpg"}, {"file_name": "cam2/0.jpg"}])
    Path("images").rename("cam2")
    with pytest.raises(UserError, match=r"names cam1/0\.jpg, which is not in the data folder"):
        objects()


def test_a_class_that_the_splits_spell_differently_is_named():
    for split, name in (("train", "cat"), ("val", "Cat")):
        content = coco_content([1], ids=[1])
        content["categories"][0]["name"] = name
        write_coco(Path(split), content)
    with pytest.raises(UserError, match=r"(?i)'cat'.*'cat'"):
        detr()


def test_perfect_detections_of_300_objects_score_1():
    boxes = [[10 * column, 10 * row, 8, 8] for row in range(15) for column in range(20)]
    write_one_file([{"bbox": box} for box in boxes], side=200)
    truth = detr(num_queries=300, pretrained="none").extras
    detections = {
        "picture": np.array([0]),
        "labels": np.zeros([1, 300], int),
        "boxes": np.array([boxes]),
        "scores": np.linspace(1, 0.5, 300)[None],
    }
    scores = average_precision.summarize(truth.pictures, truth.labels, ["cell"], detections)
    assert scores["ap"] == pytest.approx(1)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_yaml_with_any_line_ends_and_pasted_spaces(line_end):
    save("images/0.png", noise())
    write_text("labels/0.txt", "0 0.5 0.5 0.5 0.5")
    Path("data.yaml").write_bytes(f"train: images{line_end}names: [stop\xa0sign]".encode())
    [[(name, _)]] = objects().values()
    assert name == "stop sign"


def test_sizes_are_those_of_the_decoded_images(tmp_path):
    photos = photographs.JPEGS + image_kinds.write(tmp_path / "kinds")
    annotated = [Picture(str(path), None, []) for path in photos]
    pictures.measure(Annotations("photos", annotated, {}), skip_bad_files=False)
    assert [picture.size for picture in annotated] == [
        images.read(path).shape[:2] for path in photos
    ]


def write_boxes(image, annotation, numbers):
    """The patterns take each number. The annotation's suffix chooses YOLO or VOC."""
    for number in numbers:
        save(image.format(number), noise(number, side=100))
        document = voc_document(f"{number}.jpg", [("ant", (10, 30, 40, 20))], 100, 100)
        content = document if annotation.endswith("xml") else "0 0.3 0.4 0.4 0.2"
        write_text(annotation.format(number), content)


@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ("training_data/images/SPLIT/{}.jpg", "training_data/labels/SPLIT/{}.txt"),
        ("training_data/SPLIT/{}.jpg", "training_data/SPLIT/{}.xml"),
        ("SPLIT_images/{}.jpg", "SPLIT_labels/{}.txt"),
        ("images/SPLIT/{}.jpg", "annotations/{}.xml"),
    ],
)
def test_the_folders_give_the_splits(image, annotation):
    for split, numbers in (("train", range(3)), ("val", range(3, 7))):
        write_boxes(image.replace("SPLIT", split), annotation.replace("SPLIT", split), numbers)
    assert sizes(detr()) == (3, 4)


def test_darknets_lists_give_the_splits():
    write_boxes("obj/{}.jpg", "obj/{}.txt", range(5))
    write_text("train.txt", "data/obj/0.jpg\ndata/obj/4.jpg\n")
    write_text("test.txt", "data/obj/1.jpg\ndata/obj/2.jpg\ndata/obj/3.jpg\n")
    assert (sizes(detr()), detr().account.unused) == ((2, 3), {})


def test_the_path_in_the_yaml_file_chooses_between_versions():
    for version, count in (("v1", 2), ("v2", 3)):
        for split in ("train", "val"):
            place = f"{version}/{split}/{{}}"
            write_boxes(f"{place}.jpg", f"{place}.txt", range(count))
    rest = "train: train\nval: val\nnames: [ant]\n"
    write_text("data.yaml", f"path: /content/training_data/v2\n{rest}")
    assert sizes(detr()) == (3, 3)
    write_text("data.yaml", rest)
    with pytest.raises(UserError, match=r"could be v1/train or v2/train"):
        detr()


def write_voc(folder, database):
    """A cat, and a dog that is difficult."""
    things = [("cat", (1, 11, 19, 9)), ("dog", (21, 1, 9, 9))]
    document = voc_document("a.png", things, 40, 30).replace(
        "<size>", f"<source><database>{database}</database></source><size>"
    )
    document = document.replace("dog</name><difficult>0", "dog</name><difficult>1")
    write_text(Path(folder, "a.xml"), document)
    save(Path(folder, "a.png"), np.zeros([30, 40, 3], np.uint8))
    return detection_folders.open_splits(folder).train


def test_vocs_own_files_count_pixels_from_one_and_keep_their_digest():
    own, drawn = write_voc("own", "The VOC2007 Database"), write_voc("drawn", "Unknown")
    assert objects("own")["train", "a.png"] == [("cat", (0, 10, 20, 10)), ("dog", (20, 0, 10, 10))]
    assert objects("drawn")["train", "a.png"] == [("cat", (1, 11, 19, 9)), ("dog", (21, 1, 9, 9))]

    # By that digest, runs of 0.3.0 know their data.
    own, drawn = (
        DetectionSource(split.annotations.pictures, split.load_image, {1: 0, 2: 1}, masks=False)
        for split in (own, drawn)
    )
    assert own.fingerprint() == drawn.fingerprint()
    assert own.peek(0)["boxes"].numpy().tolist() == [[0, 10, 20, 20], [20, 0, 30, 10]]


@pytest.mark.parametrize(
    ("likelier_box", "ap"),
    [((1, 11, 19, 9), 1.0), ((21, 1, 9, 9), 1.0), ((30, 20, 9, 9), 0.5), ((22, 2, 2, 2), 0.5)],
)
def test_a_difficult_object_is_neither_missed_nor_a_false_alarm(likelier_box, ap):
    """Both objects get one class here. The second detection is that of the cat."""
    detections = {
        "picture": np.array([0]),
        "labels": np.array([[0, 0]]),
        "scores": np.array([[0.9, 0.8]]),
        "boxes": np.array([[likelier_box, (1, 11, 19, 9)]], np.float32),
    }
    truth = write_voc("voc", "Unknown").annotations.pictures
    scores = average_precision.summarize(truth, {1: 0, 2: 0}, ["pet"], detections)
    assert scores["ap"] == pytest.approx(ap)


@pytest.mark.parametrize("form", ["coco", "voc"])
@pytest.mark.parametrize("degrees", [0.0, 30.0, 90.0, 135.0, 180.0, 290.0])
def test_a_rectangle_that_cvat_has_turned_gets_the_box_around_its_corners(form, degrees):
    save(Path("a.png"), np.zeros([100, 100, 3], np.uint8))
    if form == "coco":
        annotation = {"image_id": 1, "category_id": 1, "bbox": [20, 45, 60, 10]}
        content = {
            "images": [{"id": 1, "file_name": "a.png"}],
            "annotations": [annotation | {"attributes": {"rotation": degrees}}],
        }
        write_text(Path("annotations.json"), json.dumps(content))
    else:
        attribute = f"<attribute><name>rotation</name><value>{degrees}</value></attribute>"
        document = voc_document("a.png", [("1", (20, 45, 60, 10))], 100, 100)
        turned = document.replace("</object>", f"<attributes>{attribute}</attributes></object>")
        write_text(Path("a.xml"), turned)

    corners = np.array([30 + 5j, 30 - 5j, -30 + 5j, -30 - 5j]) * np.exp(1j * np.radians(degrees))
    xs, ys = 50 + corners.real, 50 + corners.imag
    [(_, box)] = objects()["train", "a.png"]
    np.testing.assert_allclose(box, [xs.min(), ys.min(), np.ptp(xs), np.ptp(ys)])


def test_many_boxes_past_the_edge_need_the_flag():
    write_one_file([{"bbox": [10, 10, 20, 20]}, {"bbox": [90, 10, 20, 5]}])
    with pytest.raises(UserError, match=r"50% of the boxes .* --clip_boxes"):
        detr()
    assert detr(clip_boxes=True).extras.peek(0)["boxes"].numpy().tolist()[1] == [90, 10, 100, 15]


def test_fields_that_other_tools_add_to_coco():
    write_one_file([{"bbox": [10, 10, 30, 40], "bbox_mode": 0}, BOX[0] | {"ignore": 1}])
    corners, ignored = detr().extras.pictures[0].things
    assert (corners.box, corners.is_difficult, ignored.is_difficult) == (
        (10, 10, 20, 30),
        False,
        True,
    )


def test_no_box_of_a_voc_file_is_passed_over():
    save("a.png", noise(side=100))
    document = voc_document("a.png", [("ant", (1, 1, 5, 5))], 100, 100)
    second = "<bndbox><xmin>7</xmin><ymin>7</ymin><xmax>9</xmax><ymax>9</ymax></bndbox>"
    document = document.replace("<object>", "<objects><object>")
    write_text("a.xml", document.replace("</object>", f"{second}</object></objects>"))
    assert objects()["train", "a.png"] == [("ant", (1, 1, 5, 5)), ("ant", (7, 7, 2, 2))]


@pytest.mark.parametrize("count", [2, 3, 4, 17])
@pytest.mark.parametrize("point", ["0.5 0.4 2", "0.45 0.6"])
@pytest.mark.parametrize("is_declared", [False, True])
def test_keypoints_are_never_taken_for_a_polygon(count, point, is_declared):
    write_yolo("0 0.5 0.5 0.4 0.6" + f" {point}" * count)
    if is_declared:
        write_text("data.yaml", Path("data.yaml").read_text() + f"kpt_shape: [{count}, 2]")
    flags = {}
    if not (is_declared or point.endswith(" 2")):
        with pytest.raises(UserError, match="yolo_keypoints or --data_format yolo_polygons"):
            objects()
        flags = {"data_format": "yolo_keypoints"}
    assert objects(**flags)["val", "0.jpg"] == [("ant", pytest.approx((30, 20, 40, 60)))]
    with pytest.raises(UserError, match=r"masks|keypoints"):
        unet()


def test_classes_that_may_be_numbered_from_one_are_pointed_out(caplog):
    write_yolo("1 0.5 0.5 0.1 0.1\n2 0.5 0.5 0.2 0.2", names="[ant, bee, wasp]")
    detr()
    assert "Class 0, 'ant', has no objects" in caplog.text
    write_yolo("1 0.5 0.5 0.1 0.1\n3 0.5 0.5 0.2 0.2", names="[ant, bee, wasp]")
    with pytest.raises(UserError, match="numbered from 1"):
        detr()


def test_a_split_of_the_yaml_file_without_labels_is_not_dropped():
    write_yolo()
    shutil.rmtree("labels/val")
    with pytest.raises(UserError, match=r"images/val is the val split.* --ignore_files"):
        detr()
    assert sum(sizes(detr(ignore_files=("images/val",)))) == 3
