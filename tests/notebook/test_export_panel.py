"""The export panel, in real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.training import start

pytestmark = pytest.mark.slow


def test_the_buttons_merge_and_register_under_the_name_in_the_fields(lab, tiny_model, chats):
    from mlflow import MlflowClient

    run = start(tiny_model, chats, "picked")
    lab.open(
        "import sys, nbfinetune\nnbfinetune.Run('picked').export_panel()", "print('torch' in sys.modules)"
    )
    lab.run(0)
    panel = lab.page.locator(".nbf-panel")
    lab.field("Catalog").fill("main")
    lab.button("Register").click()
    expect(panel.get_by_role("alert")).to_contain_text("both a catalog and a schema")

    lab.button("Merge").click()
    expect(panel.get_by_role("status")).to_contain_text(f"is in {run.folder / 'exports' / 'merged'}")
    lab.field("Schema").fill("default")
    lab.field("Alias").fill("champion")
    lab.button("Register").click()
    expect(panel.get_by_role("status")).to_contain_text("Registered as models:/main.default.picked/1")
    store = f"sqlite:///{run.folder.parents[1]}/mlflow.db"
    assert MlflowClient(store, store).get_model_version_by_alias("main.default.picked", "champion")
    assert lab.run(1) == "False\n"
