"""In JupyterLab: a view belongs to one run, shows what is so, and leads on."""

import os
import re

import pytest
from playwright.sync_api import expect

from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import hold_lock
from tests.notebook.written_run import WrittenRun, ended_run
from tests.training import wait_until

pytestmark = pytest.mark.slow

LOAD = "%load_ext nbfinetune\nimport nbfinetune"
CLIPPED = """(view) => [
    ...view.querySelectorAll("figcaption b, .nbf-values, .ytick text, .nbf-confusion tr > *"),
].filter((node) => {
    const own = node.getBoundingClientRect();
    const frame = node.closest(".nbf-canvas, .nbf-plot, .nbf-confusion").getBoundingClientRect();
    const cut = node.matches(".nbf-values") && node.scrollWidth > node.clientWidth;
    return cut || own.left < frame.left - 1 || own.right > frame.right + 1;
}).map((node) => node.textContent)"""


@pytest.fixture
def lab(lab):
    lab.page.set_viewport_size({"width": 1280, "height": 800})
    return lab


def test_inserted_cells_reach_their_own_run_when_run_in_turn(lab):
    for name in ("beta", "gamma"):
        ended_run(name, 3).give_result()
    # The two methods only say whom they were called on: what is tested is the way to them.
    lab.open(
        "%load_ext nbfinetune\nfrom nbfinetune import Run\nrun = Run('gamma')\n"
        "Run.merge = Run.register = lambda self, *name: print(self.name, *name)"
    )
    lab.run(0)
    lab.show_sidebar()
    lab.row("beta").get_by_label("Insert merge and register cells").click()
    expect(lab.page.locator(".jp-Cell.jp-mod-active")).to_contain_text("merge()")
    for _ in range(2):
        lab.page.keyboard.press("Shift+Enter")
    expect(lab.page.locator(".jp-OutputArea-output")).to_have_text(["beta", "beta beta"])


def test_the_cursor_is_on_the_set_up_cell_that_an_inserted_recipe_needs(lab):
    lab.open("1")
    lab.show_sidebar().get_by_label("Insert a %%finetune cell").click()
    expect(lab.page.locator(".jp-Cell")).to_have_count(3)
    expect(lab.page.locator(".jp-Cell.jp-mod-active")).to_contain_text("%load_ext nbfinetune")


def test_the_views_of_a_deleted_run_leave_a_new_run_of_its_name_alone(lab):
    old, other = ended_run("same", 5, loss=0.1), ended_run("other", 5, loss=0.5)
    lab.open(f"{LOAD}\nnbfinetune.Run('same')")
    lab.run(0)
    lab.wait_for_step(5)
    sidebar = lab.show_sidebar()
    for name in ("same", "other"):
        sidebar.get_by_label(f"Compare {name}").check()
    sidebar.get_by_label("Compare the ticked runs").click()
    expect(lab.page.locator(".nbf-verdict")).to_contain_text("Best: same")

    old.folder.remove()
    new = WrittenRun("same")
    new.train(9, loss=9.0)
    expect(lab.page.locator(".nbf-standings tbody th")).to_have_text([other.name])
    expect(lab.page.locator(".nbf-verdict")).to_contain_text("Best: other")
    expect(lab.row("same")).to_contain_text("training")
    expect(sidebar.get_by_label("Compare same")).not_to_be_checked()

    lab.page.get_by_role("tab", name=lab.path.name).click()
    view = lab.page.locator(".jp-Notebook .nbf-run")
    expect(view.locator(".nbf-state")).to_have_text("deleted")
    expect(view.locator("button:visible")).to_have_count(0)
    lab.row("same").get_by_role("button", name="same", exact=True).click()
    expect(lab.page.get_by_role("tabpanel", name="same")).to_contain_text("step 9 of 100")
    new.end()


def test_a_row_says_stopping_and_deleting_at_once_and_is_found_by_what_it_says(lab):
    run = WrittenRun("slow")
    run.train(3)
    ended_run("done", 3)
    lab.open_launcher()
    sidebar, row = lab.show_sidebar(), lab.row("slow")
    expect(row).to_contain_text("training")
    sidebar.get_by_role("searchbox").fill("training")
    expect(sidebar.locator(".nbf-open:visible")).to_have_text(["slow"])
    sidebar.get_by_role("searchbox").fill("")

    row.locator(".nbf-open").click()
    row.get_by_label("Stop").click()  # no rank is there to notice
    expect(row).to_contain_text("stopping")
    expect(lab.page.locator(".nbf-state")).to_have_text("stopping")
    run.end("stopped")

    mlflow_at_work = hold_lock(run.folder.tracking_lock)
    row.get_by_label("Delete").click()
    lab.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(row).to_contain_text("deleting")
    expect(lab.page.get_by_role("button", name="Resume")).to_have_count(0)
    os.close(mlflow_at_work)
    expect(row).to_have_count(0)


def test_the_saved_picture_follows_a_run_that_is_resumed_after_a_restart(lab):
    run = ended_run("again", 17, "stopped")
    lab.open(f"{LOAD}\nnbfinetune.Run('again')")
    lab.run(0)
    before = lab.outputs(0)[-1]["data"]
    assert "stopped" in before["text/plain"]
    lab.restart_kernel()
    run.begin(17)
    run.train(23)
    run.end()
    expect(lab.page.locator(".nbf-still")).to_contain_text("again: finished")
    saved = lab.save()["cells"][0]["outputs"][-1]["data"]
    assert re.match("again: finished.*step 40 of 40", "".join(saved["text/plain"]))
    assert saved["image/png"].strip() != before["image/png"] and "stopped" not in lab.path.read_text()


def test_a_tab_that_is_opened_during_a_network_cut_shows_its_run_afterwards(lab):
    ended_run("patient", 3)
    lab.open_launcher()
    lab.show_sidebar()
    expect(lab.row("patient")).to_be_visible()
    lab.page.context.set_offline(True)
    try:
        lab.row("patient").locator(".nbf-open").click()
        expect(lab.page.locator(".nbf-tab p")).to_be_visible()
    finally:
        lab.page.context.set_offline(False)
    expect(lab.page.locator(".nbf-tab .nbf-state")).to_have_text("finished")
    assert lab.wait_for_step(3) == [1, 2, 3]


def test_a_narrow_view_clips_no_number_and_gives_an_ended_runs_peak_memory(lab):
    run = WrittenRun("narrow")
    run.train(20, loss=0.102, grad_norm=0.01234, tokens_per_second=123456.0)
    labels = ["very_negative", "negative", "neutral", "positive", "very_positive"]
    run.evaluate(0.1025, eval_accuracy=0.5, eval_confusion={"labels": labels, "counts": [[100] * 5] * 5})
    EventLog(run.attempt.node_events(0)).write("hardware", time=2e9, cpu_percent=0, memory_gib=0, gpus=[])
    run.end()
    lab.open_launcher()
    lab.command("nbfinetune:open", names=["narrow"])
    lab.wait_for_step(20)
    expect(lab.page.get_by_label("RAM").locator(".nbf-values")).to_have_text("peak 2.0 GiB")
    lab.page.evaluate("window.jupyterapp.shell.collapseLeft()")
    for width in (470, 400):
        lab.page.set_viewport_size({"width": width, "height": 2000})
        drawn = "(all) => all.every((plot) => plot.layout?.width === plot.clientWidth)"
        wait_until(lambda: lab.page.locator(".nbf-canvas").evaluate_all(drawn))  # noqa: B023
        assert lab.page.locator(".nbf-run").evaluate(CLIPPED) == []

    def luminance(colour):
        channels = [((int(colour[n : n + 2], 16) / 255 + 0.055) / 1.055) ** 2.4 for n in (1, 3, 5)]
        return 0.2126 * channels[0] + 0.7152 * channels[1] + 0.0722 * channels[2] + 0.05

    raw = lab.line()["line"]["color"]
    assert len(raw) == 7 and 3 * luminance("#111111") < luminance(raw) < luminance("#ffffff") / 3


def test_the_loss_chart_stays_in_the_window_while_the_output_grows(lab):
    run = WrittenRun("growing")
    tall = "nbfinetune.Run('growing')" + "\n#" * 6
    lab.open(LOAD + "\n#" * 30, tall, "'the next cell'", "#\n" * 30)
    lab.run(0)
    lab.page.locator(".jp-Cell .cm-content").nth(1).click()
    lab.page.keyboard.press("Shift+Enter")
    expect(lab.page.locator(".nbf-state")).to_have_text("training")
    for step in (5, 10):
        run.train(5)
        run.log.write("samples", step=step, answers=[{"prompt": "Why?", "answer": "So.\n" * step}])
        for line in range(4):
            run.log.note(f"Note {line} of step {step}.")
        expect(lab.page.locator(".nbf-samples th").last).to_have_text(f"At step {step}")
        lab.wait_for_point(step)
    expect(lab.page.get_by_label("Loss", exact=True)).to_be_in_viewport(ratio=1)
    expect(lab.page.locator(".nbf-state")).to_be_in_viewport()
    run.end()


def test_a_result_leads_to_the_steps_that_suit_it(lab):
    ended_run("sorter", 3).give_result("classify", eval_rows=0)
    lab.open(f"{LOAD}\nnbfinetune.Run('sorter')")
    lab.run(0)
    expect(lab.page.locator(".nbf-next button")).to_have_text(["Evaluate", "Fork", "Merge", "Register"])
    lab.button("Evaluate").click()  # with no held-out rows, its cell waits for a file's name
    expect(lab.page.locator(".jp-Cell.jp-mod-active")).to_contain_text('Run("sorter").evaluate("test.jsonl")')
    lab.button("Register").click()
    expect(lab.field("Name")).to_have_value("sorter")
    assert lab.outputs(2) == []
