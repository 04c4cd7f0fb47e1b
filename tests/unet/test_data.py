import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile
from PIL import Image

from official.datasets.formats import mask_survey, masks, page_pairs, pages, paired_files
from official.errors import UserError
from official.unet import data
from official.unet.settings import UNetSettings
from tests.datasets.writers import python_calls, read_in_graph, save

IMAGE = np.arange(8, dtype=np.uint8).reshape(2, 4)
MASK = np.uint8([[0, 1, 1, 0], [0, 0, 1, 1]])


def load(folder=".", **flags):
    return data.load(UNetSettings.create({"data_dir": str(folder), **flags}), None)


def held_out(found, index=0):
    return {k: v.numpy() for k, v in found.eval.example(tf.constant(index, tf.int64), None).items()}


def write(mask=MASK, image=IMAGE, ending="png", **options):
    for name in "ab":
        save(Path(f"images/{name}.png"), image)
        save(Path(f"masks/{name}.{ending}"), mask, **options)


def with_palette(values):
    image = Image.fromarray(np.uint8(values))
    image.putpalette(np.random.RandomState(0).bytes(768))
    return image


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{split}/images/{name}.png", "{split}/masks/{name}.png"),
        ("data/{split}/Imgs/{name}.BMP", "data/{split}/Labels/{name}_mask.gif"),
        ("images/{split}/city/{name}.png", "annotations/{split}/city/{name}.png"),
        ("{split}/{name}.png", "{split}annot/{name}.png"),
        ("{split}/{name}.png", "{split}_labels/{name}_L.png"),
        ("{split}_images/img_{name}.png", "{split}_masks/mask_{name}.png"),
        ("{split}/{name}_sat.tif", "{split}/{name}_mask.tif"),
    ],
)
def test_usual_layouts_read_alike(image, mask):
    for split, name in (("train", "1"), ("train", "é 2"), ("val", "3")):
        save(Path(image.format(split=split, name=name)), IMAGE)
        path = save(Path(mask.format(split=split, name=name)), MASK)
        (path.parent / f"._{path.name}").write_text("litter")
    found = load()
    assert (len(found.train), len(found.eval)) == (2, 1)
    assert np.array_equal(held_out(found)["image"][..., 0], IMAGE)
    assert np.array_equal(held_out(found)["mask"], MASK)


def test_voc_lists_choose_the_split():
    for name in "abcd":
        save(Path(f"VOC2012/JPEGImages/{name}.jpg"), IMAGE)
    for name in "abc":
        save(Path(f"VOC2012/SegmentationClass/{name}.png"), with_palette(MASK))
    lists = Path("VOC2012/ImageSets/Segmentation")
    lists.mkdir(parents=True)
    (lists / "train.txt").write_text("b\r\nc\r\n", "utf-8-sig")
    (lists / "val.txt").write_text("a")
    assert (len(load().train), Path(load().eval.name(0)).name) == (2, "a.jpg")


def test_a_stack_holds_out_its_last_pages_and_keeps_16_bits():
    stack = np.uint16([IMAGE + 1000 * np.uint16(page) for page in range(10)])
    tifffile.imwrite("train-volume.tif", stack, photometric="minisblack")
    tifffile.imwrite("train-labels.tif", np.uint8([MASK * 255] * 10), photometric="minisblack")
    tifffile.imwrite("test-volume.tif", stack, photometric="minisblack")
    found = load()
    assert (len(found.train), len(found.eval)) == (8, 2)
    assert np.array_equal(held_out(found, 1)["image"][..., 0], stack[9])


@pytest.mark.parametrize("ending", ["tif", "npy"])
def test_any_channel_count(ending):
    write()
    image = np.random.RandomState(0).randint(0, 65536, (2, 4, 5), np.uint16)
    for path in Path("images").iterdir():
        path.unlink()
        if ending == "npy":
            np.save(path.with_suffix(".npy"), image)
        else:
            tifffile.imwrite(
                path.with_suffix(".tif"), image, photometric="minisblack", planarconfig="contig"
            )
    assert np.array_equal(held_out(load())["image"], image)


@pytest.mark.parametrize(
    ("mask", "flags", "classes", "labels"),
    [
        (with_palette([[0, 1, 15, 255]]), {}, 16, [0, 1, 15, 255]),
        (np.uint8([[0, 255, 255, 0]]), {}, 2, [0, 1, 1, 0]),
        (np.array([[False, True, True, False]]), {}, 2, [0, 1, 1, 0]),
        (np.uint8([[0, 128, 255, 0]]), {}, 3, [0, 1, 2, 0]),
        (np.uint8([[0, 128, 255, 0]]), {"num_classes": 3}, 3, [0, 1, 2, 0]),
        (np.uint8([[0, 255, 255, 0]]), {"ignore_label": -1}, 2, [0, 1, 1, 0]),
        (np.uint16([[0, 1, 2, 2]]), {}, 3, [0, 1, 2, 2]),
        (np.uint8([[0, 1, 2, 3]]), {"ignore_label": 3}, 3, [0, 1, 2, 255]),
        (np.uint8([[0, 1, 2, 2]])[..., None].repeat(3, 2), {}, 3, [0, 1, 2, 2]),
        (np.uint8([[[0, 0, 0], [255, 0, 0], [0, 9, 0], [224, 224, 192]]]), {}, 3, [0, 2, 1, 255]),
    ],
)
def test_kinds_of_mask(mask, flags, classes, labels):
    write(mask, IMAGE[:1])
    found = load(**flags)
    assert f"{classes} classes" in found.description
    assert held_out(found)["mask"].tolist() == [labels]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("class_dict.csv", "name,r,g,b\r\nroad,255,0,0\r\nsky, 0, 0, 9\r\n"),
        ("class_dict.csv", "Classes\n\nB;G;R;Name;Note\n0;0;255.0;road;x\n9;0;0;sky;\n;;;;\n"),
        ("labelmap.txt", "# label:color_rgb:parts:actions\nroad:255,0,0::\nsky:0,0,9::\n"),
    ],
)
def test_a_colour_table_names_and_orders_the_classes(name, content):
    write(np.uint8([[[255, 0, 0], [0, 0, 9]] * 2] * 2))
    Path(name).write_text(content)
    assert load().facts["class_names"] == ["road", "sky"]
    assert held_out(load())["mask"][0].tolist() == [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("path", "pixels", "message"),
    [
        ("images/c.png", IMAGE, r"c\.png has no mask"),
        ("masks/c.png", MASK, r"c\.png has no image"),
        ("masks/b.png", MASK[:1], r"b\.png is 4 x 2, but its mask .*b\.png is 4 x 1"),
        ("masks/b.png", MASK * 7, r"b\.png has the label 7"),
    ],
)
def test_faults_are_named(path, pixels, message):
    write()
    save(Path(path), pixels)
    with pytest.raises(UserError, match=message):
        load(num_classes=2)


def test_vocs_folders_without_its_lists_hold_a_part_out():
    for name in "abcd":
        save(f"JPEGImages/{name}.jpg", IMAGE)
        save(f"SegmentationClass/{name}.png", with_palette([[0, 1, 20, 255]] * 2))
    found = load()
    assert (len(found.train), len(found.eval), len(found.facts["class_names"])) == (3, 1, 21)


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (np.arange(256).reshape(2, 128), np.zeros((2, 128)), "smoothed or resized"),
        (MASK, MASK * 255, "with 1, and others with 255"),
        (MASK * 0, MASK * 0, "hold only 0"),
    ],
)
def test_masks_whose_meaning_is_unclear_are_refused(first, second, message):
    write(np.uint8(first), np.uint8(first))
    save(Path("masks/b.png"), np.uint8(second))
    with pytest.raises(UserError, match=message):
        load()


def test_float_masks_are_labels_in_every_file():
    write()
    for name, mask in (("a", MASK * 2), ("b", MASK)):
        Path(f"masks/{name}.png").unlink()
        np.save(f"masks/{name}.npy", np.float32(mask))
    assert np.array_equal(held_out(load())["mask"], MASK)


def test_the_readers_work_without_the_unet():
    write()
    Path("classes.txt").write_text("sky\nroad\n")
    dataset = paired_files.find(Path("."))
    facts = mask_survey.survey(dataset).as_facts()
    assert facts == {
        "class_pixels": [8, 8],
        "class_names": ["sky", "road"],
        "coding": {"values": [0, 1], "ignored": 255},
        "channels": 1,
        "dtype": "uint8",
        "mean": [3.5],
        "std": [2.29],
    }
    source = paired_files.PairedFiles(dataset.splits["train"], facts, Path("."))
    assert (len(source), source.peek(1)["mask"].numpy().tolist()) == (2, MASK.tolist())


RGB = np.random.RandomState(0).randint(0, 256, (2, 4, 3), np.uint8)
COLOURS = np.uint8([[9, 0, 0], [0, 9, 0], [0, 0, 9]])
LABELS = np.uint8([[0, 1, 2, 1], [2, 2, 0, 1]])


def paletted(colours):
    image = Image.fromarray(LABELS)
    image.putpalette(np.uint8(colours).tobytes())
    return image


def pairs_and_source():
    dataset = paired_files.find(Path("."))
    pairs, facts = dataset.splits["train"], mask_survey.survey(dataset).as_facts()
    return pairs, facts, paired_files.PairedFiles(pairs, facts, Path("."))


# Each is the images and the masks of a data set.
USUAL_PAIRS = {
    "grey": ([IMAGE], [LABELS, np.where(MASK, LABELS, np.uint8(255))]),
    "grey beside colour": ([IMAGE, RGB, np.dstack([RGB, IMAGE * 30])], [LABELS]),
    "grey with alpha": ([np.dstack([IMAGE, IMAGE * 30])], [np.dstack([LABELS, IMAGE])]),
    "16 bits": ([IMAGE * np.uint16(9000)], [LABELS.astype(np.uint16)]),
    "one bit": ([IMAGE > 3], [MASK > 0]),
    "indices that share a colour": ([RGB], [paletted([[5, 5, 5]] * 3), with_palette(LABELS)]),
    "greys as RGB": ([RGB], [LABELS[..., None].repeat(3, 2)]),
    "colours in any mode": ([RGB], [COLOURS[LABELS], paletted(COLOURS[::-1]), MASK * 7]),
}


@pytest.mark.parametrize("name", USUAL_PAIRS)
def test_png_pairs_need_no_python_and_equal_pillows(name):
    for number, contents in enumerate(itertools.product(*USUAL_PAIRS[name])):
        for folder, content in zip(("images", "masks"), contents, strict=True):
            save(Path(f"{folder}/{number}.png"), content)
    pairs, facts, source = pairs_and_source()
    with python_calls() as calls:
        examples = read_in_graph(source)
    assert not calls
    for pair, example in zip(pairs, examples, strict=True):
        pixels, mask = page_pairs.read(pair, [])
        image = pages.convert(pixels, channels=facts["channels"], dtype=facts["dtype"], page=None)
        labels = masks.Coding(**facts["coding"]).decode(mask, pair.mask)
        np.testing.assert_array_equal(example["image"], image, strict=True)
        np.testing.assert_array_equal(example["mask"], labels, strict=True)


def test_a_jpeg_with_a_transparent_palette_mask_needs_no_python():
    path = save(Path("images/a.jpg"), RGB)
    save(Path("masks/a.png"), paletted(COLOURS), transparency=0)
    with python_calls() as calls:
        [example] = read_in_graph(pairs_and_source()[-1])
    assert not calls
    np.testing.assert_equal(example, {"image": np.asarray(Image.open(path)), "mask": LABELS})


def test_the_cache_keeps_what_fits(monkeypatch):
    monkeypatch.setattr(paired_files, "_CACHE_BYTES", IMAGE.nbytes + MASK.nbytes)
    write(ending="tif")
    with python_calls() as calls:
        examples = read_in_graph(pairs_and_source()[-1], ids=[0, 1, 0, 0, 1])
    assert len(calls) == 3  # Pair 0 once, and pair 1 twice.
    np.testing.assert_equal(examples, [{"image": IMAGE[..., None], "mask": MASK}] * 5)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: save(path, MASK * 7), r"b\.png has the label 7"),
        (lambda path: save(path, MASK[:1]), r"its mask .*b\.png is 4 x 1"),
        (lambda path: path.write_bytes(path.read_bytes()[:45]), r"b\.png cannot be read"),
        (Path.unlink, r"masks/b\.png cannot be read"),
    ],
)
def test_a_mask_that_goes_bad_after_the_survey_is_named(damage, message):
    write()
    source = pairs_and_source()[-1]
    damage(Path("masks/b.png"))
    with pytest.raises(UserError, match=message):
        source.peek(1)


def test_a_tiff_cut_anywhere_is_named():
    tifffile.imwrite("a.tif", np.ones((9, 9, 3), np.uint16), photometric="rgb", compression="zlib")
    whole = Path("a.tif").read_bytes()
    for length in range(0, len(whole) - 1, 3):
        Path("a.tif").write_bytes(whole[:length])
        with pytest.raises(UserError, match=r"a\.tif"):
            pages.read(*pages.list_pages("a.tif"))
