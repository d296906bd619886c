"""Judges, drift and benchmarks."""

import json

import pytest

from nbfinetune import InputError, RunError
from nbfinetune.api.evaluation import Evaluation
from nbfinetune.api.judges import judge_of
from tests.data.conftest import write_lines
from tests.export.conftest import stand_in
from tests.export.test_evaluate import found
from tests.training import cli, start

ROWS = found("chat", *[("yes", "no", "yes")] * 3, ("yes", "yes", "no"), ("yes", "same", "same"))


def scores(judge):
    return Evaluation(ROWS, {}, judge_of(judge, print)).scores.loc["judge"]


def test_a_judge_sees_both_orders_so_a_favoured_position_wins_nothing():
    fair = scores(lambda prompt, a, b, expected: "A" if a == expected else "B")
    assert (fair.tuned, fair.base) == pytest.approx((0.7, 0.3)) and fair.tuned_low < 0.5 < fair.tuned_high
    assert scores(lambda prompt, a, b: "A").tuned == 0.5
    with pytest.raises(InputError, match="returned True"):
        scores(lambda prompt, a, b: True)
    with pytest.raises(InputError, match="judge is a function"):
        scores(3)


def test_an_endpoint_judges_and_its_key_stays_out_of_errors():
    def respond(method, path, fields):
        if path == "/v1/models":
            return 200, {"data": [{"id": "wise"}]}
        if fields["model"] == "locked":
            return 401, {"error": {"message": "my-key is wrong"}}
        verdict = "A" if "<answer_A>\nyes" in fields["messages"][0]["content"] else "B"
        said = f"A good pair.\n**{verdict}**" if fields["model"] == "wise" else "A hard question."
        return 200, {"choices": [{"message": {"content": said}}]}

    with stand_in(respond) as address:
        url = f"{address}/v1"
        assert scores(url).tuned == pytest.approx(0.7)
        with pytest.raises(RunError, match="8 of its 8 replies were not A, B or tie"):
            scores({"url": url, "model": "vague"})
        with pytest.raises(RunError, match=r"\*\*\* is wrong"):
            scores({"url": url, "model": "locked", "api_key": "my-key"})


@pytest.mark.slow
def test_drift_is_zero_only_for_a_model_that_has_not_moved(run, tiny_model, chats, no_mlflow):
    moved = run.evaluate(judge=tiny_model, max_new_tokens=8)
    assert moved.scores.loc["drift", "tuned_low"] > 0.3 and "may have forgotten" in repr(moved)
    assert moved.general.kl.is_monotonic_decreasing and "same verdict in both orders" in repr(moved)
    still = start(tiny_model, chats, data__eval=2, train__learning_rate=0, train__max_steps=1).evaluate()
    assert still.scores.loc["drift", "tuned"] == pytest.approx(0, abs=1e-6)
    assert list(still.general.base) == list(still.general.tuned)


@pytest.mark.slow
def test_a_benchmarks_score_is_the_harnesss_own_on_the_merged_folder(run, tmp_path, no_mlflow):
    from lm_eval import simple_evaluate
    from lm_eval.tasks import TaskManager

    rows = write_lines(tmp_path / "next.jsonl", [{"q": f"1 2 {n}", "a": f" {n + 1}"} for n in range(9)])
    files = {"data_files": {"test": str(rows)}, "cache_dir": str(tmp_path / "datasets")}
    task = {"task": "next", "dataset_path": "json", "dataset_kwargs": files}
    task |= {"test_split": "test", "output_type": "loglikelihood", "doc_to_text": "q", "doc_to_target": "a"}
    task["metric_list"] = [{"metric": "perplexity", "aggregation": "perplexity", "higher_is_better": False}]
    (file := tmp_path / "next.yaml").write_text(json.dumps(task))
    done = cli("evaluate", run.name, "--benchmark", file, "--no-drift", "--max-new-tokens", 1, "--json")
    assert done.returncode == 0, done.stderr
    ours = json.loads(done.stdout)["scores"]
    merged = {"pretrained": str(run.merge())}
    own = simple_evaluate(
        "hf", merged, [str(file)], device="cpu", task_manager=TaskManager(include_defaults=False)
    )
    own = own["results"]["next"]
    assert ours["next/perplexity"]["tuned"] == own["perplexity,none"] != ours["next/perplexity"]["base"]
    assert "drift" not in ours
    with pytest.raises(InputError, match="`shots` is no option"):
        run.evaluate(benchmarks={"tasks": ["a"], "shots": 2})
