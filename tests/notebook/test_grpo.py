"""GRPO from a cell and from the panel, in JupyterLab."""

import json

import pytest
from playwright.sync_api import expect

from nbfinetune import Run
from tests.train import grpo
from tests.training import wait_until

pytestmark = pytest.mark.slow

SETUP = f"""%load_ext nbfinetune
import nbfinetune
rows = {json.dumps([row | {"question": row["question"] + " <b>now</b>"} for row in grpo.ROWS])}

def letters(completion, letter):
    return sum(map(str.isalpha, completion))

def short(completion_ids):
    return -len(completion_ids)
"""


def shown_rollouts(lab):
    rows = lab.page.locator(".nbf-rollouts tbody tr").all()
    return [(float(texts[0]), texts[-1]) for row in rows for texts in [row.locator("td").all_text_contents()]]


def check_browser(lab, run):
    browser = lab.page.locator(".nbf-rollouts")
    expect(browser).to_contain_text("step 3")
    browser.get_by_role("slider").fill("2")
    expect(browser).to_contain_text("step 2")
    browser.get_by_role("combobox").select_option(index=1)
    own = run.rollouts.query("step == 2 and group == 1").sort_values("reward", ascending=False, kind="stable")
    expect(browser.locator(".nbf-asked")).to_have_text(own["prompt"].iloc[0])
    assert shown_rollouts(lab) == [
        (pytest.approx(reward, abs=0.01), text) for reward, text in own[["reward", "completion"]].values
    ]
    assert browser.locator("b").count() == 0


def test_the_panel_picks_rewards_previews_them_and_shows_the_rollouts(lab, tmp_path):
    lab.open(SETUP, "nbfinetune.Panel()")
    lab.run(0)
    lab.run(1)
    expect(lab.field("Reward")).to_be_hidden()
    lab.field("Task").select_option("GRPO (rewards)")
    offered = "(input) => [...(input.list?.options ?? [])].map((option) => option.value)"
    wait_until(lambda: lab.field("Reward").evaluate(offered))
    assert lab.field("Reward").evaluate(offered) == ["$letters", "$short"]
    typed = {"Base model": str(grpo.save_model(tmp_path / "model")), "Dataset": "$rows", "Run name": "picked"}
    typed |= {"Reward": "$letters: 1, $short: 0.1", "Steps": "3", "Eval data": "2", "Completion tokens": "12"}
    for label, text in typed.items():
        lab.field(label).fill(text)
    lab.field("GPUs").select_option("0 (CPU)")
    expect(lab.page.locator(".nbf-cell pre")).to_contain_text("max_completion_length: 12")
    lab.button("Preview data").click()
    expect(lab.page.locator(".nbf-preview")).to_contain_text("short -12, 12 tokens, cut off")

    lab.button("Start").click()
    expect(lab.page.locator(".nbf-state").last).to_have_text("finished")
    check_browser(lab, run := Run("picked"))
    expect(lab.page.get_by_label("Sampler gap", exact=True)).to_be_attached()
    titles = lab.page.locator(".nbf-plot .nbf-title").all_text_contents()
    assert titles[:3] == ["Reward", "Reward: letters", "Reward: short"]
    assert {"Length", "Share cut off", "Equal groups", "Sampler gap"} <= {*titles}
    lab.page.locator(".nbf-plot").first.scroll_into_view_if_needed()
    expect(lab.page.locator(".nbf-plot").first).to_contain_text("eval")
    wait_until(lambda: 3 in (lab.line("Reward") or {}).get("x", []))
    assert lab.line("Reward")["y"] == list(run.metrics["reward"].dropna())
    expect(lab.page.locator(".nbf-symptoms")).to_be_empty()


def test_a_cell_shows_rollouts_with_widgets_alone_and_an_error_has_the_cells_line(plain_lab, tmp_path):
    lab, keys = (
        plain_lab,
        f"model: {grpo.save_model(tmp_path / 'model')}\ndata: $rows\ncompute: {{gpus: 0}}\n",
    )
    keys += "train: {max_steps: 3, max_completion_length: 12}\n"
    lab.open(
        f"{SETUP}\ndef broken(completion, letter):\n    return completion + len(letter)",
        f"%%finetune run --name cell --wait\n{keys}reward: {{$letters: 1, $short: 0.1}}",
        f"%%finetune other --name broken\n{keys}reward: $broken",
    )
    lab.run(0)
    lab.run(1)
    check_browser(lab, Run("cell"))
    lab.run(2)
    error = lab.page.locator(".nbf-run").last.locator("pre.nbf-error")
    for text in ("Cell In[1], line 12, in broken", "return completion + len(letter)", "The completion was: "):
        expect(error).to_contain_text(text)
