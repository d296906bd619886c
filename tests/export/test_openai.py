"""OpenAI's own client against `run.serve()`."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.data.conftest import assistant, chat, user, write_lines
from tests.training import start

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_mlflow")]
TOOLS = [{"type": "function", "function": {"name": "sky", "parameters": {"type": "object"}}}]
CALL = {"type": "function", "function": {"name": "sky", "arguments": {"at": "Oslo"}}}
SAID = {"Hi": "Grüße, one two", "Bye": "See you"}


def test_it_streams_answers_several_at_once_and_gets_a_tool_call(tiny_model, tmp_path):
    called = [assistant("", tool_calls=[CALL]), {"role": "tool", "content": "rain"}, assistant("Wet")]
    rows = [
        chat(user("Oslo?"), *called, tools=TOOLS),
        *(chat(user(q), assistant(a)) for q, a in SAID.items()),
    ]
    keys = {"chat_template": "chatml", "special_tokens": ["<|im_start|>", "<|im_end|>"], "lora": False}
    keys |= {"train__max_steps": 100, "train__learning_rate": 5e-3, "train__per_device_train_batch_size": 3}
    run = start(tiny_model, write_lines(tmp_path / "a.jsonl", rows), "helper", **keys).wait()
    with run.serve() as server:
        client = openai.OpenAI(base_url=server.base_url, api_key=server.token, max_retries=0)
        (model,) = client.models.list()

        def ask(*messages, **more):
            return client.chat.completions.create(model=model.id, messages=messages, **more)

        *chunks, last = ask(user("Hi"), stream=True, stream_options={"include_usage": True})
        pieces = [chunk.choices[0].delta.content or "" for chunk in chunks]
        assert "".join(pieces) == SAID["Hi"] == server.chat("Hi") and "ü" in pieces
        assert chunks[-1].choices[0].finish_reason == "stop"
        assert last.usage.completion_tokens == len(SAID["Hi"].encode()) + 1
        with ThreadPoolExecutor(6) as pool:
            replies = list(pool.map(lambda text: ask(user(text)), [*SAID] * 3))
        assert [reply.choices[0].message.content for reply in replies] == [*SAID.values()] * 3
        for more, expected in (({"stop": " one"}, ("Grüße,", "stop")), ({"max_tokens": 2}, ("Gr", "length"))):
            (choice,) = ask(user("Hi"), **more).choices
            assert (choice.message.content, choice.finish_reason) == expected
        sampled = [
            [
                choice.message.content
                for choice in ask(user("Hi"), n=3, temperature=5, seed=1, max_tokens=9).choices
            ]
            for _ in range(2)
        ]
        assert sampled[0] == sampled[1] and len(set(sampled[0])) == 3

        whole = ask(user("Oslo?"), tools=TOOLS).choices[0]
        with client.chat.completions.stream(model="any", messages=[user("Oslo?")], tools=TOOLS) as stream:
            streamed = stream.get_final_completion().choices[0]
        for choice in (whole, streamed):
            (call,) = choice.message.tool_calls
            assert (choice.finish_reason, call.function.name) == ("tool_calls", "sky")
            assert json.loads(call.function.arguments) == {"at": "Oslo"} and not choice.message.content
        result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "rain"}
        assert ask(user("Oslo?"), whole.message, result, tools=TOOLS).choices[0].message.content == "Wet"

        for more, message in (({"logprobs": True}, "logprobs"), ({"tool_choice": "required"}, "tool_choice")):
            with pytest.raises(openai.BadRequestError, match=message):
                ask(user("Hi"), **more)
        with pytest.raises(openai.BadRequestError, match="the model takes 1,024"):
            ask(user("a" * 2000))
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="wrong").models.list()
