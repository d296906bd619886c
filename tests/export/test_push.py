"""The hub's real client, against a stand-in on loopback."""

import base64
import json

import pytest

from nbfinetune import InputError
from tests.export.conftest import stand_in
from tests.training import cli

pytestmark = pytest.mark.slow


class Hub:
    def __init__(self):
        self.address, self.private, self.files = None, {"me/open": False}, {}

    def respond(self, method, path, fields):
        if path == "/api/repos/create":
            repo = f"{fields['organization']}/{fields['name']}"
            status = 409 if repo in self.private else 200
            self.private.setdefault(repo, fields.get("private") or fields.get("visibility") == "private")
            return status, {"url": f"{self.address}/{repo}"}
        if path == "/api/validate-yaml":
            return 200, {}
        _, _, _, owner, name, *action = path.split("/")
        match action[:1]:
            case []:
                return 200, {"id": f"{owner}/{name}", "private": self.private[f"{owner}/{name}"]}
            case ["tree"]:
                return 200, [{"type": "file", "path": file, "size": 1, "oid": "0"} for file in self.files]
            case ["preupload"]:
                modes = {"uploadMode": "regular", "shouldIgnore": False}
                return 200, {"files": [{"path": file["path"]} | modes for file in fields["files"]]}
        for line in map(json.loads, fields["raw"].splitlines()):
            if line["key"] == "file":
                self.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del self.files[line["value"]["path"]]
        return 200, {"commitUrl": f"{self.address}/{owner}/{name}/commit/0", "commitOid": "0"}


def test_a_push_is_private_and_replaces_the_last_ones_weights(tmp_path, run, monkeypatch):
    hub = Hub()
    with stand_in(hub.respond) as hub.address:
        settings = {"HF_ENDPOINT": hub.address, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "1"}
        for name, value in (settings | {"HF_TOKEN": "for-the-stand-in"}).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(InputError, match="me/open exists and is public"):
            run.push("me/open")
        assert not hub.files

        assert cli("push", "count", "me/counter", "--adapter").stdout == f"{hub.address}/me/counter\n"
        assert {"adapter_model.safetensors", "README.md"} <= hub.files.keys()
        run.push("me/counter")
        assert hub.private["me/counter"]
        assert hub.files == {path.name: path.read_bytes() for path in run.merge().iterdir()}

        monkeypatch.delenv("HF_TOKEN")
        with pytest.raises(InputError, match="hf auth login"):
            run.push("me/counter")
