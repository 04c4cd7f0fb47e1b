"""Whole commands whose data and folder are in a bucket."""

import json
import re
from pathlib import Path

import keras
import numpy as np
import pytest

from official import api
from official.errors import RunError
from official.files.buckets import client
from tests.datasets.writers import write_class_folders
from tests.support import processes, run
from tests.support.processes import PYTHON

pytestmark = pytest.mark.slow
TINY = "--resnet_size 9 --image_size 16 --batch_size 8 --bn_group_size 4 --deterministic"
LONG = "--train_epochs 8 --checkpoint_every_steps 2"
RESNET = (PYTHON, "-m official.resnet", TINY, "--train_epochs 3 --checkpoint_every_steps 2")


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    write_class_folders(folder, train=12, val=3)
    return folder


@pytest.fixture(scope="module")
def data_url(photos, server):
    return server.upload(photos, "photos")


@pytest.fixture(scope="module")
def hash_on_disk(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    process = processes.finish(*RESNET, "--data_dir", photos, "--model_dir", folder)
    assert process.status == 0, process.output
    return json.loads((folder / "results.json").read_text())["weights_sha256"]


def on_two_workers(data_url, url, folder):
    """It starts in an empty folder, with an empty cache."""
    Path(folder).mkdir()
    flags = f"--num_workers 2 --data_dir {data_url} --model_dir {url}"
    cache = {"XDG_CACHE_HOME": str(Path(folder, "cache").absolute())}
    return processes.Process(*RESNET, flags, cwd=folder, env=cache)


def stored_hash(server, prefix):
    return json.loads(server.read(f"{prefix}/results.json"))["weights_sha256"]


def checkpoints(server, prefix):
    return [int(re.search(r"\d+", name)[0]) for name in server.names(f"{prefix}/checkpoints")]


def is_upload_of_a_checkpoint(request):
    return request.method == "PUT" and "/checkpoints/" in request.target


def has_saved(proxy):
    """A checkpoint goes in parts, and a last request joins them."""
    return any(
        method == "POST" and "/checkpoints/" in target and "uploadId" in target
        for method, target, _ in proxy.requests
    )


def test_killed_during_an_upload(server, proxy, data_url, prefix, url, hash_on_disk):
    proxy.stalls = lambda request: is_upload_of_a_checkpoint(request) and has_saved(proxy)
    with on_two_workers(data_url, url, "first") as first:
        assert proxy.has_stalled.wait(240), first.output
    proxy.stalls = lambda _: False
    proxy.resume.set()
    [saved] = checkpoints(server, prefix)
    assert 0 < saved < 9

    with on_two_workers(data_url, url, "second") as second:
        assert second.finish().status == 0, second.output
    assert re.search(f"Resuming .*step {saved}", second.output)
    assert stored_hash(server, prefix) == hash_on_disk
    assert not list(Path("second").glob("s3*"))


def test_through_an_unreliable_network(server, proxy, data_url, prefix, url, hash_on_disk):
    proxy.seconds, proxy.faults_every = 0.03, 20
    with on_two_workers(data_url, url, "empty") as process:
        assert process.finish().status == 0, process.output
    assert stored_hash(server, prefix) == hash_on_disk
    assert len(proxy.faults) == 4
    written = [server.read(f"{prefix}/{name}") for name in server.names(prefix)]
    for content in (process.output.encode(), *written):
        assert server.secret.encode() not in content
        assert server.key.encode() not in content


def test_all_that_follows_training(server, data_url, photos, prefix, url):
    trained = run("resnet", TINY, f"--train_epochs 1 --data_dir {data_url} --model_dir {url}/run")
    assert trained["model_dir"] == f"{url}/run"
    assert {"config.json", "metrics.jsonl", "model.weights.h5"} < set(server.names(f"{prefix}/run"))
    assert run("resnet", f"--mode eval --model_dir {url}/run")["eval"] == trained["eval"]
    moved = run("resnet", f"--mode eval --model_dir {url}/run --data_dir", photos)
    assert moved["eval"] == trained["eval"]

    predicted = run("resnet", f"--mode predict --model_dir {url}/run --inputs {data_url}/val/cat")
    assert predicted["predictions"][0]["file"] == f"{data_url}/val/cat/0.jpg"
    loaded = api.load(f"{url}/run")
    assert loaded(f"{data_url}/val/cat/0.jpg")["file"] == f"{data_url}/val/cat/0.jpg"

    for name, file in {"saved_model": "saved_model.pb", "keras": "model.keras"}.items():
        flags = f"--export_dir {url}/{name} --export_format {name}"
        run("resnet", f"--mode export --model_dir {url}/run", flags)
        assert file in server.names(f"{prefix}/{name}")

    run("resnet", TINY, f"--train_epochs 1 --pretrained {url}/run --model_dir b --data_dir", photos)
    compared = processes.finish(PYTHON, f"-m official.compare {url}/run b --output_dir {url}/both")
    assert compared.status == 0, compared.output
    assert server.names(f"{prefix}/both")
    assert not list(Path().glob("s3*"))


def test_a_fit_resumes_from_a_bucket(url):
    def fit(epochs, **flags):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([2]), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        x = np.float32(np.arange(32).reshape(16, 2))
        history = api.fit(model, x, x[:, 0], batch_size=4, epochs=epochs, verbose=0, **flags)
        return history.history, [weight.tolist() for weight in model.get_weights()]

    fit(1, model_dir=url)
    assert fit(2, model_dir=url) == fit(2)


@pytest.mark.parametrize("flag", ["--data_dir", "--model_dir"])
def test_a_wrong_key_and_a_missing_bucket(flag, server, url, monkeypatch):
    with pytest.raises(RunError, match="There is no bucket s3://absent"):
        run("resnet", TINY, flag, "s3://absent/a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
    with pytest.raises(RunError, match="Check AWS_ACCESS_KEY_ID") as refusal:
        run("resnet", TINY, flag, url)
    assert server.key not in str(refusal.value)


def after_a_checkpoint(proxy, act):
    """Calls `act` once, at the first request after a checkpoint has arrived."""

    def watch(_):
        if has_saved(proxy):
            proxy.stalls = lambda _: False
            act()
        return False

    proxy.stalls = watch


def test_an_outage_loses_nothing_that_was_saved(server, proxy, data_url, prefix, url, monkeypatch):
    monkeypatch.setattr(client, "SECONDS_TO_RETRY", 1)
    command = "resnet", TINY, f"{LONG} --data_dir {data_url} --model_dir {url}"
    after_a_checkpoint(proxy, lambda: setattr(proxy, "is_down", True))
    with pytest.raises(RunError, match="s3://samestep has not been reachable"):
        run(*command)
    assert checkpoints(server, prefix)
    proxy.is_down = False
    on_disk = run("resnet", TINY, f"{LONG} --data_dir {data_url}")
    assert run(*command)["weights_sha256"] == on_disk["weights_sha256"]


def test_an_object_that_changes_in_mid_run(server, proxy, photos, prefix, url):
    data_url = server.upload(photos, f"{prefix}/data")
    key, other = f"{prefix}/data/train/cat/0.jpg", (photos / "val/dog/0.jpg").read_bytes()
    after_a_checkpoint(proxy, lambda: server.write(key, other))
    with pytest.raises(RunError, match=f"{key} has been changed"):
        run("resnet", TINY, f"{LONG} --data_dir {data_url} --model_dir {url}/run --skip_bad_files")


def test_a_script_ends_while_examples_are_on_their_way(proxy, data_url, tmp_path):
    proxy.seconds = 0.3
    (tmp_path / "script.py").write_text(
        "from official import files\n"
        "from official.datasets import order, pipeline\n"
        "from tests.datasets.reading import resnet\n"
        f"files.list_once({data_url!r})\n"
        f"source, plan = resnet({data_url!r}).train, order.Plan(24, 24, 1)\n"
        "reader = pipeline.LocalBatchReader(source, plan, 0, seed=0, shuffle=True, epochs=9)\n"
        "reader.read()\n"
    )
    process = processes.finish(PYTHON, "script.py", timeout=90)
    assert process.status == 0, process.output
