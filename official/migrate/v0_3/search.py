"""The search of 0.3.0, for the three kinds of data."""

from pathlib import Path

from official.datasets.formats.labelled_images import Choices, LabelledImages
from official.datasets.formats.objects import Annotations, Request
from official.datasets.formats.page_pairs import PairedDataset
from official.datasets.listing import Account, Listing
from official.migrate.v0_3 import annotations, labelled_images, pairs


class SecondSearch:
    """A `searches.Search`."""

    def labelled_images(
        self, data_dir: Path, choices: Choices, skip_bad_files: bool
    ) -> LabelledImages:
        return labelled_images.find(Listing(data_dir), choices, skip_bad_files)

    def paired_files(
        self, data_dir: Path, images_dir: str | None, masks_dir: str | None, skip_bad_files: bool
    ) -> PairedDataset:
        return pairs.find(Listing(data_dir), images_dir, masks_dir, skip_bad_files)

    def annotations(
        self, listing: Listing, request: Request
    ) -> tuple[dict[str, Annotations], Account]:
        return annotations.find(listing, request)
