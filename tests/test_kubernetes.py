import kubernetes_validate
import pytest
import yaml

from official.command import flags
from official.resnet.settings import ResNetSettings
from tests.support import ROOT


def test_the_manifest_fits_the_schema_and_its_flags_exist():
    *_, job = documents = list(yaml.safe_load_all((ROOT / "utils/kubernetes.yaml").read_text()))
    for document in documents:
        kubernetes_validate.validate(document, "1.32", strict=True)
    arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
    given = flags.parse(
        ResNetSettings, [word.replace("$(WORKER_INDEX)", "1") for word in arguments]
    )
    assert len(given["worker_hosts"]) == job["spec"]["completions"]
    job["spec"]["completion"] = 2
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(job, "1.32", strict=True)
