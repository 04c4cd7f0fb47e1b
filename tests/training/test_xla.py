"""`--enable_xla`, on the CPU."""

import pytest

from official.errors import UserError
from tests.detr.scenarios import TINY
from tests.detr.support import coco_content, write_coco
from tests.support import processes, records, run
from tests.support.processes import PYTHON
from tests.support.toy import regression, source, toy

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model", "flags"),
    [
        (
            "resnet",
            "--image_size 8 -bs 4 --bn_group_size 2 --micro_batch_size 4 "
            "--rand_augment 0.3 --cutmix 1",
        ),
        ("unet", "--crop_size 16 --depth 1 --base_filters 2 -bs 2"),
        ("detr", f"{TINY} -bs 2 --masks --noaugment"),
    ],
)
def test_xla_changes_only_the_rounding(model, flags):
    losses = []
    for xla in ("--noenable_xla", "--enable_xla"):
        steps = "--use_synthetic_data --max_train_steps 2 --log_every_steps 1 -lr 1e-3"
        run(model, flags, steps, xla, "--model_dir", xla.strip("-"))
        losses.append([record["loss"] for record in records(xla.strip("-"), "train")])
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_with_deterministic_xla_gives_one_hash_or_is_refused_before_any_step():
    flags = "--deterministic --enable_xla"
    classes = toy(regression, source(x=[0.1, 0.2, 0.7, 1.3]))
    assert run(classes, flags)["weights_sha256"] == run(classes, flags, "-ng 3")["weights_sha256"]
    with pytest.raises(UserError, match=r"MaxPool.*Drop --enable_xla or --deterministic"):
        run("mnist", flags, "--use_synthetic_data --max_train_steps 1")


def test_detr_is_compiled_once_for_images_of_nearly_one_size(tmp_path):
    content = coco_content([1, 2, 0, 3, 1, 2])
    for index, image in enumerate(content["images"]):
        image.update(height=64, width=71 + index)  # All are padded to 70 by 80.
    write_coco(tmp_path / "data", content)
    command = "-m official.detr --detr_size small --image_size 64 --noaugment -bs 1 -te 1"
    dump = {"XLA_FLAGS": f"--xla_dump_to={tmp_path / 'dump'}"}
    done = processes.finish(PYTHON, command, "--enable_xla --data_dir data", env=dump)
    assert done.status == 0, done.output
    modules = list((tmp_path / "dump").glob("*call_model*.before_optimizations.txt"))
    assert len(modules) == 2  # The forward and the backward pass.
