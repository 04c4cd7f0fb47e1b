"""DETR's runs in each layout."""

from official.datasets.source import ArraySource
from official.detr import criterion
from official.training.task import Outputs
from tests.detr.support import CASES, arrays_of, coco_content, write_coco
from tests.support import records
from tests.support.toy import toy

TINY = "--detr_size small --num_queries 9 --image_size 32"
SPLIT_CASES = ("single_box_in_batch", "uneven_heavy_first_half")


def observe(series):
    seen = {}
    if series.has_cases:
        seen |= {name: loss_in_a_step(series, name) for name in SPLIT_CASES}
    if series.has_models:
        folder = series.folder / "coco"
        for split, counts in (("train", [0, 9, 0, 0, 1, 8, 0]), ("valid", [3, 0, 1])):
            series.process_group.on_chief(
                lambda s=split, c=counts: str(write_coco(folder / s, coco_content(c)))
            )
        flags = (
            "--deterministic -bs 5 --micro_batch_size 2 -te 3 --epochs_between_evals 3 --data_dir"
        )
        seen["detr"] = series.job("detr", "detr", TINY, flags, folder)
    return seen


def loss_in_a_step(series, name):
    def forward(task, batch, training):
        targets = criterion.Targets(batch["labels"], batch["true_boxes"], batch["counts"])
        predicted = batch["logits"] + 0 * task.model.w, batch["boxes"]
        return Outputs(
            criterion.box_and_class_losses(
                *predicted, targets, criterion.match(*predicted, targets)
            )
        )

    def normalizers(task, batch):
        parts = criterion.normalizers(batch["counts"], CASES[name]["Q"])
        return {term: parts[term] for term in ("class", "l1", "giou")}

    classes = toy(
        None,
        ArraySource(**arrays_of(CASES[name])),
        forward=forward,
        normalizers=normalizers,
        loss_weight=lambda _, term: criterion.WEIGHTS[term],
    )
    series.job(classes, name)
    return series.process_group.on_chief(lambda: records(series.folder / name, "train")[0])
