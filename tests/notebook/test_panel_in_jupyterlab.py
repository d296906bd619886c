import json
import re
import shutil

import pytest
from playwright.sync_api import expect

from nbfinetune import Run
from tests.notebook.hub import hub
from tests.notebook.test_labextension import LOAD, MARKUP, state

pytestmark = pytest.mark.slow


@pytest.fixture
def own_hub(tmp_path):
    """The lines that point a kernel at it."""
    with hub() as address:
        yield f"%env HF_ENDPOINT={address}\n%env HF_HUB_CACHE={tmp_path}/hub"


def error_beside(lab, label):
    return lab.page.locator(".nbf-field", has=lab.page.get_by_label(label, exact=True)).get_by_role("alert")


def option(lab, text):
    return lab.page.locator(".nbf-options button:visible", has_text=text)


def test_a_model_and_data_are_found_mapped_and_judged_before_any_run(own_hub, lab, tiny_model, tmp_path):
    shutil.copytree(tiny_model, lab.root / "models" / "tiny")
    (lab.root / "sets").mkdir()
    (lab.root / "sets" / "own.csv").write_text(
        f"asked,said\nHello,{MARKUP.replace(chr(34), '')}\nBye,See you\n"
    )
    lab.open(f"{own_hub}\n{LOAD}\npanel = nbfinetune.Panel()\npanel")
    lab.run(0)
    cell, estimate = lab.page.locator(".nbf-cell pre"), lab.page.locator(".nbf-estimate")

    lab.button("Data and columns").press("Enter")
    upload = tmp_path / "big.jsonl"  # more than one message may hold
    upload.write_text((json.dumps({"text": "word " * 1000}) + "\n") * 2500)
    (lab.root / "big.jsonl").write_text("mine")
    lab.page.locator(".nbf-upload input").set_input_files(upload)
    expect(lab.field("Dataset")).to_have_value("big-2.jsonl")
    assert (lab.root / "big-2.jsonl").read_bytes() == upload.read_bytes()
    option(lab, "sets/").click()
    option(lab, "own.csv").click()
    expect(option(lab, "said")).to_contain_text("<img")
    lab.field("Prompt column").fill("asked")
    lab.field("Completion column").fill("said")
    expect(cell).to_contain_text("source: sets/own.csv\n  columns:\n    prompt: asked\n    completion: said")
    lab.button("Data and columns").click()

    lab.button("Models").click()
    expect(option(lab, "Llama-3.2-3B")).to_contain_text(re.compile(r"3\.2B.*llama3\.2.*gated"))
    lab.field("Search the hub").fill("acme")
    lab.field("Search the hub").press("Enter")
    expect(option(lab, "acme/huge")).to_contain_text(re.compile("405B.*mit.*open"))
    expect(option(lab, "acme/speech")).to_have_count(0)
    option(lab, "acme/huge").press("ArrowDown")
    lab.page.keyboard.press("Enter")
    expect(error_beside(lab, "Base model")).to_contain_text("acme/gated is gated. Accept its terms")
    option(lab, "acme/huge").click()
    expect(estimate).to_contain_text(re.compile("It does not fit.*of 406B"))
    option(lab, "models/").click()
    option(lab, "tiny/").click()
    expect(estimate).to_contain_text("It fits.")
    expect(error_beside(lab, "Base model")).to_have_count(0)

    lab.button("Preview data").click()
    expect(lab.page.locator(".nbf-panel details", has_text="Data preview")).to_contain_text("See you")
    expect(estimate).to_contain_text(re.compile(r"Steps\s+1\s*Host memory"))

    lab.button("Advanced").click()
    lab.field("Schedule").select_option("cosine")
    lab.field("Batch size").fill("many")
    expect(error_beside(lab, "Batch size")).to_contain_text("must be a valid integer")
    lab.field("Batch size").fill("1000000")
    lab.field("Max tokens").fill("1000")
    lab.field("Engine").select_option("trl")
    lab.button("Make that change").click()
    expect(lab.field("Accumulation")).not_to_have_value("")
    expect(estimate).to_contain_text("It fits.")

    lab.save()
    lab.reload()
    expect(lab.field("Prompt column")).to_have_value("asked")
    lab.button("Edit").click()
    pasted = "%%finetune mine --name pasted --wait\nmodel: models/tiny\ndata: big.jsonl\nlora: false\n"
    lab.field("The cell").fill(pasted + "train: {adam_beta1: [")
    lab.button("Apply").click()
    expect(lab.page.get_by_role("alert")).to_contain_text("not valid YAML")
    lab.field("The cell").fill(pasted + "train: {adam_beta1: 0.8}\ncompute: {env: {KEY: not-saved}}")
    lab.button("Apply").click()
    expect(lab.field("Method")).to_have_value("Full fine-tune")
    expect(lab.field("Prompt column")).to_have_value("")
    expect(cell).to_contain_text("KEY: not-saved")
    lab.button("Insert below").click()
    expect(lab.page.locator(".nbf-recipe")).to_be_visible()
    compute = "  env:\n    KEY: not-saved\n  gpus: 0\n"
    assert lab.sources()[1] == pasted + "train:\n  adam_beta1: 0.8\ncompute:\n" + compute

    lab.page.locator(".nbf-recipe").click(button="right")
    lab.page.get_by_text("Open This Cell in a Fine-tuning Panel").click()
    expect(lab.page.locator(".jp-Cell")).to_have_count(3)
    lab.run(2)
    expect(cell.last).to_have_text(lab.sources()[1])
    assert lab.page.locator(".planted").count() == 0 and lab.console_errors == []


def test_a_panels_run_is_stopped_in_a_busy_kernel_and_shown_without_one(lab, tiny_model, chats):
    recipe = {"model": str(tiny_model), "data": str(chats), "train": {"max_steps": 1_000_000}}
    lab.open(f"{LOAD}\npanel = nbfinetune.Panel({recipe!r})\npanel", "panel.run.wait();")
    lab.run(0)
    lab.field("Run name").fill("from-panel")
    expect(lab.page.locator(".nbf-cell pre")).to_contain_text("from-panel")
    lab.button("Start").click()
    lab.wait_for_step(1)
    lab.start(1)
    lab.wait_for_step(lab.line()["x"][-1] + 1)
    assert lab.kernel_status() == "busy"
    lab.button("Stop").click()
    expect(state(lab)).to_have_text("stopped")
    lab.wait_until_idle()
    expect(lab.page.locator(".nbf-run")).to_have_count(1)

    lab.save()
    lab.shut_down_kernel()
    lab.reload()
    lab.button("Resume").click()
    lab.wait_for_step(int(Run("from-panel").metrics.step.max()) + 5)
    expect(lab.page.get_by_text("model not found")).to_be_hidden()
