"""`utils/kubernetes.yaml`, before a real API server on loopback. No pod is run."""

import contextlib
import secrets
import shutil
import subprocess
from pathlib import Path

import pytest
import requests
import yaml

from official.distribute.cluster import split_address
from official.errors import Stopped, UserError
from official.resnet.settings import ResNetSettings
from official.settings import flags
from tests.support import ROOT, processes, require
from tests.support.processes import Process

COLLECTIONS = {
    "Service": "api/v1/namespaces/default/services",
    "NetworkPolicy": "apis/networking.k8s.io/v1/namespaces/default/networkpolicies",
    "Job": "apis/batch/v1/namespaces/default/jobs",
}


def manifest():
    return list(yaml.safe_load_all((ROOT / "utils/kubernetes.yaml").read_text()))


@pytest.fixture
def create():
    """Returns a function that posts an object to a new cluster."""
    is_installed = all(map(shutil.which, ("etcd", "kube-apiserver", "openssl")))
    require(is_installed, "there is no API server: `make test-clusters` installs it by micromamba")
    clients, peers, address = processes.free_addresses(3)
    token = secrets.token_hex(16)
    Path("tokens.csv").write_text(f"{token},tester,1,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "key.pem", "2048"], check=True, timeout=60)
    etcd = (
        f"etcd --listen-client-urls http://{clients} --advertise-client-urls http://{clients}",
        f"--listen-peer-urls http://{peers} --initial-advertise-peer-urls http://{peers}",
        f"--initial-cluster default=http://{peers}",
    )
    api_server = (
        f"kube-apiserver --etcd-servers http://{clients} --cert-dir . --token-auth-file tokens.csv",
        f"--bind-address 127.0.0.1 --secure-port {split_address(address)[1]}",
        "--advertise-address 127.0.0.1 --endpoint-reconciler-type none",
        "--service-account-key-file key.pem --service-account-signing-key-file key.pem",
        f"--service-account-issuer https://{address} --service-cluster-ip-range 10.0.0.0/24",
    )

    with Process(*etcd), Process(*api_server) as server, requests.Session() as session:
        session.trust_env = False
        session.verify = "apiserver.crt"
        session.headers["Authorization"] = f"Bearer {token}"

        def is_ready():
            with contextlib.suppress(OSError):
                return session.get(f"https://{address}/api/v1/namespaces/default", timeout=5).ok

        assert processes.until(is_ready, 120), server.output

        def create(document):
            url = f"https://{address}/{COLLECTIONS[document['kind']]}?fieldValidation=Strict"
            return session.post(url, json=document, timeout=60)

        yield create


@pytest.mark.slow
def test_the_api_server_accepts_the_manifest_and_refuses_a_wrong_one(create):
    *_, misspelled = manifest()
    misspelled["spec"]["completion"] = 2
    assert "unknown field" in create(misspelled).json()["message"]
    *_, contradictory = manifest()  # This fits the schema.
    contradictory["spec"]["template"]["spec"]["restartPolicy"] = "OnFailure"
    assert "podFailurePolicy" in create(contradictory).json()["message"]

    for answer in map(create, manifest()):
        assert (answer.status_code, answer.headers.get("Warning")) == (201, None), answer.text


def test_the_manifests_flags_exist():
    *_, job = manifest()
    arguments = job["spec"]["template"]["spec"]["containers"][0]["args"]
    given = flags.parse(
        ResNetSettings, [word.replace("$(WORKER_INDEX)", "1") for word in arguments]
    )
    assert len(given["worker_hosts"]) == job["spec"]["completions"]


def test_a_mistake_is_not_retried_and_a_worker_has_what_it_needs():
    *_, job = manifest()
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
