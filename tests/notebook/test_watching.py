import psutil
import pytest
from playwright.sync_api import expect

from nbfinetune import Chat, InputError, Recipe, RunError
from nbfinetune.runs.events import History
from nbfinetune.runs.folder import RunFolder
from tests.notebook.test_labextension import LOAD, MARKUP
from tests.training import curve, notes, start, wait_for_step, wait_until

PROMPTS = ["Count to 3, 1.", MARKUP]
SAMPLES = {"prompts": PROMPTS, "max_new_tokens": 8}


def answers(run):
    said = History(RunFolder(run.folder)).samples
    return {step: [each["answer"] for each in event["answers"]] for step, event in said.items()}


def test_samples_are_a_list_or_a_section_and_not_for_a_classifier():
    assert Recipe(model="m", data="d", samples=PROMPTS).samples.prompts == PROMPTS
    with pytest.raises(InputError, match="a classifier answers no prompts"):
        Recipe(model="m", data="d", task="classify", samples=PROMPTS)


@pytest.mark.slow
def test_samples_show_it_learn_and_the_chat_streams_the_same_answers(lab, tiny_model, chats):
    run = start(tiny_model, chats, "watched", samples=SAMPLES, data__eval=4, train__eval_steps=4).wait()
    said, after = answers(run), run.chat(PROMPTS, max_new_tokens=8)
    assert list(said) == [0, 4, 6] and said[0] != said[6]
    assert (said[0], said[6]) == ([each.base for each in after], [each.tuned for each in after])

    lab.open(
        f"{LOAD}\nnbfinetune.Run('watched')", "nbfinetune.Chat('watched', max_new_tokens=8, idle_seconds=3)"
    )
    lab.run(0)
    cells = lab.page.locator(".nbf-samples tbody tr").last.locator("td")
    expect(cells).to_have_text([MARKUP, said[0][1], said[6][1]])
    lab.page.get_by_label("The step whose answers are shown").press("ArrowLeft")
    expect(lab.page.locator(".nbf-samples th").last).to_have_text("At step 4")

    def processes():
        family = psutil.Process().children(recursive=True)
        return [each for each in family if each.status() != "zombie" and "process.rpc" in str(each.cmdline())]

    lab.run(1)
    lab.page.get_by_label("Message", exact=True).fill(MARKUP)
    lab.page.keyboard.press("Enter")
    expect(lab.page.locator(".nbf-chat")).to_contain_text("Loading the models")
    wait_until(processes)
    expect(lab.page.locator(".nbf-turn p")).to_have_text([MARKUP, said[0][1], said[6][1]])
    expect(lab.page.locator(".nbf-chat")).to_contain_text("The models are not in memory")
    assert not processes() and lab.page.locator(".planted").count() == 0
    lab.button("Clear").click()
    expect(lab.page.locator(".nbf-turn")).to_have_count(0)
    assert lab.console_errors == []


@pytest.mark.slow
def test_samples_change_no_loss_on_two_ranks_and_a_chat_can_be_cut_short(no_mlflow, tiny_model, chats):
    common = {"engine": "trl", "lora": False, "train__max_steps": 4, "compute__processes": 2}
    plain = start(tiny_model, chats, samples=["far too long " * 200], **common).wait()
    sampled = start(tiny_model, chats, samples=SAMPLES, **common).wait()
    assert curve(sampled) == curve(plain) and list(answers(sampled)) == [0, 1, 2, 3, 4]
    assert notes(plain).count("The samples are left unanswered") == 1

    chat, lengths = Chat(sampled, max_new_tokens=900, idle_seconds=1), []
    chat.observe(lambda change: lengths.append(len(change.new[-1]["base"])), "_turns")
    chat._receive(None, {"say": PROMPTS[0]}, [])
    wait_until(lambda: len(set(lengths)) > 2 or chat._problem)
    chat._receive(None, {"stop": True}, [])
    (cut,) = chat._turns
    assert not chat._problem and not chat._answering and len(cut["base"]) < 900
    wait_until(lambda: not chat._serving)
    assert chat._turns == [cut]


@pytest.mark.slow
def test_a_chat_answers_from_the_weights_that_a_resume_has_made(no_mlflow, tiny_model, chats):
    run = start(tiny_model, chats, train__max_steps=10**6)
    chat = Chat(run, max_new_tokens=8, idle_seconds=60)
    for step in (1, 30):
        wait_for_step(run, max(curve(run), default=0) + step)
        run.stop()
        for message in ({"clear": True}, {"say": PROMPTS[0]}):
            chat._receive(None, message, [])
        wait_until(lambda: not chat._answering)
        assert chat._turns[0]["tuned"] == run.chat(PROMPTS[0], max_new_tokens=8).tuned
        assert chat._turns[0]["step"] == max(curve(run))
        run.resume()


@pytest.mark.slow
def test_register_as_registers_a_run_that_nobody_waits_for(no_mlflow, tiny_model, chats):
    run = start(tiny_model, chats, register_as="unattended")
    run.stop()
    run.resume()
    wait_until(lambda: "Registered as" in notes(run) or "not registered" in notes(run) or run.error)
    assert notes(run.wait()).endswith("Registered as models:/unattended/1.")


@pytest.mark.slow
def test_waiting_says_that_register_as_failed(no_mlflow, tiny_model, chats, monkeypatch):
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "unknown-scheme://nowhere")
    run = start(tiny_model, chats, register_as="lost")
    with pytest.raises(RunError, match="has finished, but is not registered"):
        run.wait()
    assert run.status == "finished"
