import os
import re

import pytest
from playwright.sync_api import expect

from nbfinetune import Run, Sweep
from nbfinetune.runs.folder import RunFolder
from tests.cluster.slurm import job_of, jobs, output_of
from tests.notebook.written_run import SPIKE, WrittenRun, long_run_with_a_spike
from tests.training import start, wait_until, waiting_for

pytestmark = pytest.mark.slow

LOAD = "%load_ext nbfinetune\nimport nbfinetune"
MARKUP = '<img class="planted" src="x">'


def state(lab):
    return lab.page.locator(".nbf-state").last


def test_the_sidebar_opens_stops_resumes_and_deletes_a_real_run(lab, tiny_model, chats):
    run = start(tiny_model, chats, "real", train__max_steps=1_000_000, compute__processes=2)
    lab.open_launcher()
    lab.page.get_by_role("tab", name="Fine-tuning runs").click()
    row = lab.row("real")
    expect(row).to_contain_text(re.compile(r"training [\d,]+/1,000,000.*loss \d"))
    expect(row.locator("polyline")).to_have_attribute("points", re.compile(r"\S+ \S+"))
    expect(lab.page.locator(".nbf-status")).to_have_text("real: 0%")

    lab.page.locator(".nbf-status button").click()
    seen = lab.wait_for_step(1)[-1]
    lab.page.get_by_label("Log", exact=True).select_option("rank-1")
    with RunFolder(run.folder).attempt(1).log("rank-1").open("a") as log:
        print(MARKUP, "hf_" + "a" * 34, file=log)
    expect(lab.page.locator(".nbf-logs pre")).to_contain_text(f"{MARKUP} ***")

    lab.page.reload()
    assert lab.wait_for_step(seen + 1)[0] == 1  # the tab is restored, and the sidebar too
    row.get_by_label("Stop").click()
    expect(lab.page.locator(".Toastify")).to_contain_text("real was stopped.")
    expect(lab.page.locator(".nbf-status")).to_be_hidden()
    stopped_at = int(run.metrics.step.max())

    row.get_by_label("Resume").click()
    lab.wait_for_step(stopped_at + 1)
    lab.button("Stop").click()
    expect(state(lab)).to_have_text("stopped")

    row.get_by_label("Insert merge and register cells").click()
    expect(lab.page.locator(".jp-Cell")).to_have_count(3)
    assert lab.sources()[1] == 'import nbfinetune\n\nnbfinetune.Run("real").register("real")'

    row.get_by_label("Delete").click()
    lab.page.get_by_role("dialog").get_by_role("button", name="Cancel").click()
    assert run.folder.exists()
    row.get_by_label("Delete").click()
    lab.page.get_by_role("dialog").get_by_role("button", name="Delete").click()
    expect(lab.page.locator(".nbf-sidebar")).to_contain_text("There are no runs")
    wait_until(lambda: not run.folder.exists())  # it leaves the list before its files are gone
    expect(lab.page.locator(".nbf-tab, .planted")).to_have_count(0)
    assert lab.console_errors == []


def test_the_sidebar_follows_stops_and_resumes_a_slurm_job(slurm_lab, tiny_model, chats):
    lab = slurm_lab
    run = start(tiny_model, chats, "job", train__max_steps=1_000_000, compute__slurm={"hold": True})
    job = job_of(run.folder)
    lab.open_launcher()
    lab.show_sidebar()
    row = lab.row("job")
    expect(row).to_contain_text(re.compile(f"queued.*Slurm job {job}: pending \\(JobHeld"))
    output_of("scontrol", "release", job)
    expect(row).to_contain_text(re.compile(rf"training [1-9][\d,]*/1,000,000.*Slurm job {job}: running"))
    row.get_by_label("Stop").click()
    expect(row).to_contain_text("stopped")
    wait_until(lambda: not jobs())
    row.get_by_label("Resume").click()
    expect(row).to_contain_text(re.compile(r"queued.*pending \(JobHeld"))
    assert jobs() == [job_of(run.folder)] != [job]
    assert all("/user/ada/nbfinetune/" in address for address in lab.requests if "/runs" in address)


def test_our_charts_leave_the_plotly_of_a_users_own_figures_alone(lab):
    run = WrittenRun("beside")
    run.train(3)
    run.end()
    lab.open_launcher()
    lab.page.evaluate("window.Plotly = 'theirs'")
    lab.command("nbfinetune:open", names=["beside"])
    assert lab.wait_for_step(3) == [1, 2, 3]
    assert lab.page.evaluate("window.Plotly") == "theirs"


def test_every_step_of_a_long_run_follows_its_sketch(lab):
    long_run_with_a_spike("long").end()
    lab.open_launcher()
    lab.command("nbfinetune:open", names=["long"])
    lab.wait_for_step(20_000)
    lab.wait_for_point(SPIKE)
    steps = lab.wait_for_step(20_000)
    assert SPIKE in steps and steps == sorted(set(steps))
    assert lab.console_errors == []


def test_the_keyboard_filters_opens_and_compares_runs_whose_names_stay_text(lab):
    first, second, odd = WrittenRun("first"), WrittenRun("second"), WrittenRun("odd", max_steps=None)
    for run, margin in ((first, 1.0), (second, 2.0)):
        run.train(20, reward_margin=margin, reward_accuracy=0.5)
        run.evaluate(3 - margin, eval_reward_margin=margin, eval_reward_accuracy=0.75)
        run.end()
    for step in (1, 2, 3):
        odd.log.write("metrics", step=step, **{f"a/{MARKUP}": -step, "constructor": step})
    odd.log.note(f"Rank 1 hangs:\n  File {MARKUP}", "warning")
    odd.end("failed", MARKUP)
    odd.folder.path.rename(odd.folder.path.with_name(MARKUP))

    lab.open_launcher()
    sidebar, keys = lab.show_sidebar(), lab.page.keyboard
    expect(sidebar.locator(".nbf-open")).to_have_text([MARKUP, "second", "first"])
    sidebar.get_by_role("searchbox").fill("fail")
    expect(sidebar.locator(".nbf-open:visible")).to_have_text([MARKUP])
    for key in ("Tab", "Tab", "Enter"):
        keys.press(key)
    expect(lab.page.locator(".nbf-tab .nbf-title:visible")).to_have_text(
        [f"a/{MARKUP}", "constructor", "Log"]
    )
    expect(lab.page.locator(".nbf-progress")).to_have_text("step 3")
    expect(lab.page.locator(".nbf-notes")).to_contain_text(re.compile("\n  File"), use_inner_text=True)

    sidebar.get_by_role("searchbox").fill("finished")
    expect(sidebar.locator(".nbf-open:visible")).to_have_count(2)
    for key in ("Tab", "Space", "ArrowDown", "Shift+Tab", "Space"):
        keys.press(key)
    sidebar.get_by_label("Compare the ticked runs").click()
    expect(lab.page.locator(".nbf-best th")).to_have_text("second")
    lab.page.wait_for_function(
        "document.querySelector('[aria-label=\"Eval reward margin\"] .nbf-canvas').data"
    )
    assert lab.line("Reward margin", "first")["y"] == [1.0] * 20
    assert lab.line("Eval reward margin", "second")["y"] == [2.0]

    lab.command("apputils:activate-command-palette")
    lab.page.locator(".lm-CommandPalette-input").fill("Open a Fine-tuning Run")
    expect(lab.page.locator(".lm-CommandPalette-item.lm-mod-active")).to_contain_text(
        "Open a Fine-tuning Run"
    )
    keys.press("Enter")
    lab.page.get_by_role("dialog").locator("select").select_option("first")
    lab.page.get_by_role("dialog").get_by_role("button", name="Ok").click()
    expect(lab.page.locator(".nbf-tab:visible .nbf-key", has_text="eval 0.75")).to_be_visible()
    assert lab.page.locator(".planted").count() == 0 and lab.console_errors == []


def test_a_busy_kernel_and_one_that_is_shut_down_leave_the_view_live(lab, tiny_model, chats):
    recipe = f"model: {tiny_model}\ndata: {chats}\ntrain: {{max_steps: 1000000}}"
    lab.open(LOAD, f"%%finetune --name long\n{recipe}", "run.wait();")
    lab.run(0)
    lab.run(1)
    lab.start(2)
    seen = lab.wait_for_step(1)[-1]
    assert lab.kernel_status() == "busy"
    lab.save()
    lab.reload()
    seen = lab.wait_for_step(seen + 1)[-1]
    lab.wait_for_step(seen + 1)
    expect(lab.page.locator(".nbf-still")).to_be_hidden()
    lab.button("Stop").click()
    expect(state(lab)).to_have_text("stopped")
    lab.wait_until_idle()

    lab.shut_down_kernel()
    lab.reload()
    lab.button("Resume").click()
    lab.wait_for_step(int(Run("long").metrics.step.max()) + 5)
    assert lab.console_errors == []


def test_a_run_that_the_server_does_not_have_is_shown_by_the_kernel(lab, tmp_path, monkeypatch):
    WrittenRun("same-name").end()
    monkeypatch.setenv("NBFINETUNE_HOME", str(tmp_path / "elsewhere"))
    run = WrittenRun("same-name")
    run.train(7)
    lab.open(f"{LOAD}\nnbfinetune.Run({os.fspath(run.folder.path)!r})")
    lab.run(0)
    lab.wait_for_step(7)
    run.train(1, loss=None)
    expect(lab.page.locator(".nbf-symptoms")).to_contain_text("The loss is NaN")
    run.end()
    assert lab.console_errors == []


def test_the_launcher_starts_a_panel_and_an_inserted_recipe_is_yaml_and_opens_in_one(lab):
    lab.open_launcher()
    lab.page.locator(".jp-LauncherCard", has_text="Fine-tune a model").click()
    expect(lab.field("Base model")).to_be_visible()

    lab.show_sidebar().get_by_label("Insert a %%finetune cell").click()
    editor = lab.page.locator(".nbf-recipe")
    expect(editor).to_have_attribute("data-language", "yaml")
    expect(editor.locator("span", has_text="learning_rate")).to_have_count(1)
    expect(lab.page.locator(".jp-Cell .cm-content").first).to_have_attribute("data-language", "python")
    assert lab.console_errors == []


def test_a_sweep_finishes_across_a_kernel_restart_and_names_its_best_run(lab, tiny_model, chats):
    recipe = f"model: {tiny_model}\ndata: {{source: {chats}, eval: 4}}\ntrain: {{max_steps: 8}}"
    recipe += f"\ncompute:\n  setup: {waiting_for(lab.root / 'restarted')}"
    grid = "sweep: {lora.r: [2, 8], train.learning_rate: [1e-5, 1e-2]}"
    lab.open(
        LOAD,
        f"%%finetune grid --name grid\n{recipe}\n{grid}",
        "print(nbfinetune.Sweep('grid').wait().best.name)",
    )
    lab.run(0)
    lab.run(1)
    expect(lab.page.locator(".nbf-standings th").nth(4)).to_have_text("train.learning_rate")
    lab.restart_kernel()
    sweep, most_at_once = Sweep("grid"), 0
    assert sweep.runs[-1].status == "queued"
    (lab.root / "restarted").touch()

    def ended():
        nonlocal most_at_once
        most_at_once = max(most_at_once, [run.status for run in reversed(sweep.runs)].count("running"))
        return sweep.status not in ("queued", "running")

    wait_until(ended, 600)
    assert most_at_once == 1
    expect(lab.page.locator(".Toastify")).to_contain_text("The sweep grid has ended: 4 of 4 runs finished.")
    table = sweep.table
    assert list(zip(table["lora.r"], table["train.learning_rate"], strict=True)) == [
        (2, 1e-5), (2, 1e-2), (8, 1e-5), (8, 1e-2),
    ]  # fmt: skip
    best = min(sweep.runs, key=lambda run: run.metrics.eval_loss.iloc[-1])
    expect(lab.page.locator(".nbf-verdict")).to_contain_text(f"Best: {best.name}, with the lowest eval loss")
    assert lab.line("Eval loss", best.name)["y"] == list(best.metrics.eval_loss.dropna())
    lab.run(0)
    assert lab.run(2).strip() == best.name

    lab.show_sidebar()
    lab.row("grid.2").get_by_label("Open the sweep").click()
    expect(lab.page.locator(".nbf-tab .nbf-progress")).to_have_text("4 of 4 runs finished")
    assert lab.console_errors == []
