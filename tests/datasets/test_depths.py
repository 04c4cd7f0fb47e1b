"""An image of another bit depth is put on the model's scale, or refused."""

import itertools
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
import tifffile

from official.datasets import images
from official.datasets.formats.pages import Page
from official.errors import UserError
from official.serving import read_image
from official.training import prediction
from tests.datasets.reading import as_read, detr, resnet, unet
from tests.datasets.writers import bands, read_in_graph, save, write_text

DEPTHS = {"8": (255, "u1"), "12": (4095, "u2"), "16": (65535, "u2"), "float": (1, "f4")}
SCENE = bands(0.1, 0.4, 0.6, 0.9, dtype=float)


def scene(depth):
    white, dtype = DEPTHS[depth]
    return (SCENE * white).astype(dtype)


def write(read, folder, *depths):
    for number, depth in enumerate(depths * 2):
        place = f"{folder}/{'ab'[number % 2] if read is resnet else 'images'}"
        suffix = "tif" if depth == "float" else "png"
        save(f"{place}/{number}.{suffix}", np.roll(scene(depth), number, axis=1))
        if read is unet:
            save(f"{folder}/masks/{number}.png", bands(0, 0, 1, 1))
        if read is detr:
            write_text(f"{folder}/labels/{number}.txt", "0 0.5 0.5 0.5 0.5")


def for_prediction(read, source, facts):
    if read is not unet:
        return prediction.read_rgb(source, facts)
    source = Page(str(source)) if isinstance(source, Path) else source
    return prediction.read_as(source, facts["channels"], facts["dtype"], facts.get("brightest"))


# A file of 12 bits cannot be told from a dark one of 16.
IN_DOUBT = {("16", "12")}


@pytest.mark.parametrize("read", [resnet, unet, detr])
@pytest.mark.parametrize("trained", DEPTHS)
def test_prediction_and_evaluation_see_the_same_scene_or_refuse(read, trained):
    write(read, "trained", trained, trained)
    facts = read("trained").facts
    expected = for_prediction(read, scene(trained), facts)
    for given in DEPTHS:
        if (trained, given) in IN_DOUBT:
            continue
        write(read, given, given, given)
        [file] = Path(given).glob("[ai]*/0.*")
        evaluated = read(given, facts, mode="eval", model_dir="run").unsplit.as_read()
        ways = {
            "file": lambda: for_prediction(read, file, facts),  # noqa: B023
            "array": lambda: for_prediction(read, scene(given), facts),  # noqa: B023
            "evaluation": lambda: read_in_graph(evaluated, [0])[0]["image"],  # noqa: B023
        }
        for way, pixels in ways.items():
            try:
                np.testing.assert_allclose(
                    pixels(), expected, atol=expected.max() / 100, err_msg=way
                )
            except (UserError, tf.errors.OpError) as error:
                assert given != trained and {given, trained} != {"8", "16"}
                assert "values" in str(error) or "what value is white" in str(error)


def test_twelve_bits_of_colour_are_not_read_as_black():
    tifffile.imwrite("deep.tif", np.dstack([scene("12")] * 3), photometric="rgb")
    with pytest.raises(UserError, match=r"deep\.tif has uint16 values up to 3685.* 8 bits"):
        prediction.read_rgb(Path("deep.tif"), {})
    assert prediction.read_rgb(Path("deep.tif"), {}, converts=True).max() == 14


def test_exports_refuse_what_prediction_refuses(monkeypatch):
    parameters = {"black_and_white_of_deeper_images": [0, 4095], "decoded_channels": 3}
    monkeypatch.setattr(read_image, "PARAMETERS", parameters)
    fitting, brighter = save("12.png", scene("12")), save("16.png", scene("16"))
    expected = prediction.read_rgb(fitting, {"pixel_range": [0, 4095]})
    np.testing.assert_equal(read_image.read_image(fitting), expected)
    np.testing.assert_equal(
        images.decode_without_python(fitting.read_bytes(), [0, 4095]).numpy(), expected
    )
    for path in (brighter, save("float.tif", scene("float"))):
        with pytest.raises(ValueError, match="another scale"):
            read_image.read_image(path)
    with pytest.raises(tf.errors.InvalidArgumentError, match="depth of the training images"):
        images.decode_without_python(brighter.read_bytes(), [0, 4095])


@pytest.mark.parametrize("read", [resnet, unet, detr])
@pytest.mark.parametrize(
    "depths", [p for p in itertools.combinations(DEPTHS, 2) if p != ("12", "16")]
)
def test_a_data_set_of_two_depths_has_one_scale_or_needs_the_flag(read, depths):
    write(read, ".", *depths)
    try:
        brightest = [image.max() for image in as_read(read(), "image")]
    except UserError as error:
        assert "--convert_images" in str(error) and depths != ("8", "16")
        assert len(as_read(read(convert_images=True), "image")) == 4
    else:
        assert min(brightest) > 0.99 * max(brightest)


@pytest.mark.parametrize("read", [resnet, detr])
@pytest.mark.parametrize(
    ("axes", "message"), [("ZYX", "is a stack"), ("CYX", "neither grey nor RGB")]
)
def test_to_drop_slices_or_bands_needs_the_flag(read, axes, message):
    write(read, ".", "8", "8")
    path = Path("a/9.tif" if read is resnet else "images/9.tif")
    tifffile.imwrite(path, np.stack([scene("8")] * 5), imagej=True, metadata={"axes": axes})
    with pytest.raises(UserError, match=rf"9\.tif .*{message}.* --convert_images"):
        read()
    assert len(as_read(read(convert_images=True), "image")) == 5
