"""In JupyterLab: what is typed into the panel and the chat is kept, and leads to a registered model."""

import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from nbfinetune import Run
from tests.notebook.written_run import WrittenRun
from tests.servers import free_port, mlflow_server
from tests.training import wait_until

pytestmark = pytest.mark.slow

LOAD = "%load_ext nbfinetune\nimport nbfinetune"
BROKEN_LINKS = """() => [...document.querySelectorAll(".jupyter-widgets-disconnected")]
    .filter((node) => node.checkVisibility() && getComputedStyle(node, "::before").display !== "none")
    .filter((node) => getComputedStyle(node, "::before").content.length === 3).length"""


@pytest.fixture
def lab(lab):
    lab.page.set_viewport_size({"width": 1280, "height": 800})
    return lab


def cell(lab):
    return lab.page.locator(".nbf-cell pre")


def test_a_panel_returns_as_it_was_left_and_no_secret_is_saved(lab):
    recipe = "{'data': 'chats.jsonl', 'compute': {'env': {'KEY': 'from' + '-the-code'}}}"
    lab.open(f"{LOAD}\npanel = nbfinetune.Panel({recipe})\npanel", "print(panel.recipe.model_dump_json())")
    lab.run(0)
    lab.field("LoRA rank").fill("4")
    expect(cell(lab)).to_contain_text("r: 4")
    lab.save()
    lab.reload()  # from here on JupyterLab itself drops the kernel's updates of the outputs
    lab.field("Run name").fill("kept")
    lab.field("Steps").fill("77")
    expect(cell(lab)).to_contain_text("max_steps: 77")
    expect(lab.page.locator(".nbf-still").first).to_contain_text("max_steps: 77")
    assert "max_steps: 77" in json.dumps(lab.save()["cells"][0]["outputs"])
    assert "from-the-code" not in lab.path.read_text()

    lab.restart_kernel()
    lab.reload()
    expect(lab.page.locator(".nbf-still").first).to_be_visible()
    lab.wait_until_idle()
    lab.run(0)
    expect(lab.field("Steps")).to_have_value("77")
    expect(lab.field("Run name")).to_have_value("kept")
    recipe = json.loads(lab.run(1))
    assert (recipe["lora"]["r"], recipe["compute"]["env"]) == (4, {"KEY": "from-the-code"})
    lab.button("Reset").click()
    expect(lab.field("Steps")).to_have_value("")


def test_widgets_whose_kernel_is_gone_offer_no_button(lab):
    run = WrittenRun("some")
    run.folder.recipe_file.write_text("model: org/model\ndata: org/data\n")
    run.end()
    shown = "nbfinetune.Chat('some'), nbfinetune.Run('some').export_panel()"
    lab.open(f"{LOAD}\nnbfinetune.Panel()", f"display({shown})")
    for end_the_kernel in (lab.restart_kernel, lab.shut_down_kernel):
        lab.run(0)
        lab.run(1)
        for label in ("Start", "Send", "Register"):
            expect(lab.button(label)).to_be_visible()
        end_the_kernel()
        expect(lab.page.locator(".nbf button:visible")).to_have_count(0)
        expect(lab.page.get_by_text("Run this cell to show the panel again")).to_be_visible()
        assert lab.page.evaluate(BROKEN_LINKS) == 0


def test_what_is_typed_under_edit_and_in_the_form_is_all_kept(lab):
    lab.open(f"{LOAD}\nnbfinetune.Panel({{'data': 'chats.jsonl', 'train': {{'max_steps': 10}}}})")
    lab.run(0)
    editor = lab.field("The cell")

    def edit(old, new):
        lab.button("Edit").click()
        editor.fill(editor.input_value().replace(old, new))

    edit("max_steps: 10", "max_steps: 20")
    lab.field("LoRA rank").fill("4")
    expect(cell(lab)).to_contain_text("r: 4")
    lab.button("Apply").click()
    expect(lab.field("Steps")).to_have_value("20")
    expect(lab.field("LoRA rank")).to_have_value("4")

    edit("max_steps: 20", "max_steps: 30")
    lab.button("Cancel").click()
    lab.button("Edit").click()
    expect(editor).to_have_value(re.compile("max_steps: 20"))
    lab.button("Cancel").click()

    edit("max_steps: 20", "max_steps: 40")
    lab.button("Start").click()  # there is no such file
    expect(lab.field("Steps")).to_have_value("40")


def test_insert_below_takes_what_is_typed_under_edit(lab):
    lab.open(f"{LOAD}\nnbfinetune.Panel({{'data': 'chats.jsonl', 'train': {{'max_steps': 10}}}})")
    lab.run(0)
    lab.button("Edit").click()
    lab.field("The cell").fill(lab.field("The cell").input_value().replace("max_steps: 10", "max_steps: 20"))
    lab.button("Insert below").click()
    expect(lab.page.locator(".jp-Cell")).to_have_count(2)
    assert "max_steps: 20" in lab.sources()[1]


def test_a_chat_message_that_is_refused_stays_in_the_box(lab):
    run = WrittenRun("early")
    run.folder.recipe_file.write_text("model: org/model\ndata: org/data\n")
    lab.open(f"{LOAD}\nnbfinetune.Chat('early')")
    lab.run(0)
    box, problem = lab.page.get_by_label("Message", exact=True), lab.page.locator(".nbf-chat .nbf-error")
    box.fill("A long question")
    box.press("Enter")
    run.end()
    expect(problem).to_contain_text("has no result yet")
    expect(box).to_have_value("A long question")

    run.folder.output.mkdir()  # now the message is taken, and then the models cannot be loaded
    box.press("Enter")
    expect(problem).not_to_contain_text("has no result yet")
    expect(problem).to_be_visible()
    expect(box).to_have_value("A long question")


def test_the_mouse_leads_from_the_panel_to_a_model_in_a_real_mlflow_server(
    lab, tiny_model, chats, tmp_path, empty_store
):
    from mlflow import MlflowClient

    shutil.copy(chats, lab.root / "picked.jsonl")
    address = f"http://127.0.0.1:{(port := free_port())}"
    recipe = {"model": str(tiny_model), "train": {"max_steps": 3}}
    set_up = f"{LOAD}\n%env MLFLOW_TRACKING_URI={address}"
    lab.open(set_up, f"nbfinetune.Panel({recipe!r})", "print(run.name)")
    lab.run(0)
    lab.run(1)
    lab.button("Data and columns").click()
    lab.page.locator(".nbf-options button", has_text="picked.jsonl").click()
    lab.button("Preview data").click()
    expect(lab.page.locator(".nbf-preview")).to_be_visible()
    lab.button("Start").click()
    expect(lab.page.locator(".nbf-state")).to_be_in_viewport()
    with mlflow_server(tmp_path, port, empty_store):
        expect(lab.page.locator(".nbf-state")).to_have_text("finished")
        expect(lab.page.get_by_label("Loss", exact=True)).to_be_in_viewport(ratio=1)
        name = lab.run(2).strip()
        lab.page.locator(".nbf-next").get_by_role("button", name="Register").click()
        expect(lab.field("Name")).to_have_value(name)
        expect(lab.page.locator(".nbf-panel").last).to_be_in_viewport(ratio=1)
        lab.page.locator(".nbf-panel").last.get_by_role("button", name="Register").click()
        expect(lab.page.get_by_text(f"Registered as models:/{name}/1")).to_be_visible()
        expect(lab.page.locator(".nbf-panel").last.get_by_role("button", name="Register")).to_be_focused()
        assert MlflowClient(address, address).get_model_version(name, "1").status == "READY"

    log = (Run(name).folder / "attempts/1/rank-0.log").read_text()
    assert [line.split()[:2] for line in log.splitlines()] == [["step", f"{n}/3"] for n in (1, 2, 3)]
    lab.restart_kernel()
    lab.run(0)
    lab.run(1)
    # A view is drawn only when it is nearly in sight, and the panel above it is still growing.
    drawn = "(slot) => (slot.scrollIntoView(), slot.querySelector('.nbf-name')?.textContent)"
    assert wait_until(lambda: lab.page.locator(".nbf-started").evaluate(drawn)) == name
