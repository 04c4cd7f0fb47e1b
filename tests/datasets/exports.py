"""Writes one data set as each tool would, without the readers' help.

A data set is a list of `Photo`. Each writer may number the classes anew for every split.
"""

import base64
import csv
import io
import json
import random
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import escape, quoteattr

import numpy as np
from PIL import Image

from tests.datasets.writers import indexed, save, write_text

HEIGHT, WIDTH = 20, 40
NAMES = ["ant", "bee", "sea lion", "Na", "käfer", "R&D", "no"]


class Photo(NamedTuple):
    name: str  # Without its suffix.
    split: str
    objects: list[tuple[str, tuple[int, int, int, int]]]  # Left, top, right and bottom.

    @property
    def label(self):
        return self.objects[0][0]

    def save(self, path):
        random = np.random.RandomState(list(self.name.encode()))
        save(path, random.randint(0, 256, (HEIGHT, WIDTH, 3), np.uint8))

    def mask(self, value_of):
        """`value_of` has each class's number, and the background's."""
        mask = np.full([HEIGHT, WIDTH], value_of["background"], np.uint8)
        for name, (left, top, right, bottom) in self.objects:
            mask[top:bottom, left:right] = value_of[name]
        return mask


def make(seed):
    """Each split has every class, and no two boxes of an image overlap."""
    rng = random.Random(seed)
    names = rng.sample(NAMES, 3)
    photos = []
    for number in range(9):
        objects = []
        for place in range(rng.randint(1, 2)):
            left, top = 20 * place + rng.randint(0, 6), rng.randint(0, 8)
            box = (left, top, left + rng.randint(5, 12), top + rng.randint(5, 10))
            objects.append((rng.choice(names) if place else names[number % 3], box))
        stem = rng.choice(["IMG_{}", "{}", "shot {}", "a.b{}"]).format(number + 10)
        photos.append(Photo(stem, "val" if number < 3 else "train", objects))
    rng.shuffle(photos)
    return photos


def splits(photos, rng):
    """Yields each split's name, its photos, and the class names in a new order."""
    names = sorted({name for photo in photos for name, _ in photo.objects})
    for split in ("train", "val"):
        yield split, [p for p in photos if p.split == split], rng.sample(names, len(names))


def write_lists(photos, line, pattern="{}.txt"):
    for split in ("train", "val"):
        write_text(
            pattern.format(split), "".join(f"{line(p)}\n" for p in photos if p.split == split)
        )


def write_rows(path, rows):
    content = io.StringIO()
    csv.writer(content).writerows(rows)
    write_text(path, content.getvalue())


def corners(box):
    left, top, right, bottom = box
    return [(left, top), (right, top), (right, bottom), (left, bottom)]


# For ResNet, whose label is an image's first object.


def class_folders(photos, rng):
    for photo in photos:
        photo.save(f"{photo.split}/{photo.label}/{photo.name}.png")


def splits_inside_classes(photos, rng):
    for photo in photos:
        photo.save(f"{photo.label}/{photo.split}/{photo.name}.png")


def class_folders_with_lists(photos, rng):
    for photo in photos:
        photo.save(f"images/{photo.label}/{photo.name}.png")
    write_lists(photos, lambda photo: f"{photo.label}/{photo.name}", "meta/{}.txt")


def table_for_each_split(photos, rng):
    for split, own, _ in splits(photos, rng):
        for photo in own:
            photo.save(f"images/{photo.name}.png")
        write_rows(f"{split}.csv", [("label", "image"), *((p.label, p.name) for p in own)])


def table_with_a_column_of_splits(photos, rng):
    for photo in photos:
        photo.save(f"images/{photo.name}.png")
    rows = [(f"{photo.name}.png", photo.split, photo.label) for photo in photos]
    write_rows("labels.csv", [("file", "split", "class"), *rows])


def one_hot_tables(photos, rng):
    for split, own, names in splits(photos, rng):
        for photo in own:
            photo.save(f"{split}/{photo.name}.png")
        rows = [(f"{p.name}.png", *(int(name == p.label) for name in names)) for p in own]
        write_rows(f"{split}/_classes.csv", [("filename", *names), *rows])


def path_label_lists(photos, rng):
    for photo in photos:
        photo.save(f"images/{photo.name}.png")
    write_lists(photos, lambda photo: f"/home/x/images/{photo.name}.png {photo.label}")


LABELS = [
    class_folders,
    splits_inside_classes,
    class_folders_with_lists,
    table_for_each_split,
    table_with_a_column_of_splits,
    one_hot_tables,
    path_label_lists,
]


# For the U-Net alone.


def numbered(names):
    return {name: number for number, name in enumerate(["background", *names])}


def index_masks(photos, rng):
    for split, own, names in splits(photos, rng):
        write_text(f"{split}/classes.txt", "\n".join(numbered(names)))
        for photo in own:
            photo.save(f"{split}/images/{photo.name}.png")
            save(f"{split}/masks/{photo.name}.png", photo.mask(numbered(names)))


def one_list_on_top_and_one_deeper(photos, rng):
    index_masks(photos, rng)
    Path("train/classes.txt").rename("classes.txt")


def shades_with_values(photos, rng):
    for split, own, names in splits(photos, rng):
        values = {name: 80 * number for name, number in numbered(names).items()}
        lines = [f"{value} {name}" for name, value in sorted(values.items())]
        write_text(f"masks/{split}/classes.txt", "\n".join(lines))
        for photo in own:
            photo.save(f"images/{split}/{photo.name}.png")
            save(f"masks/{split}/{photo.name}_mask.png", photo.mask(values))


def cvat_masks(photos, rng):
    for split, own, names in splits(photos, rng):
        colours = [(0, 0, 0), *rng.sample([(255, 0, 0), (0, 255, 0), (0, 0, 255), (9, 99, 9)], 3)]
        lines = [
            f"{name}:{r},{g},{b}::"
            for name, (r, g, b) in zip(numbered(names), colours, strict=True)
        ]
        write_text(f"task_{split}/labelmap.txt", "\n".join(["# label:color_rgb:parts", *lines]))
        write_text(f"task_{split}/ImageSets/Segmentation/default.txt", own[0].name)
        for photo in own:
            photo.save(f"task_{split}/JPEGImages/{photo.name}.png")
            mask = indexed(photo.mask(numbered(names)), colours).convert(rng.choice(["P", "RGB"]))
            save(f"task_{split}/SegmentationClass/{photo.name}.png", mask)


def flat_masks(photos, rng, images="images", masks="masks"):
    _, _, names = next(splits(photos, rng))
    write_text("classes.txt", "\n".join(numbered(names)))
    for photo in photos:
        photo.save(f"{images}/{photo.name}.png")
        save(f"{masks}/{photo.name}.png", photo.mask(numbered(names)))


def masks_with_lists(photos, rng):
    flat_masks(photos, rng)
    write_lists(photos, lambda photo: photo.name, "splits/{}_list.txt")


def masks_with_a_table(photos, rng):
    flat_masks(photos, rng)
    write_rows("meta.csv", [("image_id", "set"), *((p.name, p.split) for p in photos)])


def lists_of_pairs(photos, rng):
    flat_masks(photos, rng, "A", "B")
    write_lists(photos, lambda photo: f"/data/A/{photo.name}.png /data/B/{photo.name}.png")


def voc_masks(photos, rng):
    flat_masks(photos, rng, "JPEGImages", "SegmentationClass")
    write_lists(photos, lambda photo: photo.name, "ImageSets/Segmentation/{}.txt")
    write_text("ImageSets/Main/train.txt", "\n".join(photo.name for photo in photos))
    write_text(f"Annotations/{photos[0].name}.xml", voc_document(photos[0]))


MASKS = [
    index_masks,
    one_list_on_top_and_one_deeper,
    shades_with_values,
    cvat_masks,
    masks_with_lists,
    masks_with_a_table,
    lists_of_pairs,
    voc_masks,
]


# For the U-Net and DETR.


def coco_document(photos, names, path_of):
    ids = {name: 3 * number + 1 for number, name in enumerate(names)}
    annotations = [
        {
            "image_id": number,
            "category_id": ids[name],
            "bbox": [box[0], box[1], box[2] - box[0], box[3] - box[1]],
            "segmentation": [np.ravel(corners(box)).tolist()],
        }
        for number, photo in enumerate(photos)
        for name, box in photo.objects
    ]
    for photo in photos:
        photo.save(path_of(photo))
    images = [{"id": number, "file_name": path_of(photo)} for number, photo in enumerate(photos)]
    categories = [{"id": id, "name": name} for name, id in ids.items()]
    return json.dumps({"images": images, "annotations": annotations, "categories": categories})


def coco(photos, rng):
    for split, own, names in splits(photos, rng):
        document = coco_document(own, names, lambda photo: f"images/{photo.name}.png")
        write_text(f"annotations/instances_{split}.json", document)
        write_text(f"annotations/captions_{split}.json", document)


def coco_in_one_file(photos, rng):
    _, _, names = next(splits(photos, rng))
    document = coco_document(photos, names, lambda p: f"training_data/{p.split}/{p.name}.png")
    write_text("training_data/labels/all.json", document)


def coco_under_any_names(photos, rng):
    for split, own, names in splits(photos, rng):
        document = coco_document(own, names, lambda photo: f"{photo.split}/{photo.name}.png")
        write_text(
            f"{split}/{'labels_ants_2024-05-01' if split == 'val' else 'result'}.json", document
        )


def coco_in_tasks_with_lists(photos, rng):
    for task, (_, _, names) in enumerate(splits(photos, rng)):
        document = coco_document(photos[task::2], names, lambda photo: f"images/{photo.name}.png")
        write_text(f"task_{task}/instances_default.json", document)
    write_lists(photos, lambda photo: f"{photo.name}.png")


def yolo_lines(photo, names, as_polygons):
    for name, box in photo.objects:
        left, top, right, bottom = box
        centred = [((left + right) / 2, (top + bottom) / 2), (right - left, bottom - top)]
        fractions = np.divide(corners(box) if as_polygons else centred, (WIDTH, HEIGHT))
        yield " ".join(map(str, [names.index(name), *fractions.ravel().tolist()])) + "\n"


def yolo_polygons(photos, rng, as_polygons=True):
    _, _, names = next(splits(photos, rng))
    write_text("data.yaml", f"train: images/train\nval: images/val\nnames: {names}\n")
    for photo in photos:
        photo.save(f"images/{photo.split}/{photo.name}.png")
        lines = yolo_lines(photo, names, as_polygons)
        write_text(f"labels/{photo.split}/{photo.name}.txt", "".join(lines))


def labelme_shape(name, box, rng):
    left, top, right, bottom = box
    kind = rng.choice(["polygon", "rectangle", "mask"])
    points = corners(box) if kind == "polygon" else [(right, top), (left, bottom)]
    shape = {"label": name, "points": points, "shape_type": kind, "group_id": None}
    if kind == "mask":
        png = io.BytesIO()
        Image.new("L", (right - left, bottom - top), 1).save(png, "PNG")
        shape["mask"] = base64.b64encode(png.getvalue()).decode()
    return shape


def labelme(photos, rng):
    for photo in photos:
        photo.save(f"{photo.split}/{photo.name}.png")
        shapes = [labelme_shape(*each, rng) for each in photo.objects]
        about = {"imagePath": "..\\renamed.png", "imageHeight": HEIGHT, "imageWidth": WIDTH}
        write_text(f"{photo.split}/{photo.name}.json", json.dumps({"shapes": shapes} | about))


def via_regions(photo, rng):
    for name, box in photo.objects:
        xs, ys = zip(*corners(box), strict=True)
        rectangle = {"x": xs[0], "y": ys[0], "width": xs[2] - xs[0], "height": ys[2] - ys[0]}
        polygon = {"name": "polygon", "all_points_x": xs, "all_points_y": ys}
        shape = rng.choice([polygon, {"name": "rect"} | rectangle])
        yield {"shape_attributes": shape, "region_attributes": {"class": name, "note": "seen"}}


def via(photos, rng):
    for split, own, _ in splits(photos, rng):
        entries = {}
        for photo in own:
            photo.save(f"{split}/{photo.name}.png")
            regions = list(via_regions(photo, rng))
            regions = dict(enumerate(regions)) if split == "val" else regions
            entries[f"{photo.name}.png99"] = {"filename": f"{photo.name}.png", "regions": regions}
        content = entries if split == "val" else {"_via_settings": {}, "_via_img_metadata": entries}
        write_text(f"{split}/via_region_data.json", json.dumps(content))


def via_as_a_table(photos, rng):
    rows = [("filename", "file_size", "region_shape_attributes", "region_attributes")]
    for photo in photos:
        photo.save(f"{photo.split}/{photo.name}.png")
        for region in via_regions(photo, rng):
            rows.append((f"{photo.name}.png", 99, *map(json.dumps, region.values())))
    write_rows("via_export_csv.csv", rows)


def cvat_shape(name, box, rng):
    left, top, right, bottom = box
    width, height = right - left, bottom - top
    points = ";".join(f"{x},{y}" for x, y in corners(box))
    forms = [
        f'box xtl="{left}" ytl="{top}" xbr="{right}" ybr="{bottom}"',
        f'polygon points="{points}"',
        f'mask rle="0,{width * height}" left="{left}" top="{top}" '
        f'width="{width}" height="{height}"',
    ]
    return f'<{rng.choice(forms)} label={quoteattr(name)} z_order="0"/>'


def cvat_document(elements):
    return f"<annotations><version>1.1</version><meta/>{''.join(elements)}</annotations>"


def cvat(photos, rng):
    elements = []
    for photo in photos:
        photo.save(f"images/{photo.name}.png")
        subset = {"train": "Train", "val": "Validation"}[photo.split]
        about = f'name="{photo.name}.png" subset="{subset}" width="{WIDTH}" height="{HEIGHT}"'
        shapes = "".join(cvat_shape(*each, rng) for each in photo.objects)
        elements.append(f"<image {about}>{shapes}</image>")
    write_text("annotations.xml", cvat_document(elements))


OUTLINES = [
    coco,
    coco_in_one_file,
    coco_under_any_names,
    coco_in_tasks_with_lists,
    yolo_polygons,
    labelme,
    via,
    via_as_a_table,
    cvat,
]


# For DETR alone.


def yolo(photos, rng):
    yolo_polygons(photos, rng, as_polygons=False)


def cvat_yolo(photos, rng):
    for task, (_, _, names) in enumerate(splits(photos, rng)):
        own = photos[task::2]
        write_text(f"task_{task}/obj.names", "\n".join(names))
        write_lists(
            own, lambda photo: f"data/obj_train_data/{photo.name}.png", f"task_{task}/{{}}.txt"
        )
        for photo in own:
            photo.save(f"task_{task}/obj_train_data/{photo.name}.png")
            lines = yolo_lines(photo, names, as_polygons=False)
            write_text(f"task_{task}/obj_train_data/{photo.name}.txt", "".join(lines))


def voc_document(photo):
    elements = [
        f"<object><name>{escape(name)}</name><bndbox><xmin>{left}</xmin><ymin>{top}</ymin>"
        f"<xmax>{right}</xmax><ymax>{bottom}</ymax></bndbox></object>"
        for name, (left, top, right, bottom) in photo.objects
    ]
    return f"<annotation><filename>{photo.name}.png</filename>{''.join(elements)}</annotation>"


def voc(photos, rng):
    for photo in photos:
        photo.save(f"JPEGImages/{photo.name}.png")
        write_text(f"Annotations/{photo.name}.xml", voc_document(photo))
    write_lists(photos, lambda photo: photo.name, "ImageSets/Main/{}.txt")
    write_lists(photos, lambda photo: f"{photo.name} -1", "ImageSets/Main/cat_{}.txt")
    write_text("ImageSets/Main/trainval.txt", "\n".join(photo.name for photo in photos))
    write_text("ImageSets/Segmentation/val.txt", "\n".join(photo.name for photo in photos))


def voc_beside_the_images(photos, rng):
    for photo in photos:
        photo.save(f"{photo.split}/{photo.name}.png")
        write_text(f"{photo.split}/{photo.name}.xml", voc_document(photo))


BOXES = [yolo, cvat_yolo, voc, voc_beside_the_images]
