"""From the loss curve to the rows, and on to a fork, in JupyterLab."""

import pytest
from playwright.sync_api import expect

from nbfinetune import Run
from tests.notebook.written_run import SPIKE, long_run_with_a_spike, plant_rows
from tests.train.test_rows import colours
from tests.training import curve, start

pytestmark = pytest.mark.slow
MARKUP = '<img class="planted" src="x">'


def test_a_click_on_a_spike_shows_its_row_while_training_and_with_no_kernel(lab):
    plant_rows(run := long_run_with_a_spike("long"), MARKUP)
    lab.open_launcher()
    lab.command("nbfinetune:open", names=["long"])
    lab.wait_for_point(SPIKE)
    lab.page.mouse.click(*lab.place_of(SPIKE, 50), delay=50)
    rows = lab.page.locator(".nbf-step-rows")
    expect(rows).to_contain_text("2 rows of step 12,344")
    assert rows.locator("tbody td").all_text_contents()[:4] == ["99", "rows.jsonl:3", "Question 3", MARKUP]
    assert lab.page.locator(".planted").count() == 0 and lab.console_errors == []
    run.end()


def test_a_cells_view_leads_from_a_row_to_its_tokens_the_suspects_and_a_fork(lab, tiny_model, tmp_path):
    run = start(tiny_model, colours(tmp_path / "rows.jsonl"), "first").wait()
    lab.open("import nbfinetune\nnbfinetune.Run('first')")
    lab.run(0)
    lab.wait_for_point(6)
    lab.page.mouse.click(*lab.place_of(3, curve(run)[3]), delay=50)
    worst = run.rows.query("step == 3").sort_values("loss").iloc[-1]
    first = lab.page.locator(".nbf-step-rows tbody tr").first
    expect(first).to_contain_text(f"rows.jsonl:{worst.line}")
    first.get_by_role("button", name="Inspect").click()
    expect(lab.page.get_by_text(f"line {worst.line}. Trained tokens")).to_be_visible()
    lab.button("Find wrong rows").click()
    expect(lab.page.locator("table.dataframe")).to_contain_text("model_answer")
    lab.button("Fork").click()
    expect(lab.page.locator(".jp-Cell", has_text=".fork(max_steps=12)")).to_have_count(1)
    lab.run(next(n for n, source in enumerate(lab.sources()) if ".fork(" in source))
    expect(lab.page.locator(".nbf-run", has_text="first-fork")).to_have_count(1)
    assert lab.wait_for_step(12) == list(range(7, 13)) == list(curve(Run("first-fork")))
    assert lab.line(name="parent")["x"] == list(range(1, 7))

    lab.show_sidebar()
    lab.row("first").get_by_label("Insert cells to find wrong rows and fork").click()
    expect(lab.page.locator(".jp-Cell", has_text="exclude=[]")).to_have_count(1)
