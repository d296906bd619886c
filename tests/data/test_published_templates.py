"""Every chat template that TRL ships, held to an oracle that knows nothing of how spans are found.

Each text of a conversation is one word that occurs nowhere else, and says who wrote it.
"""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from nbfinetune.data.formats.messages import Conversation, read_turns
from nbfinetune.data.rows import BadRow, Notes
from nbfinetune.data.template.chat import ChatWriter
from tests.data.conftest import assistant, user
from tests.data.templates import EOS

FOLDER = Path(find_spec("trl").origin).parent / "chat_templates"
# By the start of a template's name: the tokens at which its model stops, and how an answer is announced.
FAMILIES = {
    "cohere": (["<|END_OF_TURN_TOKEN|>"], "<|CHATBOT_TOKEN|>"),
    "deepseek": (["<｜end▁of▁sentence｜>"], "<｜Assistant｜>"),
    "gemma4|diffusion_gemma": (["<turn|>", "<|tool_response>"], "<|turn>"),
    "gemma": (["<end_of_turn>"], "<start_of_turn>"),
    "glm": (["<|user|>", "<|observation|>"], "<|assistant|>"),
    "gptoss": (["<|return|>", "<|call|>"], None),  # it announces each channel again
    "idefics|smolvlm": (["<end_of_utterance>"], "Assistant:"),
    "inkling": (["<|content_model_end_sampling|>"], None),
    "laguna": (["</assistant>"], "<assistant>"),
    "llama3": (["<|eot_id|>"], "<|start_header_id|>"),
    "llava|mistral": (["</s>"], "[/INST]"),
    "muse": (["<|eot|>"], None),
    "phi3|phi4_mini": (["<|end|>"], "<|assistant|>"),
    "lfm2|nemotron|olmo3|phi4|qwen|smollm": (["<|im_end|>"], "<|im_start|>"),
}
NAMES = [path.stem for path in sorted(FOLDER.glob("*.jinja")) if re.match("|".join(FAMILIES), path.stem)]
PARAMETERS = {"type": "object", "properties": {"item": {"type": "string", "description": "What to count."}}}
TOOLS = [
    {"type": "function", "function": {"name": "stock", "description": "Given0", "parameters": PARAMETERS}}
]


def calling(text, *items, **more):
    calls = [{"name": "stock", "arguments": {"item": item}} for item in items]
    return assistant(text, tool_calls=calls, **more)


def result(text):
    return {"role": "tool", "content": text}


SYSTEM, ASKED, AGAIN = {"role": "system", "content": "Given1"}, user("Given2"), user("Given3")
CONVERSATIONS = {
    "plain": [ASKED, assistant("Said1")],
    "multi-turn": [SYSTEM, ASKED, assistant("Said1"), AGAIN, assistant("Said2")],
    "reasoning": [ASKED, assistant("Said1", reasoning="Idea1"), AGAIN, assistant("Said2", reasoning="Idea2")],
    "typed reasoning": [ASKED, assistant("<think>Idea1</think>Said1"), AGAIN, assistant("Said2")],
    "call alone": [ASKED, calling("", "Item1")],
    "call": [
        SYSTEM,
        ASKED,
        calling("", "Item1"),
        result("Given4"),
        assistant("Said1"),
        AGAIN,
        assistant("Said2"),
    ],
    "text and call": [ASKED, calling("Said1", "Item1"), result("Given4"), assistant("Said2")],
    "two calls": [
        ASKED,
        calling("", "Item1", "Item2"),
        result("Given4"),
        result("Given5"),
        assistant("Said1"),
    ],
    "reasoning and calls": [
        *(ASKED, calling("", "Item1", reasoning="Idea1"), result("Given4")),
        *(assistant("Said1", reasoning="Idea2"), AGAIN, calling("", "Item2", reasoning="Idea3")),
        *(result(""), assistant("Said2", reasoning="Idea4")),
    ],
}
WITH_TOOLS = {kind for kind in CONVERSATIONS if "call" in kind}
# All that may be refused: these templates have no way to write a call, the list of tools, or a call's text.
NO_TOOLS = (
    r"cohere|deepseek_r1|deepseekv3|gemma3?(_training)?$|idefics|lfm2(_v3)?(_training)?$|llama3(_1_v2)?(_training)?$"
    r"|llava|mistral(_v\d)?(_training)?$|olmo3_think|phi|qwen2(_5_vl|_base)?(_training)?$|smol"
)
NO_TEXT_WITH_CALLS = "llama3_[12]|muse_glimmer"
WORD = re.compile(r"(?:Given|Said|Idea|Item)\d")


@pytest.fixture(scope="module")
def tokenizer(model):
    return AutoTokenizer.from_pretrained(model)


def writer_for(name, tokenizer):
    stops, header = next(facts for family, facts in FAMILIES.items() if re.match(family, name))
    tokenizer.chat_template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    return ChatWriter(tokenizer, {*stops, EOS}, False, Notes()), [*stops, EOS], header


def written(writer, messages, tools=()):
    return writer.write(Conversation(read_turns(messages), list(tools)))


def spans_of(texts):
    return [text.text[start:end] for text in texts for start, end in text.spans]


def check(name, messages, texts, stops, header):
    words = WORD.findall(repr(messages))
    trained = WORD.findall(" ".join(spans_of(texts)))
    assert sorted(trained) == sorted(word for word in words if not word.startswith("Given"))
    assert set(words) <= set(WORD.findall(" ".join(text.text for text in texts)))
    for text in texts:
        assert not re.search(r"think>\s*<think>", text.text)
        for (start, end), following in zip(text.spans, [*text.spans[1:], None], strict=True):
            span = text.text[start:end]
            assert not (header and header in span)
            assert not re.search(
                "tool_response[>|].|tool.output|TOOL_RESULTS|tool_result|functions.stock to", span
            )
            if following and following[0] == end:  # the model writes on
                assert not any(stop in span for stop in stops)
            elif not (name.startswith("gptoss") and span.endswith("<|end|>") and following):
                assert span.endswith(tuple(stops))
                assert sum(map(span.count, stops)) == 1
            if "Item" in span and len(stops) == 3:  # beside EOS and an answer's, a call has its own
                assert span.endswith(stops[1]) or name in ("gemma4_v2", "gemma4_v6")


@pytest.mark.parametrize("name", NAMES)
def test_a_published_template_trains_all_that_the_assistant_wrote_and_no_more_or_refuses(tokenizer, name):
    writer, stops, header = writer_for(name, tokenizer)
    for kind, messages in CONVERSATIONS.items():
        try:
            texts = written(writer, messages, TOOLS if kind in WITH_TOOLS else [])
        except BadRow as refusal:
            unwritable = f"{NO_TOOLS}|{NO_TEXT_WITH_CALLS}" if kind == "text and call" else NO_TOOLS
            assert kind in WITH_TOOLS and re.match(unwritable, name), f"{kind}: {refusal}"
        else:
            check(name, messages, texts, stops, header)


def test_trl_ships_the_templates_that_these_tests_rely_on():
    assert {"qwen3", "gptoss", "llama3_1", "gemma3", "glm4moe"} <= set(NAMES)


CALL = '<|tool_call>call:stock{item:<|"|>Item1<|"|>}<tool_call|><|tool_response>'
FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "kind", "prompt_end", "span"),
    [
        ("qwen3", "reasoning", "assistant\n", "<think>\nIdea1\n</think>\n\nSaid1<|im_end|>"),
        ("qwen3_5_nothink", "reasoning", "<think>\n", "Idea1\n</think>\n\nSaid1<|im_end|>"),
        ("deepseek_r1_distill", "reasoning", "<think>\n", "Idea1\n</think>\n\nSaid1<｜end▁of▁sentence｜>"),
        ("gptoss", "reasoning", "assistant", f"<|channel|>analysis<|message|>Idea1{FINAL}Said1<|return|>"),
        (
            "gptoss",
            "typed reasoning",
            "assistant",
            f"<|channel|>analysis<|message|>Idea1{FINAL}Said1<|return|>",
        ),
        ("gemma4", "reasoning", "model\n", "<|channel>thought\nIdea1\n<channel|>Said1<turn|>"),
        ("gemma4_v5", "reasoning", "model\n", "<|channel>thought\nIdea1\n<channel|>Said1<turn|>"),
        ("gemma4_v5", "text and call", "model\n", CALL),
    ],
)
def test_the_first_answer_has_the_form_that_the_model_must_write(tokenizer, name, kind, prompt_end, span):
    if name not in NAMES:
        pytest.skip(f"this TRL has no {name}")
    first = written(writer_for(name, tokenizer)[0], CONVERSATIONS[kind], TOOLS if kind in WITH_TOOLS else [])[
        0
    ]
    assert spans_of([first])[0] == span
    assert first.text[: first.spans[0][0]].endswith(prompt_end)
    assert ("<|think|>" in first.text) == (name.startswith("gemma4") and kind == "reasoning")


@pytest.mark.parametrize("name", sorted({"gemma4", "gemma4_v5", "diffusion_gemma"} & set(NAMES)))
def test_gemma_4_never_trains_a_result_that_stands_inside_the_assistants_turn(tokenizer, name):
    writer = writer_for(name, tokenizer)[0]
    messages = [ASKED, calling("Said1", "Item1"), result("Given4"), AGAIN, assistant("Said2")]
    texts = written(writer, messages, TOOLS)
    assert spans_of(texts) == [CALL, "Said1<turn|>", "Said2<turn|>"]


def test_glm_stops_after_a_call_at_the_token_that_opens_the_result(tokenizer):
    writer = writer_for("glm4moe", tokenizer)[0]
    for kind in ("call alone", "call"):
        assert spans_of(written(writer, CONVERSATIONS[kind], TOOLS))[0].endswith(
            "</tool_call><|observation|>"
        )
    assert writer.endings() == ["<|user|>", "<|observation|>"]


@pytest.mark.parametrize("name", ["qwen2_5", "gptoss"])
def test_a_text_and_the_call_after_it_are_one_turn(tokenizer, name):
    writer = writer_for(name, tokenizer)[0]
    sharegpt = [
        {"from": "human", "value": "Given2"},
        {"from": "gpt", "value": "Said1"},
        {"from": "function_call", "value": '{"name": "stock", "arguments": {"item": "Item1"}}'},
        {"from": "observation", "value": "Given4"},
        {"from": "gpt", "value": "Said2"},
    ]
    texts = written(writer, sharegpt, TOOLS)
    assert texts == written(writer, CONVERSATIONS["text and call"], TOOLS)
    assert WORD.findall(spans_of(texts)[0]) == ["Said1", "Item1"]
    assert "final" not in spans_of(texts)[0]
