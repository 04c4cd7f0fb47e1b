import struct
import zlib

import numpy as np
import pytest
import tensorflow as tf
from PIL import Image, ImageOps

from official.datasets import images, resampling
from official.errors import UserError
from tests.datasets import image_kinds
from tests.datasets.writers import save

RED = Image.new("RGB", (16, 8), "red")
load = tf.function(images.load_rgb, input_signature=[tf.TensorSpec([], tf.string)], autograph=False)


@pytest.mark.parametrize(
    ("mode", "kind"),
    [("RGB", "JPEG"), ("CMYK", "JPEG"), ("RGBA", "PNG"), ("P", "PNG"), ("RGB", "WEBP")],
)
def test_red_is_red_in_any_mode_under_any_name(tmp_path, mode, kind):
    pixels = load(str(save(tmp_path / "é x.JPG", RED.convert(mode), format=kind))).numpy()
    assert pixels.shape == (8, 16, 3)
    assert np.abs(pixels.astype(int) - (255, 0, 0)).max() <= 3


@pytest.mark.parametrize("name", ["deep.png", "deep.tif"])
def test_sixteen_bits_keep_their_range(tmp_path, name):
    path = save(tmp_path / name, np.uint16([[0, 300, 32896, 65535]]))
    assert images.read(path).ravel().tolist() == [0, 300, 32896, 65535]
    assert load(str(path))[0].numpy().tolist() == [[v] * 3 for v in (0, 1, 128, 255)]


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_exif_orientation_is_applied(tmp_path, name):
    stored = np.zeros((20, 60), np.uint8)
    stored[:, :30] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(tmp_path / name, stored, exif=exif)
    pixels = load(str(path)).numpy()
    assert pixels.shape == (60, 20, 3)
    assert (pixels[:25].min() > 240, pixels[35:].max() < 15) == (True, True)
    with images.opened(path) as image:
        assert images.upright_size(image) == (60, 20)


@pytest.mark.parametrize("name", ["a.jpg", "a.png"])
@pytest.mark.parametrize("kept", [0, 0.1, 0.9])
def test_an_empty_or_cut_file_is_named(tmp_path, name, kept):
    path = save(tmp_path / name, np.random.RandomState(0).randint(0, 256, (64, 64, 3), np.uint8))
    path.write_bytes(path.read_bytes()[: int(kept * path.stat().st_size)])
    with pytest.raises(UserError, match=name):
        images.load_rgb(tf.constant(str(path)))


@pytest.mark.parametrize("side", [10_001, 60_000])
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    content = bytearray(save(tmp_path / "a.png", RED).read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    with pytest.raises(UserError, match="limit of 100,000,000 pixels"):
        images.read("a.png", content=bytes(content))


@pytest.mark.parametrize(
    ("method", "theirs"), [("bicubic", Image.BICUBIC), ("bilinear", Image.BILINEAR)]
)
@pytest.mark.parametrize("size", [(23, 31), (90, 70), (50, 7)])
def test_resizing_is_pillows(method, theirs, size):
    pixels = np.random.RandomState(0).randint(0, 256, (50, 60, 3), np.uint8)
    expected = np.asarray(Image.fromarray(pixels).resize(size[::-1], theirs), int)
    assert np.array_equal(
        resampling.resize(tf.constant(pixels), tf.constant(size), method), expected
    )


def test_every_kind_of_file_loads_as_a_viewer_shows_it(tmp_path):
    paths = image_kinds.write(tmp_path / "kinds")
    assert len(paths) > 40
    for path in paths:
        with Image.open(path) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I"):
            expected = np.asarray(image)[..., None] / 257
        else:
            rgba = np.asarray(image.convert("RGBA")) / 255
            expected = 255 * (rgba[..., :3] * rgba[..., 3:] + 1 - rgba[..., 3:])  # On white.
        assert np.abs(load(str(path)).numpy() - expected).max() <= 1, path
    upright = [load(str(p)).numpy().astype(int) for p in paths if p.name.startswith("turned")]
    assert all(np.abs(picture - upright[0]).mean() < 8 for picture in upright)
