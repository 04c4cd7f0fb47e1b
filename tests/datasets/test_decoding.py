"""TensorFlow's decoders give Pillow's pixels, and the usual files never reach Python."""

import io
import struct
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageOps, PngImagePlugin

from official.datasets import cropping, images, jpeg_headers, pipeline, resampling, screening
from official.datasets.formats import class_splits
from official.datasets.windows import Window
from official.errors import UserError
from tests.datasets import image_kinds
from tests.datasets.writers import python_calls
from tests.reference import photographs

NOISE = np.random.RandomState(0).randint(0, 256, (45, 70, 4), np.uint8)
CONTENT = tf.TensorSpec([], tf.string)
PAIR = tf.TensorSpec([2], tf.int32)
XMP = b'<x:xmpmeta><rdf:Description\n tiff:Orientation="%d"/>\xff</x:xmpmeta>'


def graph(*signature):
    return tf.function(input_signature=signature, autograph=False)


@graph(CONTENT)
def decode(content):
    return images.decode_rgb(content, tf.constant("a"))


@graph(CONTENT, PAIR, PAIR)
def crop(content, corner, size):
    return cropping.Encoded(content, tf.constant("a")).crop(Window(corner, size))


@graph(CONTENT, PAIR, PAIR, PAIR)
def decoder_output(content, corner, size, new_size):
    """What `resized_crop` hands to the resizing, turned upright."""
    image = cropping.Encoded(content, tf.constant("a"))
    return image.resized_crop(Window(corner, size), new_size, lambda pixels, _: pixels)


def encode(image=NOISE[..., :3], format="JPEG", **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(
        file, format, **options
    )
    return file.getvalue()


def exif_block(orientation, order="<", kind=3, gap=0):
    """A directory in which another tag holds the bytes of an orientation entry's start."""
    value = struct.pack(order + ("H2x" if kind == 3 else "I"), orientation)
    entries = [
        struct.pack(order + "HHIHH", 0x0102, 3, 2, 0x0112, 3),
        struct.pack(order + "HHI", 0x0112, kind, 1) + value,
    ]
    header = (b"II" if order == "<" else b"MM") + struct.pack(order + "HI", 42, 8 + gap)
    directory = struct.pack(order + "H", len(entries)) + b"".join(entries) + bytes(4)
    return b"Exif\0\0" + header + bytes(gap) + directory


def segment(marker, payload):
    return struct.pack(">HH", marker, len(payload) + 2) + payload


def after_start(content, inserted):
    return content[:2] + inserted + content[2:]


def shown(content):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB"))


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_in_both_byte_orders(orientation, order):
    content = encode(exif=exif_block(orientation, order, gap=orientation * 41))
    with python_calls() as calls:
        pixels = decode(content)
    assert not calls
    assert pixels.shape == ((70, 45, 3) if 5 <= orientation <= 8 else (45, 70, 3))
    np.testing.assert_array_equal(pixels, shown(content))


def exif_without_orientation():
    exif = Image.Exif()
    exif[0x010F] = "A camera"
    return exif


TURNED = encode(exif=exif_block(6))
USUAL_JPEGS = {
    "bare": encode(),
    "grey": encode(NOISE[..., 0], exif=exif_block(8)),
    "progressive": encode(progressive=True, exif=exif_block(5)),
    "no orientation": encode(exif=exif_without_orientation()),
    "XMP": encode(xmp=XMP % 6),
    "XMP where EXIF is silent": encode(xmp=XMP % 3, exif=exif_without_orientation()),
    "EXIF over XMP": encode(xmp=XMP % 6, exif=exif_block(1)),
    "EXIF before JFIF": after_start(encode(), segment(0xFFE1, exif_block(7, ">"))),
    "EXIF after 190 kB": after_start(TURNED, 3 * segment(0xFFE2, bytes(65_000))),
    "a turned thumbnail": after_start(encode(), segment(0xFFED, TURNED)),
    "a phone's trailer": TURNED + b"SEFT",
}
UNUSUAL_JPEGS = {
    "CMYK": encode(Image.fromarray(NOISE[..., :3]).convert("CMYK"), exif=exif_block(6)),
    "a long as orientation": encode(exif=exif_block(6, ">", kind=4)),
    "cut-off EXIF": encode(exif=exif_block(6)[:-10]),
    "fill bytes": TURNED[:20] + b"\xff" + TURNED[20:],
    "EXIF among the tables": encode().replace(
        b"\xff\xc0", segment(0xFFE1, exif_block(6)) + b"\xff\xc0", 1
    ),
}


@pytest.mark.filterwarnings("ignore:.*EXIF")
@pytest.mark.parametrize("name", USUAL_JPEGS | UNUSUAL_JPEGS)
def test_only_unusual_jpegs_reach_python(name):
    content = (USUAL_JPEGS | UNUSUAL_JPEGS)[name]
    with python_calls() as calls:
        pixels = decode(content)
    assert bool(calls) == (name in UNUSUAL_JPEGS)
    np.testing.assert_array_equal(pixels, shown(content))


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=60)
@given(st.integers(0, len(exif_block(6)) - 6), st.sampled_from("<>"))
def test_exif_that_is_cut_anywhere_gives_what_pillow_gives(length, order):
    content = encode(exif=exif_block(6, order)[: 6 + length])
    try:
        expected = images.read_rgb("a", content)
    except UserError:
        with pytest.raises(tf.errors.OpError, match="a cannot be read"):
            decode(content)
    else:
        np.testing.assert_array_equal(decode(content), expected)


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGB", "RGBA"])
def test_usual_pngs_need_no_python(mode):
    image = Image.fromarray(NOISE if "A" in mode else NOISE[..., :3]).convert(mode)
    content = encode(image, "PNG")
    with python_calls() as calls:
        pixels = decode(content)
    assert not calls
    np.testing.assert_array_equal(pixels, images.read_rgb("a", content))


def test_every_shade_at_every_opacity_is_blended_as_pillow_does():
    content = encode(np.uint8(np.stack(np.mgrid[:256, :256], axis=-1)), "PNG")
    np.testing.assert_array_equal(decode(content), images.read_rgb("a", content))


def xmp_chunk(compressed):
    text = PngImagePlugin.PngInfo()
    text.add_itxt("XML:com.adobe.xmp", '<a tiff:Orientation="6"/>', zip=compressed)
    return {"pnginfo": text}


@pytest.mark.parametrize(
    "options", [{"exif": exif_block(6)}, xmp_chunk(False), xmp_chunk(True), {"transparency": 7}]
)
def test_a_png_that_needs_pillow_gets_it(options):
    content = encode(NOISE[..., 0], "PNG", **options)
    expected = images.read_rgb("a", content)
    assert not np.array_equal(expected[..., 0], NOISE[..., 0])
    np.testing.assert_array_equal(decode(content), expected)


def test_photographs_and_every_kind_of_file_give_exactly_pillows_pixels(tmp_path):
    paths, photos = image_kinds.write(tmp_path / "kinds"), photographs.JPEGS
    for path in paths + photos:
        with python_calls() as calls:
            pixels = decode(path.read_bytes())
        assert not (calls and (path in photos or path.name.startswith("turned"))), path
        np.testing.assert_array_equal(pixels, images.read_rgb(path), err_msg=str(path))


@st.composite
def windows(draw, height, width):
    top, left = draw(st.integers(0, height - 1)), draw(st.integers(0, width - 1))
    size = draw(st.integers(1, height - top)), draw(st.integers(1, width - left))
    return (top, left), size


def cut(pixels, corner, size):
    return pixels[corner[0] : corner[0] + size[0], corner[1] : corner[1] + size[1]]


@settings(max_examples=200)
@given(st.data(), st.integers(1, 8), st.sampled_from([0, 1, 2]), st.booleans())
def test_a_crop_is_exactly_that_part_of_the_whole(data, orientation, subsampling, progressive):
    content = encode(exif=exif_block(orientation), subsampling=subsampling, progressive=progressive)
    whole = shown(content)
    corner, size = data.draw(windows(*whole.shape[:2]))
    np.testing.assert_array_equal(crop(content, corner, size), cut(whole, corner, size))


RAMPS = np.uint8(np.stack([*np.mgrid[:203, :251], np.zeros((203, 251))], axis=-1))


@settings(max_examples=150)
@given(st.data(), st.integers(1, 8), st.integers(1, 20))
def test_a_large_window_is_decoded_smaller_but_never_too_small(data, orientation, shrinkage):
    """Red is the stored row and green the stored column, so the pixels tell where they are from."""
    content = encode(RAMPS, exif=exif_block(orientation), quality=100, subsampling=0)
    whole = shown(content)
    corner, size = data.draw(windows(*whole.shape[:2]))
    new_size = np.maximum(np.array(size) // shrinkage, 1)
    ratio = max(r for r in (1, 2, 4, 8) if all(new_size * r <= size))

    pixels = decoder_output(content, corner, size, np.int32(new_size)).numpy().astype(int)
    assert all(pixels.shape[:2] >= new_size)
    assert np.abs(pixels.shape[:2] - np.array(size) / ratio).max() < 1
    expected = cut(whole, corner, size)
    for y, x in ((0, 0), (0, -1), (-1, 0), (-1, -1)):
        assert np.abs(pixels[y, x] - expected[y, x]).max() <= ratio + 4


@pytest.fixture(scope="module", params=["bilinear", "bicubic"])
def resizers(request):
    """Pillow's filter, and a graph that resizes a batch and takes a window of it."""

    @graph(tf.TensorSpec([None] * 4, tf.uint8), PAIR, PAIR, PAIR)
    def resize(batch, new_size, corner, size):
        image, window = cropping.Decoded(batch), Window(corner, size)
        part = resampling.resize_window(image.crop, image.size, new_size, window, request.param)
        return resampling.resize(batch, new_size, request.param), part

    return Image.Resampling[request.param.upper()], resize


SIZES = st.tuples(st.integers(1, 90), st.integers(1, 90))


@settings(max_examples=120)
@given(data=st.data(), old=SIZES, new=SIZES, count=st.integers(1, 3))
def test_any_resizing_and_any_window_of_it_is_pillows(resizers, data, old, new, count):
    method, resize = resizers
    batch = np.random.RandomState(0).randint(0, 256, (count, *old, 3), np.uint8)
    corner, size = data.draw(windows(*new))
    for pixels, whole, part in zip(batch, *resize(batch, new, corner, size), strict=True):
        width_first = Image.fromarray(pixels).resize((new[1], old[0]), method)
        expected = np.asarray(width_first.resize(new[::-1], method))
        np.testing.assert_array_equal(whole, expected)
        np.testing.assert_array_equal(part, cut(expected, corner, size))


def top_left_pixels(paths):
    def first_pixel(image, fields, key):
        return {"image": image.crop(Window.whole(tf.constant([1, 1]))), **fields}

    files = class_splits.ImageFiles(Path(), paths, np.zeros(len(paths), np.int32))
    return cropping.map_image(files, first_pixel).select(np.arange(len(paths)))


def test_screening_finds_damage_outside_the_crop():
    whole = encode()
    Path("good.jpg").write_bytes(whole)
    Path("bad.jpg").write_bytes(whole[:-200] + b"\xff\xd8" + whole[-200:])  # A second start.
    source = top_left_pixels(["good.jpg", "bad.jpg"])
    assert source.example(tf.constant(1, tf.int64), None)["image"].shape == (1, 1, 3)
    assert screening.unreadable(source, part=0, parts=1, tick=lambda: None) == [1]


@pytest.mark.parametrize(
    "content",
    [
        TURNED[:-300],
        TURNED[:-300] + b"SEFT",
        after_start(encode(), segment(0xFFED, TURNED))[:-300],
        TURNED[:30],
        TURNED.replace(b"\xff\xc0\x00\x11\x08", b"\xff\xc0\x00\x11\x07"),
        encode(format="PNG")[:100] + bytes(100) + encode(format="PNG")[200:],
    ],
    ids=["cut", "cut, trailer", "cut, thumbnail", "cut in EXIF", "bad header", "bad PNG data"],
)
def test_a_damaged_file_gets_pillows_message(content):
    Path("bad.jpg").write_bytes(content)
    with pytest.raises(UserError) as expected:
        images.read_rgb("bad.jpg")
    assert str(pipeline.find_fault(top_left_pixels(["bad.jpg"]), 0)) == str(expected.value)


def test_a_remembered_header_is_that_of_the_files_present_bytes():
    def jpeg_of(orientation):
        tags, file = Image.Exif(), io.BytesIO()
        tags[0x0112] = orientation
        Image.new("RGB", (40_000, 3)).save(file, "JPEG", exif=tags)
        return tf.constant(file.getvalue())

    read = tf.function(jpeg_headers.of)
    for _ in range(2):
        assert read(jpeg_of(1)).size.numpy().tolist() == [3, 40_000]
        assert read(jpeg_of(6)).size.numpy().tolist() == [40_000, 3]
        assert not read(tf.constant(b"no image")).is_plain
