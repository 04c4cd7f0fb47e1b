"""Which files are the images, which are their masks, and what is said of the rest."""

from pathlib import Path

import numpy as np
import pytest

from official.errors import UserError
from tests.datasets.reading import as_read, sizes, unet
from tests.datasets.writers import bands, noise, save, write_text

BINARY = bands(0, 255, 0, 0)


def write(*patterns, names=range(4), mask=BINARY):
    """The first pattern is that of the images, and the others are those of masks."""
    for number, name in enumerate(names):
        save(patterns[0].format(name), noise(number))
        for pattern in patterns[1:]:
            save(pattern.format(name), mask)


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{0}_training.tif", "1st_manual/{0}_manual1.gif"),
        ("imagesTr/case_{0}_0000.png", "labelsTr/case_{0}.png"),
        ("CXR_png/{0}.png", "masks/{0}_mask.png"),
        ("{0}.png", "masks/{0}.png"),
        ("Lung Segmentation/{0}.png", "Lung Segmentation/{0}_mask.png"),
        ("my_test_run/images/{0}.png", "my_test_run/masks/{0}.png"),
        ("raw/images/{0}.png", "raw/masks/{0}.png"),
        ("images/volume_{0}/0.png", "masks/volume_{0}/0.png"),
        ("patient {0}/images/0.png", "patient {0}/masks/0.png"),
        ("patient {0}/0.tif", "patient {0}/0_mask.tif"),
        ("case{0}_images/0.png", "case{0}_masks/0.png"),
        ("id{0}/images/id{0}.png", "id{0}/masks/f00d.png"),
        ("images/{0}.png", "masks/{0}/object.png"),
        ("PNGImages/ped{0}.png", "PedMasks/ped{0}_mask.png"),
        ("img_dir/{0}.png", "ann_dir/{0}.png"),
        ("Task1_Input/ISIC_{0}.png", "Task1_GroundTruth/ISIC_{0}_segmentation.png"),
    ],
)
def test_each_image_gets_its_own_mask(image, mask):
    for number in range(4):
        save(image.format(number), np.full([16, 16], number, np.uint8))
        save(mask.format(number), np.roll(BINARY, 4 * number, axis=1))
    data = unet()
    assert [pixels.max() for pixels in as_read(data, "image")] == [0, 1, 2, 3]
    assert [labels[0].argmax() for labels in as_read(data, "mask")] == [4, 8, 12, 0]
    assert not data.account.unused


def test_two_folders_of_masks_are_named_with_the_flag():
    write("images/{}.png", "masks/{}.png")
    write("images/{}.png", "annotations/{}.png", mask=bands(0, 1, 2, 2))
    with pytest.raises(UserError, match=r"annotations and \S*masks could each be .* --masks_dir"):
        unet()
    for chosen, count in (("masks", 2), ("annotations/", 3), (str(Path("masks").absolute()), 2)):
        assert len(unet(masks_dir=chosen).facts["class_names"]) == count
    assert unet(masks_dir="masks").account.unused == {"image": {"annotations/": 4}}
    with pytest.raises(UserError, match=r"is called labels .* --masks_dir"):
        unet(masks_dir="labels")


def test_a_retinas_field_of_view_is_not_taken_for_its_vessels():
    for split in ("training", "test"):
        write(f"{split}/images/{{}}_{split}.tif", f"{split}/1st_manual/{{}}_manual1.gif")
        write(
            f"{split}/images/{{}}_{split}.tif", f"{split}/mask/{{}}_{split}_mask.gif", mask=~BINARY
        )
    with pytest.raises(UserError, match="--masks_dir 1st_manual or --masks_dir mask"):
        unet()
    data = unet(masks_dir="1st_manual")
    assert sizes(data) == (4, 4)
    assert {labels.mean() for labels in as_read(data, "mask")} == {0.25}


def test_another_folder_that_pairs_is_named_with_the_flag():
    write("images/{}.png", "mask/{}.png", "vessels/{}.png")
    with pytest.raises(UserError, match="--masks_dir mask or --masks_dir vessels"):
        unet()
    assert unet(masks_dir="mask").account.taken == {"train": ["images/", "mask/"]}
    assert unet(masks_dir="vessels").account.taken == {"train": ["images/", "vessels/"]}


def test_folders_of_any_name_are_read_with_both_flags():
    write("A/{}.png", "B/{}.png")
    with pytest.raises(UserError, match="--images_dir and --masks_dir"):
        unet()
    assert sizes(unet(images_dir="A", masks_dir="B")) == (3, 1)


def test_several_masks_of_an_image_are_joined(caplog):
    for kind in ("benign", "malignant"):
        write(f"{kind}/{kind} ({{}}).png", f"{kind}/{kind} ({{}})_mask.png")
        save(f"{kind}/{kind} (0)_mask_1.png", bands(0, 0, 0, 255))
    data = unet()
    assert [labels.mean() for labels in as_read(data, "mask")] == [0.5, 0.25, 0.25] * 2 + [0.25] * 2
    assert [Path(data.eval.name(i)).stem for i in range(2)] == ["benign (3)", "malignant (3)"]
    assert "2 of the images" in caplog.text


def test_masks_of_one_image_that_contradict_each_other_are_named():
    write("{}.png", "{}_mask.png", mask=bands(0, 1, 2, 2))
    save("0_mask_2.png", bands(0, 2, 0, 0))
    with pytest.raises(UserError, match=r"0_mask_2\.png contradicts"):
        unet()


def test_cityscapes():
    for split in ("train", "val", "test"):
        stem = f"{split}/ulm/ulm_00000{{}}_000019"
        others = [f"gtFine/{stem}_gtFine_{kind}.png" for kind in ("color", "instanceIds")]
        write(f"leftImg8bit/{stem}_leftImg8bit.png", *others, names=range(2))
        for number in range(2):
            save(f"gtFine/{stem.format(number)}_gtFine_labelIds.png", bands(7, 26, 0, 33))
    data = unet()
    names = data.facts["class_names"]
    assert (sizes(data), len(names), names[0], names[13]) == ((2, 2), 19, "road", "car")
    assert as_read(data, "mask")[0][0, ::4].tolist() == [0, 13, 255, 18]
    assert as_read(unet(num_classes=34), "mask")[0][0, ::4].tolist() == [7, 26, 0, 33]


def test_oxford_pet():
    write("images/pug_{}.jpg", "annotations/trimaps/pug_{}.png", mask=bands(1, 2, 3, 2))
    data = unet()
    assert (sizes(data), data.facts["class_names"]) == ((3, 1), ["pet", "background", "border"])
    assert as_read(data, "mask")[0][0, ::4].tolist() == [0, 1, 2, 1]

    write_text("annotations/trainval.txt", "pug_3 1 2 1\npug_2 1 2 1\n")
    write_text("annotations/test.txt", "pug_0 1 2 1\n")
    assert (sizes(unet()), Path(unet().eval.name(0)).name) == ((2, 1), "pug_0.jpg")


def test_every_file_is_used_or_counted():
    write("train/images/{}.png", "train/masks/{}.png")
    write("test/images/{}.png", names=range(5))
    write_text("README.md", "")
    write_text("train/.DS_Store", "")
    account = unet().account
    assert account.taken == {"train": ["train/images/", "train/masks/"]}
    assert account.unused == {"image": {"test/images/": 5}, ".md file": {"README.md": 1}}
    assert account.hidden == 1


@pytest.mark.parametrize(
    ("train", "evaluation"),
    [("TrainDataset", "TestDataset"), ("DUTS-TR", "DUTS-TE"), ("Training", "Testing")],
)
def test_other_names_of_splits(train, evaluation):
    write(f"{train}/images/{{}}.png", f"{train}/masks/{{}}.png")
    write(f"{evaluation}/images/{{}}.png", f"{evaluation}/masks/{{}}.png", names=range(3))
    assert sizes(unet()) == (4, 3)


def test_cityscapes_with_only_the_ids_for_training():
    for split in ("train", "val"):
        image = f"leftImg8bit/{split}/ulm/{{}}_leftImg8bit.png"
        write(
            image, f"gtFine/{split}/ulm/{{}}_gtFine_labelTrainIds.png", mask=bands(0, 13, 255, 18)
        )
    data = unet()
    assert data.facts["class_names"][13] == "car"
    assert as_read(data, "mask")[0][0, ::4].tolist() == [0, 13, 255, 18]


@pytest.mark.parametrize(("other", "expected"), [("test", (3, 1)), ("val", (2, 1))])
def test_vocs_list_of_training_and_validation(other, expected):
    write("JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    write_text("ImageSets/Segmentation/trainval.txt", "0\n1\n2\n")
    write_text(f"ImageSets/Segmentation/{other}.txt", "3" if other == "test" else "2")
    assert sizes(unet()) == expected


def test_labelmes_second_copy_of_each_mask_is_counted():
    write("JPEGImages/{}.jpg", "SegmentationClass/{}.png")
    for number in range(4):
        np.save(f"SegmentationClass/{number}.npy", BINARY)
    assert unet().account.unused == {".npy file": {"SegmentationClass/": 4}}


def test_a_class_list_in_each_split_is_used():
    for split in ("train", "valid"):
        write(f"{split}/{{}}.jpg", f"{split}/{{}}_mask.png", mask=bands(0, 1, 0, 0))
        write_text(f"{split}/_classes.csv", "Pixel Value, Class\n0, background\n1, crack\n")
    assert not unet().account.unused


@pytest.mark.parametrize("masks", ["Ground_Truth", "GroundTruth", "ground truth", "GT"])
@pytest.mark.parametrize("is_named", [False, True])
def test_folders_for_each_split_with_or_without_the_flags(masks, is_named):
    write("Training_Images/{}.png", f"Training_{masks}/{{}}.png", names=range(5))
    write("Test_Images/{}.png", f"Test_{masks}/{{}}.png", names=range(3))
    flags = {"images_dir": "Training_Images", "masks_dir": f"Training_{masks}"} if is_named else {}
    assert sizes(unet(**flags)) == (5, 3)


@pytest.mark.parametrize("products", [["."], ["bottle"], ["bottle", "tile", "wood"]])
@pytest.mark.parametrize("flags", [{}, {"images_dir": "test", "masks_dir": "ground_truth"}])
def test_mvtec(products, flags):
    seeds = iter(range(999))
    for product in products:
        for folder in ("train/good", "test/good", "test/crack", "test/hole"):
            for number in range(4):
                save(f"{product}/{folder}/{number:03}.png", noise(next(seeds)))
                if "good" not in folder:
                    save(f"{product}/ground_truth/{folder[5:]}/{number:03}_mask.png", BINARY)
    data = unet(**flags)
    assert data.facts["class_names"] == ["background", "defect"]
    for source in (data.train.as_read(), data.eval):
        areas = {source.name(i): np.mean(source.peek(i)["mask"] == 1) for i in range(len(source))}
        assert set(areas.values()) == {0, 0.25}
        assert all((area == 0) == ("good" in name) for name, area in areas.items())
    assert sum(sizes(data)) == 16 * len(products)

    Path(products[0], "ground_truth/hole/001_mask.png").unlink()
    with pytest.raises(UserError, match=r"hole/001\.png has no mask"):
        unet(**flags)
