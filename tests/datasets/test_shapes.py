"""Each kind of shape that a tool draws, and images that EXIF turns under their labels."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from official.errors import UserError
from tests.datasets.exports import cvat_document
from tests.datasets.reading import as_read, detr, unet
from tests.datasets.writers import noise, save, write_text


def write(form, *shapes):
    """Two images of 100 pixels a side, with the same shapes."""
    names = [save(f"{number}.png", noise(number, 100)).name for number in range(2)]
    if form == "labelme":
        for name in names:
            entries = [{"label": "ant"} | shape for shape in shapes]
            write_text(f"{name[0]}.json", json.dumps({"shapes": entries, "imagePath": name}))
    elif form == "via":
        regions = [s if "shape_attributes" in s else {"shape_attributes": s} for s in shapes]
        content = {name: {"filename": name, "regions": regions} for name in names}
        write_text("via.json", json.dumps(content))
    else:
        about = 'width="100" height="100"'
        images = [f'<image name="{name}" {about}>{"".join(shapes)}</image>' for name in names]
        write_text("annotations.xml", cvat_document(images))


def boxes(**flags):
    return np.round(as_read(detr(**flags), "boxes")[0], 3).tolist()


def labelled(name, *points, **more):
    return {"shape_type": name, "points": points, **more}


UPRIGHT_ELLIPSE = [40, 20, 60, 80], math.pi * 300


@pytest.mark.parametrize(
    ("form", "shape", "expected"),
    [
        ("labelme", labelled("circle", (50, 50), (62, 66)), ([30, 30, 70, 70], math.pi * 400)),
        ("labelme", labelled("line", (20, 50), (80, 50)), ([20, 45, 80, 55], 600)),
        ("labelme", labelled("linestrip", (20, 20), (80, 20), (80, 60)), ([20, 15, 85, 60], 975)),
        ("labelme", labelled("point", (50, 50)), ([45, 45, 55, 55], math.pi * 25)),
        ("via", {"name": "circle", "cx": 50, "cy": 50, "r": 20}, ([30, 30, 70, 70], math.pi * 400)),
        (
            "via",
            {"name": "ellipse", "cx": 50, "cy": 50, "rx": 30, "ry": 10, "theta": math.pi / 2},
            UPRIGHT_ELLIPSE,
        ),
        (
            "cvat",
            '<ellipse label="a" cx="50" cy="50" rx="30" ry="10" rotation="90"/>',
            UPRIGHT_ELLIPSE,
        ),
        (
            "cvat",
            '<box label="a" xtl="20" ytl="45" xbr="80" ybr="55" rotation="90"/>',
            ([45, 20, 55, 80], 600),
        ),
        (
            "cvat",
            '<mask label="a" rle="1, 2, 3, 2" left="5" top="7" width="4" height="2"/>',
            ([6, 7, 9, 9], 4),
        ),
    ],
)
def test_a_shape_has_its_box_and_its_area(form, shape, expected):
    write(form, shape)
    assert boxes() == [expected[0]]
    assert as_read(unet(), "mask")[0].sum() == pytest.approx(expected[1], rel=0.03)


def test_cvat_turns_clockwise():
    write("cvat", '<box label="a" xtl="20" ytl="45" xbr="80" ybr="55" rotation="45"/>')
    mask = as_read(unet(), "mask")[0]
    assert (mask[65, 65], mask[35, 65]) == (1, 0)


def test_the_parts_of_a_group_are_one_object():
    parts = [labelled("rectangle", (x, 10), (x + 10, 20), group_id=1) for x in (10, 50)]
    write("labelme", *parts, labelled("rectangle", (0, 40), (10, 50)))
    assert boxes() == [[10, 10, 60, 20], [0, 40, 10, 50]]
    assert as_read(unet(), "mask")[0].sum() == 300


def test_what_lies_in_front_wins_and_labelme_may_ignore_pixels():
    def box(name, right, z_order):
        return f'<box label="{name}" xtl="0" ytl="0" xbr="{right}" ybr="9" z_order="{z_order}"/>'

    write("cvat", box("ant", 10, 1), box("bee", 20, 0))
    assert as_read(unet(), "mask")[0][0, 5:30:10].tolist() == [1, 2, 0]

    Path("annotations.xml").unlink()
    rights = {"ant": 30, "__ignore__": 20, "_background_": 10}
    write("labelme", *(labelled("rectangle", (0, 0), (x, 9), label=n) for n, x in rights.items()))
    data = unet()
    assert data.facts["class_names"] == ["background", "ant"]
    assert as_read(data, "mask")[0][0, 5:30:10].tolist() == [0, 255, 1]
    assert detr().facts["class_names"] == ["ant"]


def test_the_attribute_of_vias_classes_is_asked_for_where_two_could_be():
    square = {"name": "rect", "x": 1, "y": 1, "width": 9, "height": 9}
    write("via", square)
    assert detr().facts["class_names"] == ["object"]
    attributes = {"kind": {"ant": True, "bee": False}, "age": "old"}
    write("via", {"shape_attributes": square, "region_attributes": attributes})
    with pytest.raises(UserError, match=r"age or kind\. Give --label_column"):
        detr()
    assert unet(label_column="kind").facts["class_names"] == ["background", "ant"]


@pytest.mark.parametrize(
    ("form", "shape", "message"),
    [
        ("labelme", labelled("cuboid", (1, 1), (5, 5)), "no shape is a 'cuboid'"),
        ("labelme", labelled("polygon", (1, 1), (5, 5)), "fewer than three points"),
        ("via", {"name": "rect", "x": 1}, "it lacks 'y'"),
        ("cvat", '<blob label="a"/>', "no shape is a <blob>"),
        ("cvat", '<mask label="a" rle="1, 9" left="5" top="7" width="4" height="2"/>', "add up"),
    ],
)
def test_a_shape_that_cannot_be_read_is_not_passed_over(form, shape, message):
    write(form, shape)
    with pytest.raises(UserError, match=rf"\.(json|xml) cannot be used, as .*{message}"):
        detr()


def test_weights_refuse_outlines_of_a_class_that_they_lack():
    write("labelme", labelled("rectangle", (0, 0), (9, 9)))
    facts = unet().facts
    write("labelme", labelled("rectangle", (0, 0), (9, 9), label="bee"))
    with pytest.raises(UserError, match="class 'bee', which these weights do not know"):
        unet(known=facts)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("width", [24, 36])
@pytest.mark.parametrize("form", ["coco", "yolo", "labelme", "masks"])
def test_labels_of_the_stored_pixels_never_miss_silently(form, width, orientation, caplog):
    exif = Image.Exif()
    exif[0x0112] = orientation
    for number in range(2):
        save(f"images/{number}.jpg", noise(number, 36)[:24, :width], exif=exif)
        size = {"imageWidth": width, "imageHeight": 24}
        if form == "yolo":
            write_text(f"labels/{number}.txt", "0 0.2 0.2 0.2 0.2")
        elif form == "labelme":
            shapes = [labelled("rectangle", (1, 1), (9, 9), label="ant")]
            write_text(f"images/{number}.json", json.dumps({"shapes": shapes} | size))
        elif form == "masks":
            save(f"masks/{number}.png", np.uint8(np.tri(24, width)))
    if form == "coco":
        images = [{"id": n, "file_name": f"{n}.jpg", "width": width, "height": 24} for n in (0, 1)]
        annotations = [{"image_id": 0, "category_id": 1, "bbox": [1, 1, 8, 8]}]
        write_text("coco.json", json.dumps({"images": images, "annotations": annotations}))

    try:
        (detr if form in ("coco", "yolo") else unet)()
        said = caplog.text
    except UserError as error:
        said = str(error)
        assert orientation > 4 and width != 24
    assert ("EXIF" in said) == (orientation != 1)
