"""MLflow's real clients for its two Unity Catalog stores, against stand-ins on loopback.

The stand-ins answer as MLflow's source and its protocol files expect. They have met no real server.
"""

import re

import pytest

from nbfinetune import InputError, RunError
from tests.export.conftest import stand_in

pytestmark = pytest.mark.slow
NAME = "main.default.counter"


class Catalog:
    """Has the one schema main.default. Like the real one, it makes a version before its files arrive."""

    def __init__(self, storage):
        self.storage, self.address = storage, None
        self.exists, self.refuses_files = False, False
        self.versions, self.made, self.settings = {}, 0, []

    def create_model(self, name):
        if not name.startswith("main.default."):
            return 404, {"error_code": "NOT_FOUND", "message": "Schema not found"}
        if self.exists:
            return 409, {"error_code": "ALREADY_EXISTS", "message": "Model already exists"}
        self.exists = True
        return 200, {}

    def create_version(self, fields):
        self.made += 1
        kept = {key: fields[key] for key in ("source", "run_id")}
        self.versions[self.made] = kept | {"version": self.made, "status": "PENDING_REGISTRATION"}
        return self.versions[self.made]

    def open_source(self, method, path, fields):
        number = int(found[1]) if (found := re.search(r"/versions/(\d+)", path)) else None
        match method, path.removeprefix("/api/2.1/unity-catalog/models").replace(f"/{NAME}", "/M"):
            case "POST", "":
                return self.create_model("{catalog_name}.{schema_name}.{name}".format(**fields))
            case "POST", "/versions":
                place = "/dev/null/full" if self.refuses_files else self.storage
                return 200, self.create_version(fields) | {"storage_location": f"file://{place}"}
            case "PATCH", _ if path.endswith("/finalize"):
                self.versions[number]["status"] = "READY"
                return 200, self.versions[number]
            case "GET", "/M/versions":
                return 200, {"model_versions": list(self.versions.values())}
            case "GET", "/M":
                return 200, {"name": "counter"}
            case "DELETE", "/M":
                self.exists = False
                return 200, {}
            case "DELETE", _:
                del self.versions[number]
                return 200, {}
        return 404, {"error_code": "ENDPOINT_NOT_FOUND", "message": path}

    def databricks(self, method, path, fields):
        def shown(version):
            return version | {"name": NAME, "version": str(version["version"])}

        match method, path.removeprefix("/api/2.0/").removeprefix("mlflow/unity-catalog/"):
            case "POST", "registered-models/create":
                return self.create_model(fields["name"])
            case "POST", "model-versions/create":
                return 200, {"model_version": shown(self.create_version(fields))}
            case "POST", "model-versions/generate-temporary-credentials":
                return 200, {"credentials": {"storage_mode": "DEFAULT_STORAGE"}}
            case "POST", "fs/create-upload-url":
                return 200, {"url": f"{self.address}/files/{fields['path'].split('/', 6)[6]}"}
            case "PUT", _ if self.refuses_files:
                return 400, {}
            case "PUT", _:
                (file := self.storage / path.removeprefix("/files/")).parent.mkdir(
                    parents=True, exist_ok=True
                )
                file.write_bytes(fields["raw"])
            case "POST", "model-versions/finalize":
                self.versions[int(fields["version"])]["status"] = "READY"
                return 200, {"model_version": shown(self.versions[int(fields["version"])])}
            case "GET", "registered-models/get":
                return 200, {"registered_model": {"name": NAME}}
            case "GET", "model-versions/search":
                return 200, {"model_versions": [*map(shown, self.versions.values())]}
            case "POST", "model-versions/set-tag" | "registered-models/alias":
                self.settings.append(fields)
            case "DELETE", "model-versions/delete":
                del self.versions[int(fields["version"])]
            case "DELETE", "registered-models/delete":
                self.exists = False
            case _:
                return 404, {"error_code": "NOT_FOUND", "message": path}
        return 200, {}


@pytest.mark.parametrize("store", ["open_source", "databricks"])
def test_a_model_is_registered_once_and_a_failure_leaves_nothing(tmp_path, run, home, monkeypatch, store):
    from mlflow.models import Model

    catalog = Catalog(tmp_path / "storage")
    with stand_in(getattr(catalog, store)) as catalog.address:
        extras = {}
        monkeypatch.setenv("MLFLOW_REGISTRY_URI", f"uc:{catalog.address}")
        if store == "databricks":
            extras = {"alias": "champion", "tags": {"team": "search"}}
            monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks-uc")
            monkeypatch.setenv("MLFLOW_ENABLE_DB_SDK", "false")  # which could look for other logins
            monkeypatch.setenv("DATABRICKS_HOST", catalog.address)
            monkeypatch.setenv("DATABRICKS_TOKEN", "for-the-stand-in")
        with pytest.raises(InputError, match=r"refuses the name main\.missing\.counter.*Schema not found"):
            run.register("main.missing.counter")
        assert not (run.folder / "exports" / "merged").exists()

        catalog.refuses_files = True
        with pytest.raises(RunError, match="did not take the model"):
            run.register(NAME)
        assert (catalog.made, catalog.versions, catalog.exists) == (1, {}, False)

        catalog.refuses_files = False
        assert run.register(NAME).version == run.register(NAME, **extras).version == 2
    assert [version["status"] for version in catalog.versions.values()] == ["READY"]
    assert Model.load(catalog.storage).signature.outputs
    assert (catalog.storage / "model" / "model.safetensors").is_file()
    assert len(list(home.glob("mlflow-artifacts/**/model.safetensors"))) == 1
    if extras:
        version = {"name": NAME, "version": "2"}
        assert catalog.settings == [
            version | {"key": "team", "value": "search"},
            version | {"alias": "champion"},
        ]
