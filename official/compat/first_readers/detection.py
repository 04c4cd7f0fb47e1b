"""Reads COCO files, with the images that 0.2.0 would have taken."""

from official.compat.first_readers import locate
from official.datasets.formats import coco, pictures
from official.datasets.formats.objects import Annotations, Request
from official.datasets.listing import Listing


def read_splits(listing: Listing, request: Request) -> dict[str, Annotations]:
    files = dict(request.named_files)
    if request.searches:
        files = locate.annotation_files(listing.root, files)
    index = locate.ImageIndex(listing.root)
    splits = {}
    for use, path in request.wanted(files).items():
        annotations = splits[use] = coco.read(path, request.with_masks)
        paths = [index.find(picture.file_name, path) for picture in annotations.pictures]
        pictures.place(annotations, paths, request.skip_bad_files)
    return splits
