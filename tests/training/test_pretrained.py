"""Why pretrained weights could not be had. The hub is a server of the test's own."""

import http.server
import json
import threading
from pathlib import Path

import pytest
from huggingface_hub import constants

from official.errors import UserError
from official.resnet.settings import ResNetSettings
from official.training.pretrained import Pretrained, downloaded_commit

CONFIGS = {
    "a/vit": {"architecture": "vit_tiny_patch16_224"},
    "a/pickled": {"architecture": "resnet18"},
}
ASKED = []


class Hub(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        name, _, revision_and_file = self.path.strip("/").partition("/resolve/")
        revision, _, file = revision_and_file.partition("/")
        ASKED.append((revision, file))
        content = json.dumps(CONFIGS.get(name)).encode()
        is_there = name in CONFIGS and file == "config.json"
        self.send_response(200 if is_there else 403 if name == "a/blocked" else 404)
        if not is_there and name != "a/blocked":
            self.send_header("X-Error-Code", "EntryNotFound" if name in CONFIGS else "RepoNotFound")
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        yield
        server.shutdown()


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/vit", "holds vit_tiny_patch16_224, not resnet"),
        ("a/pickled", "is on Hugging Face, but has no model.safetensors"),
        ("a/typo", "has no model a/typo"),
        ("a/blocked", "Could not get a/blocked .*Check the network"),
    ],
)
def test_each_cause_has_its_message(hub, name, message):
    with pytest.raises(UserError, match=message):
        Pretrained.find(name, "resnet")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"architecture": "resnet50d"}, "holds resnet50d"),
        ({"architecture": "resnet26"}, "none of the ResNets"),
        ({"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3}}, "preprocessing"),
        ({"architecture": 5}, "no readable config.json"),
    ],
)
def test_timms_other_networks_are_refused(config, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(UserError, match=message):
        ResNetSettings.create({"pretrained": str(tmp_path)})


def test_a_revision_is_asked_for_and_the_weights_are_of_the_configs_commit(hub):
    Path("a").mkdir()  # It must not hide the hub's owner of that name.
    ASKED.clear()
    with pytest.raises(UserError, match=r"has no model\.safetensors"):
        Pretrained.find("a/pickled@v1", "resnet")
    assert ASKED[0] == ("v1", "config.json")
    assert ASKED[-1] == ("0" * 40, "model.safetensors")
    assert downloaded_commit("a/pickled@v1") == "0" * 40
