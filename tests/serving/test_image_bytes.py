"""A SavedModel decodes a file as prediction does, or refuses it."""

import io
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, PngImagePlugin

from official.datasets import images
from official.datasets.formats import pixel_range

PIXELS = np.random.RandomState(0).randint(0, 256, (9, 14, 3), np.uint8)
DEEP = np.random.RandomState(0).randint(0, 4096, (9, 14, 3), np.uint16)


def saved(image, form, orientation=None, **options):
    if orientation:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    content = io.BytesIO()
    image.save(content, form, **options)
    return content.getvalue()


def with_text(key, text, **options):
    info = PngImagePlugin.PngInfo()
    info.add_itxt(key, text, **options)
    return saved(Image.fromarray(PIXELS), "PNG", pnginfo=info)


def decoded(content, scale=None):
    graph = tf.function(lambda content: images.decode_without_python(content, scale))
    return graph(tf.constant(content)).numpy()


RGB, XMP = Image.fromarray(PIXELS), '<x tiff:Orientation="6"/>'
TAKEN = {
    **{f"PNG turned {turn}": saved(RGB, "PNG", turn) for turn in range(1, 9)},
    "PNG turned by XMP": with_text("XML:com.adobe.xmp", XMP),
    "clear palette entry": saved(RGB.quantize(4), "PNG", transparency=1),
    "clear colour": saved(RGB, "PNG", transparency=tuple(PIXELS[0, 0].tolist())),
    "clear grey": saved(RGB.getchannel(0), "PNG", transparency=int(PIXELS[0, 0, 0])),
    "one bit": saved(RGB.convert("1"), "PNG"),
    "BMP": saved(RGB, "BMP"),
    "12 bits, grey and turned": saved(Image.fromarray(DEEP[..., 0]), "PNG", 6),
    "12 bits, RGB": imagecodecs.png_encode(DEEP),
}
REFUSED = {
    "WebP": saved(RGB, "WEBP", 6),
    "GIF": saved(RGB, "GIF"),
    "CMYK": saved(RGB.convert("CMYK"), "JPEG"),
    "compressed XMP": with_text("XML:com.adobe.xmp", XMP, zip=True),
    "16 bits without a scale": imagecodecs.png_encode(DEEP),
    "one bit with a clear colour": saved(RGB.convert("1"), "PNG", transparency=0),
    "cut short": saved(RGB, "PNG")[:-20],
    "too large": saved(Image.new("1", (10_001, 10_000)), "PNG"),
    "empty": b"",
}


@pytest.mark.parametrize("name", TAKEN)
def test_a_file_comes_out_as_prediction_reads_it(name):
    Path("file").write_bytes(TAKEN[name])
    expected = pixel_range.read_rgb("file", [100, 4095])
    np.testing.assert_array_equal(decoded(TAKEN[name], [100, 4095]), expected)


@pytest.mark.parametrize("name", REFUSED)
def test_any_other_file_is_refused(name):
    with pytest.raises(tf.errors.InvalidArgumentError, match="Decode it yourself"):
        decoded(REFUSED[name])
