"""Values that no flag may take."""

import typing

import pytest

from official.errors import UserError
from official.settings import flags
from tests.support import classes_of


def takes_numbers(kind):
    return kind in (int, float) or any(map(takes_numbers, typing.get_args(kind)))


def parsed(settings_class, *arguments):
    settings = settings_class.create(flags.parse(settings_class, arguments))
    settings.choose_layout()


@pytest.mark.parametrize("model", ["mnist", "resnet", "unet", "detr"])
@pytest.mark.parametrize("value", ["inf", "-inf", "nan", "1e300", "9" * 30, "-7"])
def test_every_numeric_flag_refuses_what_is_out_of_range(model, value):
    settings_class, _ = classes_of(model)
    kinds = typing.get_type_hints(settings_class)
    numeric = [name for name in settings_class.about() if takes_numbers(kinds[name])]
    assert {"clip_norm", "peer_timeout", "stop_threshold", "lr_steps"} <= set(numeric)
    accepted = []
    for name in numeric:
        try:
            parsed(settings_class, f"--{name}={value}")
            accepted.append(name)
        except UserError as error:
            assert name in str(error)
    if value == "9" * 30:  # As a float, that is finite.
        accepted = [name for name in accepted if "float" not in str(kinds[name])]
    may_be_negative = {"stop_threshold", "ignore_label"}
    assert set(accepted) <= (may_be_negative if value == "-7" else set())


@pytest.mark.parametrize("name", ["model_dir", "output_dir", "export_dir", "data_dir", "inputs"])
def test_other_urls_than_a_buckets_are_refused(name):
    with pytest.raises(UserError, match=f"--{name} is hdfs://a/run.* s3:// or gs://"):
        parsed(classes_of("mnist")[0], f"--{name}=hdfs://a/run")
    with pytest.raises(UserError, match="has credentials in its URL") as refusal:
        parsed(classes_of("mnist")[0], f"--{name}=s3://me:hunter2@bucket/run")
    assert "hunter2" not in str(refusal.value)
