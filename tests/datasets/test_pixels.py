"""Images of any depth and any number of channels keep one scale for a data set."""

from pathlib import Path

import numpy as np
import pytest
import tifffile

from official.datasets.formats import pages
from tests.datasets.reading import as_read, detr, resnet, sizes, unet
from tests.datasets.writers import bands, noise, save, write_text
from tests.support import run

MASK = bands(0, 1, width=8)


def write_pairs(images, suffix="tif", **options):
    Path("images").mkdir(exist_ok=True)
    for number, image in enumerate(images):
        path = f"images/{number}.{suffix}"
        writers = {"npy": np.save, "tif": tifffile.imwrite, "png": save}
        writers[suffix](path, image, **options)
        save(f"masks/{number}.png", MASK)


def test_a_band_that_is_tagged_as_alpha_is_a_channel():
    image = bands((40, 90, 30, 20), (40, 90, 30, 200), width=8)
    write_pairs([image] * 2, photometric="rgb", extrasamples=["unassalpha"])
    np.testing.assert_equal(as_read(unet(), "image"), [image] * 2)


def test_an_alpha_that_hides_nothing_is_no_channel():
    write_pairs([np.dstack([noise(), MASK | 255]), noise()], photometric="rgb")
    np.testing.assert_equal(as_read(unet(), "image"), [noise()] * 2)


def test_a_translucent_png_is_pointed_out(caplog):
    write_pairs([np.dstack([noise(), MASK + 9])] * 2, "png")
    unet()
    assert "mostly translucent" in caplog.text


@pytest.mark.parametrize("suffix", ["npy", "tif"])
def test_negative_values_stay_as_they_are(suffix):
    scan = bands(-1000, 40, dtype=np.int16, width=8)
    write_pairs([scan, scan.clip(0)], suffix)
    np.testing.assert_equal(as_read(unet(), "image"), [scan[..., None], scan.clip(0)[..., None]])


@pytest.mark.slow
def test_hounsfield_units_are_learned_and_predicted():
    write_pairs([bands(-1000, 40, dtype=np.int16, width=8)] * 4, "npy")
    flags = "--depth 1 --base_filters 4 --crop_size 16 --noaugment -te 40 --learning_rate 0.02"
    assert run("unet", "--data_dir . --model_dir run", flags)["eval"]["dice"] > 0.9
    run("unet", "--model_dir run --mode predict --inputs images/0.npy")
    [predicted] = Path("run").rglob("*mask.png")
    assert np.mean(pages.read(pages.Page(str(predicted))).any(axis=-1) == MASK) > 0.9


def test_a_dark_slice_of_floats_stays_dark():
    volume = np.random.RandomState(0).uniform(0, 200, (5, 16, 16)).astype(np.float32)
    volume[0] /= 250
    tifffile.imwrite("train-volume.tif", volume, photometric="minisblack")
    tifffile.imwrite("train-labels.tif", np.stack([MASK] * 5), photometric="minisblack")
    np.testing.assert_equal(as_read(unet(), "image"), volume[..., None])


@pytest.mark.parametrize("kind", [{"imagej": True}, {"ome": True}, {}])
def test_channels_on_pages_of_their_own(kind):
    image = noise()[..., :2]
    write_pairs([np.moveaxis(image, -1, 0)] * 4, metadata={"axes": "CYX"}, **kind)
    np.testing.assert_equal(as_read(unet(), "image"), [image] * 4)


@pytest.mark.parametrize("truncate", [False, True])
def test_slices_and_channels_of_an_imagej_stack(truncate):
    stack = np.random.RandomState(0).randint(0, 4096, (30, 2, 16, 16), np.uint16)
    for name, values, axes in (("volume", stack, "ZCYX"), ("labels", [MASK] * 30, "ZYX")):
        options = {"imagej": True, "truncate": truncate, "metadata": {"axes": axes}}
        tifffile.imwrite(f"train-{name}.tif", np.array(values), **options)
    data = unet()
    assert sizes(data) == (24, 6)
    np.testing.assert_equal(as_read(data, "image"), np.moveaxis(stack, 1, -1))


def write_classes(dark, bright, suffix="tif"):
    for name, image in (("dark", dark), ("light", bright)):
        for number in range(2):
            Path(name).mkdir(exist_ok=True)
            (tifffile.imwrite if suffix == "tif" else save)(f"{name}/{number}.{suffix}", image)


def brightest(data):
    return [image.max() for image in as_read(data, "image")]


@pytest.mark.parametrize(
    ("dtype", "dark", "bright", "pixel_range", "expected"),
    [
        (np.uint16, (0, 950), (0, 4000), [0, 4095], [59, 249]),
        (np.int16, (-1000, -500), (-1000, 1000), [-1000, 1000], [64, 255]),
        (np.float32, (0, 0.2), (0, 1), [0, 1], [51, 255]),
        (np.float32, (0, 0.9), (0, 200), [0, 255], [1, 200]),
    ],
)
def test_resnet_has_one_scale_for_a_data_set(dtype, dark, bright, pixel_range, expected):
    write_classes(bands(*dark, dtype=dtype), bands(*bright, dtype=dtype))
    data = resnet()
    assert (data.facts["pixel_range"], brightest(data)) == (pixel_range, expected * 2)


def test_weights_keep_the_scale_that_they_were_trained_with():
    write_classes(bands(950, dtype=np.uint16), bands(1150, dtype=np.uint16), "png")
    known = {"class_names": ["dark", "light"], "pixel_range": [0, 4095]}
    assert brightest(resnet(known=known)) == [59, 72] * 2


def test_avif():
    write_classes(bands((200, 0, 0)), bands((0, 0, 200)), "avif")
    save("light/phone/2.jpg", bands((0, 0, 200)))
    data = resnet()
    colours = [image[0, 0] for image in as_read(data, "image")]
    expected = [[(200, 0, 0), (0, 0, 200)][label] for label in as_read(data, "label")]
    assert sum(sizes(data)) == 5
    np.testing.assert_allclose(colours, expected, atol=3)


def test_detr_has_one_scale_too():
    for number, brightness in enumerate([950, 4000]):
        save(f"images/{number}.png", bands(0, brightness, dtype=np.uint16))
        write_text(f"labels/{number}.txt", "0 0.5 0.5 0.5 0.5")
    data = detr()
    assert (data.facts["pixel_range"], sorted(brightest(data))) == ([0, 4095], [59, 249])
    known = data.facts | {"pixel_range": [0, 8191]}
    assert sorted(brightest(detr(known=known))) == [30, 125]


@pytest.mark.parametrize(
    ("marker", "dtype"), [("-32768", np.int16), ("-3.4e38", np.float32), ("nan", np.float32)]
)
def test_a_geotiffs_gaps_get_the_lowest_value(marker, dtype):
    heights = bands(float(marker), 300, 500, 900, dtype=dtype)
    write_pairs([heights] * 2, extratags=[("GDAL_NODATA", "s", 0, marker, False)])
    data = unet()
    assert as_read(data, "image")[0][0, ::4, 0].tolist() == [300, 300, 500, 900]
    assert data.facts["mean"] == [500]
