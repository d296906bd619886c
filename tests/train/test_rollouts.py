"""What reward functions, tools and environments get and give, on completions that are scripted."""

import contextlib
import json
import math
import os
import time
from importlib.resources import files

import numpy as np
import pytest
from transformers import AutoTokenizer

from nbfinetune import InputError
from nbfinetune.data.prepare import prepare
from nbfinetune.data.store.rows import IGNORED, in_tree_order, open_rows
from nbfinetune.inference.generator import Generator
from nbfinetune.inference.rollouts import Rollouts, shown
from nbfinetune.inference.turns import Turns
from nbfinetune.recipe.freeze import freeze
from nbfinetune.train.advantages import advantages, metrics_of, rewards_of
from tests import tiny
from tests.train.grpo import recipe, save_model

pytestmark = pytest.mark.slow


@pytest.fixture
def roll(policy, tmp_path, monkeypatch):
    """`script(text so far, number in the group)` gives a turn. One that ends in … is cut off."""

    def roll_out(script, rows=({"question": "One?", "answer": "1"},), count=2, **keys):
        frozen = freeze(
            recipe(policy, data__source=list(rows), **{"train__max_completion_length": 400} | keys),
            tmp_path / "inputs",
        )
        data = vars(prepare(frozen, policy, tmp_path / "data", 2000))
        tokenizer = roll_out.tokenizer = AutoTokenizer.from_pretrained(tmp_path / "data/tokenizer")

        def complete(_, completions):
            for one in completions:
                text = script(tokenizer.decode(one.prompt), one.seed[-2])
                one.stopped = not text.endswith("…")
                one.ids = tokenizer.encode(text.removesuffix("…") + "<|end|>" * one.stopped)
                one.log_probs = [-1.0] * len(one.ids)

        monkeypatch.setattr(Generator, "complete", complete)
        stored = open_rows(tmp_path / "data/train.arrow", "grpo")
        with contextlib.closing(Rollouts(frozen, data, tokenizer, 2000, 1)) as rollouts:
            groups = rollouts.sample(
                tiny.build_model(), [(stored[n], (n,)) for n in range(len(stored))], count, 1.0
            )
            rollouts.score(groups, 0, 1)
        return groups

    return roll_out


def test_a_reward_gets_what_it_names_and_sees_the_tag_that_the_template_opened(roll, tmp_path):
    def sees(
        completion,
        completion_reasoning,
        completion_answer,
        completion_truncated,
        prompt,
        right_answer,
        log_extra,
        other=3,
    ):
        log_extra(
            "seen",
            [
                [
                    completion,
                    completion_reasoning,
                    completion_answer,
                    completion_truncated,
                    prompt,
                    right_answer,
                    other,
                ]
            ],
        )
        return np.float32(0.5)

    template = tmp_path / "thinking.jinja"
    template.write_text(
        "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n<think>\n{% endif %}"
    )
    rows = [{"Question": "One?", "Right Answer": 1}]
    ((ended, cut),) = roll(
        lambda _, n: ["hm</think> 1", "hm hm…"][n], rows, reward=sees, chat_template=template
    )
    assert ended.extras["seen"] == ["<think>\nhm</think> 1", "hm", "1", False, "One?", 1, 3]
    assert cut.extras["seen"] == ["<think>\nhm hm", "hm hm", "", True, "One?", 1, 3]
    assert ended.reward == cut.reward == 0.5


@pytest.mark.parametrize("as_messages", [False, True])
def test_rewards_written_for_trl_run_unchanged(roll, as_messages):
    async def judge(prompts, completions, answer, log_metric, **kwargs):
        log_metric("mood", 2)
        assert prompts == [asked] * 2 and kwargs["trainer_state"].global_step == 0
        texts = [each[0]["content"] for each in completions] if as_messages else completions
        return [float(text.endswith(right)) for text, right in zip(texts, answer, strict=True)]

    def short(completion_ids, **kwargs):
        return np.array([-len(ids) for ids in completion_ids])

    asked = [{"role": "user", "content": "One?"}] if as_messages else "One?"
    functions = [judge, short, *["trl.rewards:think_format_reward"] * as_messages]
    groups = roll(
        lambda _, n: ["<think>a</think>1", "22"][n], [{"prompt": asked, "answer": "1"}], reward=functions
    )
    assert [list(one.rewards.values()) for one in groups[0]] == [
        [1, -18, 1][: len(functions)],
        [0, -3, 0][: len(functions)],
    ]
    assert metrics_of(groups, False)["logged/mood"] == 2


def test_a_completion_with_none_nan_or_no_result_is_unscored_and_out_of_the_baseline(roll):
    def partly(completion):
        if completion == "slow":
            time.sleep(600)
        if completion == "dies":
            os._exit(1)
        return {"none": None, "nan": math.nan}.get(completion, len(completion))

    def for_other_rows(completion):
        return None

    texts = ["none", "nan", "slow", "dies", "a", "abc"]
    groups = roll(
        lambda _, n: texts[n],
        count=6,
        reward=[partly, lambda completion: 1, for_other_rows],
        train__reward_timeout=1,
    )
    assert [one.reward for one in groups[0]] == [None, None, None, None, 2, 4]
    assert [one.timed_out for one in groups[0]] == [None, None, "partly", "partly", None, None]
    assert advantages(rewards_of(groups), "none").tolist() == [[0, 0, 0, 0, -1, 1]]
    assert metrics_of(groups, False)["completions/unscored_ratio"] == pytest.approx(4 / 6)
    json.dumps(shown(groups[0]), allow_nan=False)


def test_calls_run_side_by_side(roll, tmp_path):
    def meets(completion):
        (tmp_path / completion).touch()
        while not ((tmp_path / "0").exists() and (tmp_path / "1").exists()):
            time.sleep(0.01)
        return 1

    assert [one.reward for one in roll(lambda _, n: str(n), reward=meets, train__reward_workers=2)[0]] == [
        1,
        1,
    ]


def one_at_a_time(completion):
    return 1 / int(completion)


def all_at_once(completions):
    return [1 / int(each[0]["content"]) for each in completions]


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (one_at_a_time, r"(?s)return 1 / int\(completion\).*ZeroDivisionError.*completion was: '0'"),
        (all_at_once, r"(?s)return \[1 / int.*ZeroDivisionError.*completion was: '0'"),
        (lambda completion: "yes", "returned 'yes'. A reward must be a finite number"),
        (lambda completions: 1.0, "must return a list of 2 rewards"),
        (
            lambda completion, answr: 1,
            "takes `answr`, but the data has no such column. Its columns are question, answer",
        ),
        (lambda text, answer: 1, "has no parameter called `completion`"),
    ],
    ids=["raises", "raises in a list", "text", "no list", "no column", "no completion"],
)
def test_a_wrong_reward_is_told_with_its_line_and_its_completion(roll, reward, message):
    with pytest.raises(InputError, match=message) as raised:
        roll(lambda _, n: str(1 - n), reward=reward)
    assert "worker.py" not in str(raised.value)


def test_a_reward_in_a_file_is_stored_as_it_was_without_its_secret(roll, tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", "very-secret-key")
    (tmp_path / "beside.py").write_text("POINTS = 2")
    file = tmp_path / "rewards.py"
    file.write_text(
        "import beside\nKEY = 'very-secret-key'\n"
        "def correct(completion):\n    return beside.POINTS * len(KEY)"
    )
    (group,) = roll(lambda *_: file.write_text("") or "very-secret-key", reward=f"{file}:correct")
    assert group[0].rewards == {"correct": 30} and shown(group)["completions"][0]["completion"] == "***"
    assert not any(b"very-secret" in path.read_bytes() for path in (tmp_path / "inputs").iterdir())


def divide(a: int, b: int) -> str:
    """Divides.

    Args:
        a: What to divide.
        b: By what.
    """
    return f"{a // b}<|end|>"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def test_only_sampled_tokens_are_trained_and_a_tools_result_is_appended_as_the_template_writes_it(roll):
    first = [
        call("divide", a=6, b=3) + call("divide", a=1, b=0),
        "<tool_call>{broken</tool_call>",
        call("other"),
    ]

    def script(text, n):
        return first[n] if n == 2 or "<|im_start|>tool\n" not in text else "It is 2."

    keys = {"tools": divide, "chat_template": "chatml", "train__max_tool_calling_iterations": 2}
    groups = roll(script, count=3, reward=lambda completion: completion == "It is 2.", **keys)
    (good, broken, endless), decode = groups[0], roll.tokenizer.decode
    row = good.row()
    assert decode(row["labels"][row["labels"] != IGNORED]) == f"{first[0]}<|end|>It is 2.<|end|>"
    assert '"name": "divide", "description": "Divides."' in decode(good.prompt)
    results = ["2< |end|>", "{'error': 'integer division or modulo by zero'}"]
    between = "".join(f"\n<|im_start|>tool\n{text}<|end|>" for text in results) + "\n<|im_start|>assistant\n"
    assert decode(good.ids) == f"{first[0]}<|end|>{between}It is 2.<|end|>"
    assert [turn["role"] for turn in good.messages] == ["assistant", "tool", "tool", "assistant"]
    facts = [
        (one.reward, one.tool_calls, one.tool_failures, one.truncated) for one in (good, broken, endless)
    ]
    assert facts == [(1, 2, 1, False), (0, 0, 0, False), (0, 2, 2, True)]


class Counter:
    def reset(self, start, **row):
        import random

        self.count = start
        return f"Count from {start}, round {random.randint(1, 10**9)}."

    def add(self, amount: int) -> int:
        """Adds.

        Args:
            amount: How much.
        """
        self.count += amount
        return self.count

    async def get_reward(self):
        return self.count


def test_an_environment_writes_the_prompt_keeps_each_completions_state_and_scores_it(roll):
    def script(text, n):
        return "Done." if "<|im_start|>tool\n" in text else call("add", amount=n + 1)

    def doubled(environments, **kwargs):
        return [2 * each.count for each in environments]

    keys = {
        "environment_factory": Counter,
        "reward": doubled,
        "chat_template": "chatml",
        "train__reward_workers": 2,
    }
    groups = roll(script, [{"start": 10}, {"start": 20}], **keys)
    assert [[one.rewards["Counter"] for one in group] for group in groups] == [[11, 12], [21, 22]]
    assert groups[1][1].reward == 66 and groups[0][0].prompt == groups[0][1].prompt
    assert f"user\n{groups[0][0].question}<|end|>" in roll.tokenizer.decode(groups[0][0].prompt)
    assert groups[0][0].question.startswith("Count from 10, round")


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (
            [{"question": "One?", "answer": " "}],
            {"reward": lambda completion, answer: 1},
            "row 1: its `answer` is empty",
        ),
        ([{"question": "One?", "problem": "Two?"}], {}, "not clear which of its columns"),
        ([{"question": "Which?", "choices": "A or B"}], {}, "'choices' may or may not belong"),
        ([{"question": " "}], {}, "the prompt is empty"),
        ([{"question": "What?", "image": "cat.png"}], {}, "reads only text"),
        (
            [{"q": "One?", "a": "1"}],
            {"data__columns": {"prompt": "q", "completion": "a"}},
            "a row is only a prompt",
        ),
        ([{"question": "long " * 500}], {}, "leaves no room for a completion"),
        ([{"question": "One?"}], {"tools": divide}, "cannot write tool calls.*chatml"),
        ([{"question": "One?"}], {"tools": one_at_a_time}, "cannot be described to the model"),
    ],
)
def test_data_and_tools_that_would_mislead_are_refused(roll, rows, keys, message):
    with pytest.raises(InputError, match=message):
        roll(None, rows, **keys)


def test_a_conversations_own_last_answer_is_not_part_of_the_prompt(roll):
    turns = [
        {"role": role, "content": text} for role, text in (("user", "One?"), ("assistant", "The secret."))
    ]
    ((one, _),) = roll(lambda *_: "1", [{"messages": turns, "system": "Be brief."}])
    assert (
        roll.tokenizer.decode(one.prompt)
        == "<|start|>system\nBe brief.<|end|>\n<|start|>user\nOne?<|end|>\n<|start|>assistant\n"
    )


MARKERS = {
    "qwen3": "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>",
    "qwen3_5_think": "<|im_end|> <|im_start|> <think> </think> <tool_call> </tool_call>",
    "llama3_2": "<|eot_id|> <|start_header_id|> <|end_header_id|>",
    "lfm2_2_5": "<|im_end|> <|im_start|> <|tool_call_start|> <|tool_call_end|>",
    "gemma4": '<turn|> <|turn> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>',
    "gptoss": "<|return|> <|call|> <|channel|> <|message|> <|start|> <|end|>",
}


@pytest.mark.parametrize("name", MARKERS)
def test_a_familys_own_tool_calls_are_read_and_answered_in_its_template(tmp_path, name):
    model, markers = save_model(tmp_path / "model", vocab_size=300), MARKERS[name].split()
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.add_special_tokens({"eos_token": markers[0], "extra_special_tokens": markers})
    tokenizer.chat_template = (files("trl") / f"chat_templates/{name}.jinja").read_text()
    tokenizer.save_pretrained(model)
    data = prepare(freeze(recipe(model, tools=divide), tmp_path / "inputs"), model, tmp_path / "data", 9000)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "data/tokenizer")
    turns = Turns(tokenizer, data.stop_token_ids, data.tools)

    asked, function = (
        {"role": "user", "content": "Six by three?"},
        {"name": "divide", "arguments": {"a": 6, "b": 3}},
    )
    called = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]}
    prompt, whole = (
        turns.encode(
            tokenizer.apply_chat_template(messages, data.tools, add_generation_prompt=True, tokenize=False)
        )
        for messages in ([asked], [asked, called, {"role": "tool", "name": "divide", "content": "two"}])
    )
    start = in_tree_order([np.array(prompt), np.array(whole)])[1][1]
    end = next(n for n in range(start, len(whole)) if whole[n] in data.stop_token_ids) + 1
    message = turns.message(whole[:start], whole[start:end], stopped=True)
    assert [call["function"] for call in message["tool_calls"]] == [function]
    assert turns.decode(turns.results(["divide"], ["two"])) == turns.decode(whole[end:])
