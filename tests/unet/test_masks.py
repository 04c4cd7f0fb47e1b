"""What the values in masks mean, in every form that tools save them in."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageDraw

from official.datasets.formats import class_list
from official.errors import UserError
from tests.datasets.reading import as_read, unet
from tests.datasets.writers import bands, indexed, read_in_graph, save, write_text

BLACK, RED, GREEN, BLUE = (0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)


def write(*masks, suffix="png", **options):
    for number, mask in enumerate(masks * 2 if len(masks) == 1 else masks):
        save(f"images/{number}.png", np.zeros(np.shape(mask)[:2], np.uint8))
        save(f"masks/{number}.{suffix}", mask, **options)


def names(data):
    return data.facts["class_names"]


def first_row(data, number=0, step=4):
    return as_read(data, "mask")[number][0, ::step].tolist()


def test_a_colour_is_one_class_whatever_each_files_palette():
    write(indexed(bands(0, 1), [BLACK, RED]), indexed(bands(0, 1), [GREEN, BLACK]))
    data = unet()
    assert names(data) == ["#000000", "#00ff00", "#ff0000"]
    assert (first_row(data, 0), first_row(data, 1)) == ([0, 2], [1, 0])


def test_a_shade_is_one_class_with_and_without_a_palette():
    write(indexed(bands(0, 1), [(255, 255, 255), BLACK]), bands(0, 255))
    data = unet()
    assert (names(data), first_row(data, 0), first_row(data, 1)) == (["0", "255"], [1, 0], [0, 1])


def test_a_tables_colours_name_the_classes_of_indexed_masks():
    write(indexed(bands(0, 0, 0, 1), [BLACK, BLUE]), indexed(bands(1, 1, 1, 0), [BLUE, BLACK]))
    write_text("class_dict.csv", "name,r,g,b\nbackground,0,0,0\nroad,255,0,0\ncar,0,0,255\n")
    data = unet()
    assert names(data) == ["background", "road", "car"]
    assert first_row(data, 0) == first_row(data, 1) == [0, 0, 0, 2]


def test_a_table_of_colours_also_names_grey_indices():
    write(bands(0, 2, 1))
    write_text("labelmap.txt", "# label:color_rgb\nsky:0,0,9::\nroad sign:9,0,0::\ncar:0,9,0::\n")
    assert (names(unet()), first_row(unet())) == (["sky", "road sign", "car"], [0, 2, 1])


def test_a_colour_that_the_table_lacks_is_named():
    write(bands(BLACK, RED), bands(BLACK, GREEN))
    write_text("class_dict.csv", "name,r,g,b\nsky,0,0,0\nroad,255,0,0\n")
    with pytest.raises(UserError, match=r"1\.png has the colour #00ff00"):
        unet()


def test_two_names_for_one_colour_are_named():
    write(bands(BLACK, RED))
    write_text("class_dict.csv", "name,r,g,b\nbackground,0,0,0\nroad,255,0,0\nvoid,0,0,0\n")
    with pytest.raises(UserError, match="'background' and 'void' have the same colour"):
        unet()


def discs(colours, resampling, side=64):
    large = Image.new("RGB", (256, 256))
    for corner, colour in zip((8, 132), colours, strict=True):
        ImageDraw.Draw(large).ellipse([corner, corner, corner + 113, corner + 113], colour)
    return np.asarray(large.resize((side, side), resampling))


@pytest.mark.parametrize("resampling", [Image.BOX, Image.BILINEAR, Image.LANCZOS])
@pytest.mark.parametrize(
    ("colours", "num_classes"), [([RED, GREEN], 3), (["white", "white"], 2), ([RED, RED], 2)]
)
def test_smoothed_edges_add_no_class(resampling, colours, num_classes, caplog):
    write(discs(colours, Image.NEAREST), discs(colours, resampling))
    data = unet()
    hard, smooth = as_read(data, "mask")
    assert len(names(data)) == num_classes
    assert "smoothed edges: masks/1.png" in caplog.text
    assert np.mean(smooth == hard) > 0.85
    assert np.mean((smooth != hard) & (smooth != 255)) < 0.01
    assert np.array_equal(read_in_graph(data.eval)[0]["mask"], smooth)


def test_a_thin_class_survives_beside_smoothed_edges():
    mask = discs([RED, GREEN], Image.BOX).copy()
    mask[2] = BLUE
    write(mask)
    assert names(unet()) == ["#000000", "#0000ff", "#00ff00", "#ff0000"]


def test_thin_classes_among_indices_are_not_taken_for_edges():
    mask = bands(0, 9, 255, width=8)
    mask[:8, 0] = range(1, 9)
    write(mask)
    assert np.array_equal(as_read(unet(), "mask")[0], mask)


@pytest.mark.parametrize("values", [(BLACK, RED, GREEN, BLUE), (0, 85, 170, 255)])
def test_jpeg_masks_of_several_classes_need_their_number(values):
    write(bands(*values, width=64, height=64), suffix="jpg", quality=95)
    with pytest.raises(UserError, match=r"0\.jpg is a JPEG.* --num_classes 4"):
        unet()
    counts = np.bincount(as_read(unet(num_classes=4), "mask")[0].ravel())
    assert counts[:4] == pytest.approx([64 * 64] * 4, rel=0.05)


def test_a_table_settles_the_colours_of_jpeg_masks():
    write(bands(BLUE, BLACK, RED, width=32), suffix="jpg")
    write_text("class_dict.csv", "name,r,g,b\nsky,0,0,0\nroad,255,0,0\ncar,0,0,255\n")
    assert as_read(unet(), "mask")[0][0, 16::32].tolist() == [2, 0, 1]


@pytest.mark.parametrize("colour", ["white", RED])
def test_jpeg_masks_of_two_colours_are_read(colour):
    drawn = discs([colour, colour], Image.NEAREST, side=256)
    write(drawn, suffix="jpg")
    assert np.mean(as_read(unet(), "mask")[0] == (drawn[..., 0] > 0)) > 0.98


def numbered(count, first=1, dtype=np.uint8):
    """A mask with that many squares, each of another value."""
    cells = np.zeros(100, dtype)
    cells[:count] = range(first, first + count)
    return np.kron(cells.reshape(10, 10), np.pad(np.ones([3, 3], dtype), (0, 1)))


@pytest.mark.parametrize(
    "masks",
    [
        [numbered(count) for count in (5, 12, 30, 60)],
        [numbered(count) for count in (2, 3, 6)],
        [numbered(20, first, np.uint16) for first in (1000, 2000)],
        [np.random.RandomState(0).randint(0, 256, (61, 3), np.uint8)[numbered(60)]] * 2,
    ],
    ids=["many", "few", "sparse", "colours"],
)
def test_numbered_objects_are_recognised_and_can_be_merged(masks):
    write(*masks)
    with pytest.raises(UserError, match=r"number objects .* --num_classes 2"):
        unet()
    data = unet(num_classes=2)
    is_object = np.atleast_3d(masks[-1] != masks[-1][3, 3]).any(axis=-1)
    assert names(data) == ["background", "object"]
    assert np.array_equal(read_in_graph(data.eval)[-1]["mask"], is_object)


def test_the_number_of_classes_overrules_the_look_of_numbered_objects():
    write(*[numbered(count) for count in (5, 12, 60)])
    assert len(names(unet(num_classes=61))) == 61


@pytest.mark.parametrize("width", [1, 4])
def test_too_many_classes_are_refused_for_that_reason(width):
    write(bands(*range(300), dtype=np.uint16, width=width))
    with pytest.raises(UserError, match="300 classes, and the limit is 255"):
        unet()


def test_a_npy_volume_is_refused_for_that_reason():
    for folder in ("images", "masks"):
        Path(folder).mkdir()
        np.save(f"{folder}/a.npy", np.stack([bands(0, 1)] * 5))
    with pytest.raises(UserError, match=r"shape \(5, 16, 8\).* Save a volume as a TIFF stack"):
        unet()


def test_labels_from_one():
    write(bands(0, 1, 2, 3))
    write_text("classes.txt", "wall\nsky\nfloor\n")
    with pytest.raises(UserError, match=r"--ignore_label 0.* first in the list"):
        unet()
    data = unet(ignore_label=0)
    assert (names(data), first_row(data)) == (["wall", "sky", "floor"], [255, 0, 1, 2])


def test_few_of_many_labels_are_pointed_out(caplog):
    write(bands(0, 7, 26))
    assert len(names(unet())) == 27
    assert "give --num_classes 3" in caplog.text
    assert first_row(unet(num_classes=3)) == [0, 1, 2]


@pytest.mark.parametrize(
    ("file", "content", "expected", "warning"),
    [
        ("classes.txt", "sky\ncrane\ncrane\n", ["sky", "crane (1)", "crane (2)"], "more than once"),
        ("classes.txt", "# A note\nsky\n#1\n#2\n", ["sky", "#1", "#2"], "taken for a class"),
        ("classes.txt", "2: car\n0: sky\n1: road\n", ["sky", "road", "car"], ""),
        ("classes.txt", "0 euro\n1 euro\n2 euro\n", ["0 euro", "1 euro", "2 euro"], ""),
        ("class_names.txt", "__ignore__\n_background_\na\nb", ["_background_", "a", "b"], ""),
        ("masks/_classes.csv", "Pixel Value, Class\n0, sky\n1, a\n2, b", ["sky", "a", "b"], ""),
        ("label_colors.txt", "0 0 0\tsky\n1 1 1\tred car\n2 2 2 b", ["sky", "red car", "b"], ""),
        ("classes.csv", "sky\nroad\ncar\n", ["sky", "road", "car"], ""),
    ],
)
def test_class_lists(file, content, expected, warning, caplog):
    write(bands(0, 1, 2))
    write_text(file, content)
    data = unet()
    assert [names(data)[label] for label in first_row(data)] == expected
    assert warning in caplog.text


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (bands(BLACK, RED, GREEN), "does not say which class has which"),
        (bands(0, 60, 120, 180), "the label 60"),
    ],
)
def test_a_list_that_cannot_name_the_masks_classes_is_refused(mask, message):
    write(mask)
    write_text("classes.txt", "sky\nroad\ncar\n")
    with pytest.raises(UserError, match=message):
        unet()
    assert len(names(unet(ignore_files=("classes.txt",)))) > 2


def test_a_palette_that_contradicts_the_list_needs_the_flag():
    write(indexed(bands(0, 1, 2), [BLACK, RED, GREEN]))
    write_text("labelmap.txt", "soil:0,0,0\ncrop:0,255,0\nweed:0,0,255\n")
    with pytest.raises(UserError, match=r"palette .* labelmap\.txt.* --num_classes 3"):
        unet()
    data = unet(num_classes=3)
    assert [names(data)[label] for label in first_row(data)] == ["soil", "crop", "weed"]


def test_one_name_is_that_of_the_objects():
    write(bands(0, 255))
    write_text("classes.txt", "polyp\n")
    assert names(unet()) == ["background", "polyp"]


def test_two_lists_that_differ_are_named_with_the_flag():
    write(bands(0, 1))
    write_text("classes.txt", "sky\nroad\n")
    write_text("class_names.txt", "road\nsky\n")
    with pytest.raises(UserError, match=r"class_names\.txt and .*classes\.txt .* --class_list"):
        unet()
    assert names(unet(class_list="classes.txt")) == ["sky", "road"]


def own_palette(labels, colours, random):
    """Has only the colours that the mask uses, in any order."""
    used = random.permutation(np.unique(labels))
    return indexed(np.argsort(used)[np.searchsorted(np.sort(used), labels)], colours[used])


def shades(colours):
    return np.linspace(0, 255, len(colours)).astype(np.uint8)


# Each turns labels into a mask, given colours in ascending order, and names the suffixes for it.
FORMS = {
    "indices": (lambda labels, *_: labels, "png bmp tif gif pgm npy"),
    "16 bits": (lambda labels, *_: np.uint16(labels), "png tif npy"),
    "floats": (lambda labels, *_: np.float32(labels), "tif npy"),
    "64 bits": (lambda labels, *_: np.int64(labels), "tif npy"),
    "grey RGB": (lambda labels, *_: np.dstack([labels] * 3), "png bmp tif"),
    "shades": (lambda labels, colours, _: shades(colours)[labels], "png gif tif webp"),
    "colours": (lambda labels, colours, _: colours[labels], "png bmp tif webp ppm"),
    "RGBA": (lambda labels, colours, _: np.dstack([colours[labels], labels | 255]), "png tif"),
    "one palette": (lambda labels, colours, _: indexed(labels, colours), "png bmp tif"),
    "own palettes": (own_palette, "png gif tif"),
}


@pytest.mark.parametrize(
    ("form", "suffix"), [(form, suffix) for form in FORMS for suffix in FORMS[form][1].split()]
)
def test_random_labels_come_back_from_every_form(form, suffix):
    for seed in range(4):
        random = np.random.RandomState(seed)
        count = random.randint(2, 9)
        colours = np.unique(random.randint(0, 256, (count, 3), np.uint8), axis=0)
        # The first mask has all classes, and the others have some.
        subsets = [np.arange(count), *random.randint(count, size=(3, 3))]
        blocks = [random.permutation(np.resize(subset, 36)).reshape(6, 6) for subset in subsets]
        side = random.randint(1, 5)
        all_labels = [np.kron(block, np.ones([side, side])).astype(np.uint8) for block in blocks]

        shutil.rmtree("masks", ignore_errors=True)
        Path("masks").mkdir()
        for number, labels in enumerate(all_labels):
            save(f"images/{number}.png", labels)
            mask, path = FORMS[form][0](labels, colours, random), f"masks/{number}.{suffix}"
            if suffix == "npy":
                np.save(path, mask)
            elif suffix == "tif" and isinstance(mask, np.ndarray):
                tifffile.imwrite(path, mask)
            else:
                save(path, mask, lossless=True)
        data = unet()
        assert len(names(data)) == count
        np.testing.assert_equal(as_read(data, "mask"), all_labels)


@pytest.mark.parametrize(
    "line", ["{name}:{r},{g},{b}::", '"{name}:{r}";"{g}.0";"{b}::"', "{r} {g} {b}\t{name}\tseen"]
)
def test_colour_lists_as_editors_and_spreadsheets_save_them(line):
    lines = [line.format(name=name, r=r, g=2, b=3) for r, name in enumerate(["sky", "cafe\u0301"])]
    write_text("labelmap.txt", "\n;;\n".join(lines))
    listed = class_list.read(Path("labelmap.txt"))
    assert (listed.names, listed.colours) == (["sky", "caf\xe9"], [(0, 2, 3), (1, 2, 3)])
    write_text("labelmap.txt", "\n".join([*lines, "road"]))
    with pytest.raises(UserError, match=r"'road' in labelmap\.txt needs a colour"):
        class_list.read(Path("labelmap.txt"))


@pytest.mark.parametrize("flags", [{}, {"num_classes": 3}])
def test_a_lists_values_decide_with_and_without_the_number_of_classes(flags):
    write(bands(0, 100, 255, 255))
    write_text("classes.txt", "255 background\n100 cup\n0 disc\n")
    data = unet(**flags)
    assert (names(data), first_row(data)) == (["background", "cup", "disc"], [2, 1, 0, 0])


def test_colours_that_were_saved_in_grey_keep_their_names():
    write(Image.fromarray(bands(BLACK, RED, GREEN, BLUE)).convert("L"))
    write_text("labelmap.txt", "soil:0,0,0\ncrop:0,255,0\nweed:255,0,0\nstone:0,0,255\n")
    data = unet()
    assert [names(data)[label] for label in first_row(data)] == ["soil", "weed", "crop", "stone"]


def test_shades_that_a_table_of_colours_cannot_name_need_the_flag():
    write(bands(0, 128, 255, 0))
    write_text("labelmap.txt", "soil:0,0,0\ncrop:0,255,0\nweed:255,0,0\n")
    with pytest.raises(UserError, match="from dark to light, give --num_classes 3"):
        unet()
    assert names(unet(num_classes=3)) == ["soil", "crop", "weed"]


def test_a_few_numbered_objects_need_the_flag():
    write(bands(0, 1, 0, 0), bands(0, 1, 2, 0), bands(0, 1, 2, 3))
    with pytest.raises(UserError, match="seem to number objects"):
        unet()
    assert first_row(unet(num_classes=4), 2) == [0, 1, 2, 3]
    assert first_row(unet(num_classes=2), 2) == [0, 1, 1, 1]


@pytest.mark.parametrize("flags", [{}, {"ignore_label": -1}])
def test_minus_one_is_void(flags):
    write(bands(-1, 0, 1, 2, dtype=np.int32), suffix="tif")
    data = unet(**flags)
    assert (names(data), first_row(data)) == (["0", "1", "2"], [255, 0, 1, 2])
