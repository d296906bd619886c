import json

import pytest
from transformers import AutoTokenizer

from nbfinetune.data.prepare import prepare
from nbfinetune.errors import InputError
from tests.data.conftest import assistant, chat, user

SCHEMA = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "weather", "arguments": '{"city": "Köln"}'}
ASKED, ANSWERED = user("Rain?"), assistant("Yes.")
NEW = chat(
    ASKED,
    assistant(None, tool_calls=[{"id": "c", "type": "function", "function": CALL}]),
    {"role": "tool", "tool_call_id": "c", "content": "wet"},
    ANSWERED,
    tools=TOOLS,
)
OLD = chat(
    ASKED,
    {"role": "assistant", "function_call": CALL},
    {"role": "function", "name": "weather", "content": "wet"},
    ANSWERED,
    functions=[SCHEMA],
)
SHAREGPT = {
    "conversations": [
        {"from": "human", "value": "Rain?"},
        {"from": "function_call", "value": json.dumps({"name": "weather", "arguments": {"city": "Köln"}})},
        {"from": "observation", "value": "wet"},
        {"from": "gpt", "value": "Yes."},
    ],
    "tools": json.dumps([SCHEMA]),
}
THINKING = chat(
    user("a"), assistant("b", reasoning_content="first"), user("c"), assistant("d", thinking="second")
)


@pytest.mark.parametrize("template", ["object_arguments", "text_arguments", "fussy_tools"])
def test_every_spelling_of_a_tool_call_is_trained_and_encoded_once(see, template):
    seen = see([NEW, OLD, SHAREGPT], template)
    assert seen.answers == ['weather({"city": "Köln"})', "Yes."] * 3
    assert len(set(seen.texts)) == 1
    assert "wet" in seen.texts[0]


def test_a_call_ends_at_its_own_token_which_also_stops_generation(see, frozen, model, tmp_path):
    call = '{"name": "weather", "arguments": {"city": "Köln"}}<|call|>'
    assert see([NEW], "names_the_result").trained == [[call, "Yes.<|shut|>"]]
    stops = prepare(frozen([NEW], "names_the_result"), model, tmp_path / "out", 999).stop_token_ids
    assert AutoTokenizer.from_pretrained(model).convert_ids_to_tokens(stops) == ["<|shut|>", "<|call|>"]


@pytest.mark.parametrize("template", ["plain", "chatml"])
def test_our_own_templates_write_tools(see, template):
    seen = see([NEW], template)
    assert '{"city": "Köln"}' in seen.trained[0][0]
    assert json.dumps(SCHEMA) in seen.texts[0]


@pytest.mark.parametrize(
    ("template", "row", "lost"),
    [
        ("simple", NEW, "tool calls"),
        ("no_tool_list", NEW, "definitions of the tools"),
        ("first_call_only", chat(ASKED, assistant("", tool_calls=[CALL, CALL])), "a tool call"),
        (
            "names_the_result",
            chat(ASKED, assistant("Let me see.", tool_calls=[CALL])),
            "text of an assistant",
        ),
    ],
)
def test_what_a_template_would_drop_is_refused_by_name(see, template, row, lost):
    with pytest.raises(InputError, match=f"row 1: the chat template would drop .*{lost}"):
        see([row], template)


@pytest.mark.parametrize("template", ["no_system", "forgets_system"])
def test_a_system_prompt_that_would_be_lost_moves_into_the_user_turn(see, template):
    seen = see([chat({"role": "system", "content": "Be brief."}, ASKED, ANSWERED)], template)
    assert seen.texts[0].startswith("<|open|>user\nBe brief.\n\nRain?")
    assert seen.noted("system prompt of 1 row")


def test_a_conversation_is_split_where_the_template_would_drop_its_reasoning(see):
    seen = see([THINKING], "thinks_last")
    assert seen.trained == [["<think>first</think>b<|shut|>"], ["<think>second</think>d<|shut|>"]]
    assert "first" not in seen.texts[1]  # as when serving
    assert seen.noted("several examples")
    assert see([THINKING], "thinks_last", split_turns=True).trained == seen.trained
    assert see([THINKING], "thinks_last", ignore="reasoning_content").answers == [
        "b",
        "<think>second</think>d",
    ]


def test_reasoning_is_put_back_where_a_template_cuts_it_from_every_turn(see):
    seen = see([chat(user("a"), assistant("<think>why</think>b"))], "cuts_thoughts")
    assert seen.answers == ["why</think>b"]
    assert seen.texts[0].count("<think>") == 1
    assert see([THINKING], "cuts_thoughts").answers == ["\nfirst\n</think>\n\nb", "\nsecond\n</think>\n\nd"]


def test_a_pair_keeps_its_reasoning_and_stays_two_examples(see):
    sides = {side: [assistant("b", reasoning=side)] for side in ("chosen", "rejected")}
    (pair,) = see([{"prompt": THINKING["messages"][:3], **sides}], "cuts_thoughts")["examples"]
    assert pair["trained"] == ["\nchosen\n</think>\n\nb<|shut|>"]
    assert pair["rejected"]["trained"] == ["\nrejected\n</think>\n\nb<|shut|>"]


def test_an_empty_result_is_not_trained_with_the_call_before_it(see):
    turns = [{**turn, "content": ""} if turn["role"] == "tool" else turn for turn in NEW["messages"]]
    assert see([NEW | {"messages": turns}], "object_arguments").answers == [
        'weather({"city": "Köln"})',
        "Yes.",
    ]


def test_reasoning_goes_into_the_answer_where_the_template_has_no_field_for_it(see):
    assert see([THINKING]).answers[0] == "<think>\nfirst\n</think>\n\nb"


@pytest.mark.parametrize("holder", ["list", "frame"])
def test_an_argument_that_is_text_in_one_row_and_a_number_in_the_next_stays_both(see, holder):
    import pandas as pd

    values = [{"zip": "007"}, {"zip": 7}, {"other": None}]
    rows = [chat(ASKED, assistant("", tool_calls=[{"name": "f", "arguments": value}])) for value in values]
    seen = see(pd.DataFrame(rows) if holder == "frame" else rows, "object_arguments")
    assert seen.answers == ['f({"zip": "007"})', 'f({"zip": 7})', 'f({"other": null})']


def test_the_nulls_that_a_table_adds_to_nested_objects_do_not_reach_the_model(see):
    from datasets import Dataset

    calls = [{"name": "f", "arguments": value} for value in ({"x": 1}, {"y": 2})]
    rows = Dataset.from_list([chat(ASKED, assistant("", tool_calls=[call])) for call in calls])
    assert see(rows, "object_arguments").answers == ['f({"x": 1})', 'f({"y": 2})']
