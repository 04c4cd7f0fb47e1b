import kubernetes_validate
import pytest
import yaml

from official.errors import Stopped, UserError
from official.resnet.settings import ResNetSettings
from official.settings import flags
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


def test_a_mistake_is_not_retried_and_a_worker_has_what_it_needs():
    *_, job = yaml.safe_load_all((ROOT / "utils/kubernetes.yaml").read_text())
    rules = [rule for rule in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {code: rule["action"] for rule in rules for code in rule["onExitCodes"]["values"]}
    assert actions == {Stopped.status: "Ignore", UserError.status: "FailJob"}

    pod = job["spec"]["template"]["spec"]
    [worker] = pod["containers"]
    volumes = {volume["name"]: volume for volume in pod["volumes"]}
    writable = {
        mount["mountPath"]: volumes[mount["name"]]
        for mount in worker["volumeMounts"]
        if not mount.get("readOnly")
    }
    [cache] = [entry["value"] for entry in worker["env"] if entry["name"] == "XDG_CACHE_HOME"]
    assert "persistentVolumeClaim" in writable[cache.rpartition("/")[0]]
    assert writable["/dev/shm"]["emptyDir"]["medium"] == "Memory"
    assert set(worker["resources"]["requests"]) == {"cpu", "memory"}
