"""Groups of flags that only some models have. A model's settings inherit those that it needs."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from official.datasets.folder_flags import FolderFlags
from official.errors import UserError
from official.training.settings import Settings, command_flag, fixed_flag, flag

__all__ = [
    "AveragingFlags",
    "BatchNormFlags",
    "ExportSizeFlags",
    "ImageFileFlags",
    "MirrorFlags",
    "PretrainedFlags",
]


@dataclasses.dataclass(frozen=True, kw_only=True)
class AveragingFlags(Settings):
    """Averaged weights"""

    ema_decay: float = flag(
        0.0,
        "Evaluates and exports a moving average of the weights, of which each step keeps this "
        "part, such as 0.99. 0 takes the weights as they are trained.",
        least=0,
        below=1,
        decides_scores=True,
    )

    @property
    def weight_average_decay(self) -> float:
        return self.ema_decay


@dataclasses.dataclass(frozen=True, kw_only=True)
class MirrorFlags(Settings):
    """Test-time augmentation"""

    tta_flip: bool = flag(
        False,
        "Evaluates, predicts and exports the mean over an image and its mirror image.",
        decides_scores=True,
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchNormFlags(Settings):
    """Batch norm"""

    bn_group_size: int = flag(32, "How many examples batch norm takes together.", least=1)
    sync_bn: bool = flag(
        False, "Takes the whole global batch instead, for very small local batches."
    )

    @property
    def group_size(self) -> int | None:
        return None if self.sync_bn else min(self.bn_group_size, self.batch_size)

    @property
    def couples_whole_batch(self) -> bool:
        return self.sync_bn

    def check(self) -> None:
        super().check()
        for other in ("deterministic", "enable_xla"):
            if self.sync_bn and getattr(self, other):
                raise UserError(
                    f"--sync_bn sums floats across replicas inside the model, which --{other} "
                    "cannot do.",
                    advice="Use --bn_group_size, or drop one.",
                )
        self.check_whole_groups()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PretrainedFlags(Settings):
    """Pretrained weights"""

    pretrained: str | None = fixed_flag(
        None,
        "A Hugging Face name with any @revision, a folder, or another run. With none, the weights "
        "start at random.",
        everyday=True,
    )
    freeze_backbone: bool = fixed_flag(False, "Keeps the backbone as it was pretrained.")

    @classmethod
    def create(cls, given: Mapping[str, Any], saved: Mapping[str, Any] | None = None) -> Self:
        if given.get("pretrained") == "none":
            given = {**given, "pretrained": None}
        return super().create(given, saved)

    @property
    def starts_pretrained(self) -> bool:
        return self.pretrained is not None

    def check(self) -> None:
        super().check()
        if self.freeze_backbone and not self.pretrained:
            raise UserError(
                "--freeze_backbone would freeze random weights.", advice="Give --pretrained."
            )


@dataclasses.dataclass(frozen=True, kw_only=True)
class ImageFileFlags(Settings):
    """Image files"""

    skip_bad_files: bool = flag(False, "Reads all files at the start, and skips bad ones.")
    group_by: str | None = flag(
        None,
        "A table's column, such as a patient's id, whose images stay in one split. By default one "
        "named like patient_id. With none, only exact copies stay together.",
    )
    split_column: str | None = flag(
        None,
        "A table's column that says train, val or test. By default one named like split. With "
        "none, no column does.",
    )
    ignore_files: tuple[str, ...] = flag(
        (), "Files or folders in --data_dir to set aside, such as old.csv,labels/*.xml."
    )
    convert_images: bool = flag(
        False,
        "Reads images that do not fit: those of another bit depth, and for ResNet and DETR the "
        "first slice of a stack and the first three of its bands.",
    )

    @property
    def folder_flags(self) -> FolderFlags:
        return FolderFlags(self.ignore_files, self.group_by, self.split_column, self.convert_images)

    @property
    def skips_bad_examples(self) -> bool:
        return self.skip_bad_files


@dataclasses.dataclass(frozen=True, kw_only=True)
class ExportSizeFlags(Settings):
    """Exports of a fixed size"""

    export_size: tuple[int, ...] = command_flag(
        (),
        "Fixes the height and width of the images that an export takes, such as 480,640, for a "
        "runtime that needs static shapes. By default it takes any size.",
        least=8,
        below=8193,
    )

    def check(self) -> None:
        super().check()
        if len(self.export_size) > 2:
            raise UserError("--export_size takes a height and a width, such as 480,640.")
        if self.export_size and self.export_format == "saved_model":
            raise UserError("--export_size is for other formats: a SavedModel takes any size.")
