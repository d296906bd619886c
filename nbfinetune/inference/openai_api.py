"""OpenAI's `/v1/chat/completions` and `/v1/models`, on the model that MLflow's server has loaded."""

import asyncio
import contextlib
import json
import re
import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from jinja2 import TemplateError
from pydantic import BaseModel, Field, ValidationError
from tokenizers.decoders import DecodeStream
from trl.chat_template_utils import add_response_schema

from nbfinetune.inference.batcher import Batcher
from nbfinetune.inference.choosing import Completion
from nbfinetune.inference.generator import Generator
from nbfinetune.inference.turns import Turns
from nbfinetune.model.prompts import open_uri
from nbfinetune.model.served import BadRequest, images_in, prompt_tokens, with_parsed_calls
from nbfinetune.model.vision import Vision

_USUAL_LIMIT = 4096  # tokens
_MAY_OPEN_A_CALL = re.compile(r"[<\[{]")


class _Asked(BaseModel):
    """What it names and does not honour is refused. Other keys, such as `user`, change no answer."""

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    stream: bool = False
    stream_options: dict[str, Any] = {}
    temperature: Annotated[float, Field(ge=0, le=100)] = 0.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    max_tokens: Annotated[int, Field(ge=1)] = _USUAL_LIMIT
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    n: Annotated[int, Field(ge=1, le=16)] = 1
    seed: int = Field(default_factory=lambda: secrets.randbits(32))
    stop: str | list[str] = []
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    chat_template_kwargs: dict[Literal["enable_thinking", "reasoning_effort"], Any] = {}
    frequency_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    presence_penalty: Annotated[float, Field(ge=0, le=0)] = 0
    logprobs: Literal[False] = False
    logit_bias: Annotated[dict, Field(max_length=0)] = {}
    functions: Annotated[list, Field(max_length=0)] = []
    response_format: dict[Literal["type"], Literal["text"]] = {}


class _Choice:
    """One answer, as far as it has been sent."""

    def __init__(
        self, index: int, completion: Completion, asked: _Asked, tokenizer: Any, turns: Turns | None
    ) -> None:
        self.index, self.completion, self._tokenizer, self._turns = index, completion, tokenizer, turns
        self._ends = [end for end in ([asked.stop] if isinstance(asked.stop, str) else asked.stop) if end]
        self._stream, self._read, self._text, self._sent = DecodeStream(skip_special_tokens=True), 0, "", ""
        self._may_be_a_call = False
        self.finish_reason: str | None = None

    def news(self, count: int, stopped: bool, ended: bool) -> dict[str, Any]:
        """The delta that the first `count` tokens allow."""
        for token in self.completion.ids[self._read : count - stopped]:
            piece = self._stream.step(self._tokenizer.backend_tokenizer, token) or ""
            # From here on nothing is sent until the end shows whether it was a call.
            if self._turns and _MAY_OPEN_A_CALL.search(self._tokenizer.decode([token])):
                self._may_be_a_call = True
            self._text += piece
        self._read = count
        if (
            cut := min((self._text.index(end) for end in self._ends if end in self._text), default=None)
        ) is not None:
            self.completion.is_unwanted, self.finish_reason = True, "stop"
            return self._content(self._text[:cut])
        if not ended:
            held = max(map(len, self._ends), default=1) - 1
            return {} if self._may_be_a_call else self._content(self._text[: max(len(self._text) - held, 0)])
        self.finish_reason = "stop" if stopped else "length"
        said = (
            self._turns.message(self.completion.prompt, self.completion.ids, stopped) if self._turns else {}
        )
        if not said.get("tool_calls"):
            return self._content(self._text)
        self.finish_reason = "tool_calls"
        calls = [
            {"index": index, "id": f"{secrets.randbits(32):09x}", "type": "function"}
            | {
                "function": {
                    "name": call["name"],
                    "arguments": json.dumps(call["arguments"], ensure_ascii=False),
                }
            }
            for index, call in enumerate(each["function"] for each in said["tool_calls"])
        ]
        rest = (said["content"] or "").strip().removeprefix(self._sent.strip())
        return ({"content": rest} if rest else {}) | {"tool_calls": calls}

    def _content(self, text: str) -> dict[str, Any]:
        new, self._sent = text[len(self._sent) :], text
        return {"content": new} if new else {}


class _Endpoint:
    def __init__(self, served: Any) -> None:
        """`served` is from model/served.py, perhaps of an earlier release."""
        self._served, self.name = served, served._facts["name"]
        self._chats = not served._facts["labels"] and served.tokenizer.chat_template
        self._processor = getattr(served, "_processor", None)
        if self._chats:
            vision = self._processor and Vision(served.model, self._processor, open_uri)
            self._batcher = Batcher(
                Generator(served.model, served._facts["stops"], vision=vision), served._one_at_a_time
            )
            if not getattr(served.tokenizer, "response_template", None):
                with contextlib.suppress(ValueError):  # then JSON in <tool_call> tags is read
                    add_response_schema(served.tokenizer)

    def choices(self, asked: _Asked) -> list[_Choice]:
        served, tools = self._served, asked.tools if asked.tool_choice == "auto" else []
        if not self._chats:
            raise BadRequest("This model does not chat. Send its requests to /invocations.")
        messages = [
            {key: value for key, value in turn.items() if value is not None} for turn in asked.messages
        ]
        try:
            messages = [
                turn | {"role": turn["role"].replace("developer", "system")}
                for turn in with_parsed_calls(messages)
            ]
            parts = [
                part for turn in messages if isinstance(turn["content"], list) for part in turn["content"]
            ]
            uris = [part["image_url"]["url"] for part in parts if part.get("type") == "image_url"]
            if (images := images_in(messages)) and not self._processor:
                raise BadRequest("This model was trained on text only. Leave out the images.")
            variables: Any = asked.chat_template_kwargs
            prompt = prompt_tokens(
                served.tokenizer, messages, tools or None, images, self._processor, **variables
            )
        except (KeyError, TypeError, AttributeError, json.JSONDecodeError, TemplateError) as error:
            raise BadRequest(f"The messages do not fit the model's chat template: {error!r}.") from None
        context = getattr(served.model.config.get_text_config(), "max_position_embeddings", None) or 2**20
        if not 0 < len(prompt) < context:
            raise BadRequest(f"The messages have {len(prompt):,} tokens, and the model takes {context:,}.")
        limit = min(asked.max_completion_tokens or asked.max_tokens, context - len(prompt))
        turns = Turns(served.tokenizer, served._facts["stops"], tools) if tools else None
        heat = max(asked.temperature, 1e-4) if asked.temperature else 0.0
        completions = [
            Completion(prompt, limit, (asked.seed % 2**32, n), uris, temperature=heat, top_p=asked.top_p)
            for n in range(asked.n)
        ]
        return [_Choice(n, each, asked, served.tokenizer, turns) for n, each in enumerate(completions)]

    async def deltas(self, choices: list[_Choice]) -> AsyncIterator[tuple[_Choice, dict[str, Any]]]:
        """Whoever stops reading this frees the model of its answers."""
        loop, news = asyncio.get_running_loop(), asyncio.Queue[Any]()

        def tell(item: Any) -> None:
            loop.call_soon_threadsafe(news.put_nowait, item)

        for choice in choices:
            one = choice.completion
            one.on_token = lambda choice=choice, one=one: tell((choice, len(one.ids), one.stopped, one.ended))  # type: ignore[misc]
            self._batcher.add(one, tell)
        try:
            while not all(choice.finish_reason for choice in choices):
                if isinstance(item := await news.get(), Exception):
                    raise item
                if not item[0].finish_reason:
                    yield item[0], item[0].news(*item[1:])
        finally:
            for choice in choices:
                choice.completion.is_unwanted = True

    def reply(self, kind: str, name: str, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": name,
            "object": kind,
            "created": int(time.time()),
            "model": self.name,
            "choices": choices,
        }


def _usage(choices: list[_Choice]) -> dict[str, Any]:
    read, written = len(choices[0].completion.prompt), sum(len(choice.completion.ids) for choice in choices)
    return {"usage": {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}}


def _error(message: str, kind: str = "invalid_request_error") -> dict[str, Any]:
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def _streamed(
    endpoint: _Endpoint, name: str, choices: list[_Choice], with_usage: bool
) -> AsyncIterator[str]:
    def event(choice: _Choice | None, delta: dict[str, Any]) -> str:
        own = (
            [{"index": choice.index, "delta": delta, "finish_reason": choice.finish_reason}] if choice else []
        )
        chunk = endpoint.reply("chat.completion.chunk", name, own) | ({} if choice else _usage(choices))
        return f"data: {json.dumps(chunk)}\n\n"

    for choice in choices:
        yield event(choice, {"role": "assistant", "content": ""})
    try:
        async with contextlib.aclosing(endpoint.deltas(choices)) as deltas:  # type: ignore[type-var]
            async for choice, delta in deltas:
                if delta or choice.finish_reason:
                    yield event(choice, delta)
    except Exception as error:
        yield f"data: {json.dumps(_error(repr(error), 'server_error'))}\n\n"
    if with_usage:
        yield event(None, {})
    yield "data: [DONE]\n\n"


async def _whole(endpoint: _Endpoint, name: str, choices: list[_Choice], request: Request) -> Response:
    messages: list[dict[str, Any]] = [{"role": "assistant", "content": ""} for _ in choices]
    try:
        async with contextlib.aclosing(endpoint.deltas(choices)) as deltas:  # type: ignore[type-var]
            async for choice, delta in deltas:
                if await request.is_disconnected():
                    break
                message = messages[choice.index]
                message |= delta | {"content": message["content"] + delta.get("content", "")}
    except Exception as error:
        return JSONResponse(_error(repr(error), "server_error"), 500)
    for message in (message for message in messages if "tool_calls" in message):
        message["content"] = message["content"].strip() or None
        message["tool_calls"] = [
            {key: call[key] for key in ("id", "type", "function")} for call in message["tool_calls"]
        ]
    own = [
        {"index": c.index, "message": messages[c.index], "finish_reason": c.finish_reason} for c in choices
    ]
    return JSONResponse(endpoint.reply("chat.completion", name, own) | _usage(choices))


def openai_routes(served: Any) -> APIRouter:
    router, endpoint, began = APIRouter(prefix="/v1"), _Endpoint(served), int(time.time())

    @router.get("/models")
    def models() -> dict[str, Any]:
        return {
            "object": "list",
            "data": [{"id": endpoint.name, "object": "model", "created": began, "owned_by": "user"}],
        }

    @router.post("/chat/completions")
    async def chat_completions(request: Request) -> Response:
        try:
            asked = _Asked.model_validate({k: v for k, v in (await request.json()).items() if v is not None})
            choices = endpoint.choices(asked)
        except ValidationError as error:
            first = error.errors()[0]
            return JSONResponse(
                _error(f"This model cannot take that `{first['loc'][0]}`. {first['msg']}."), 400
            )
        except (ValueError, AttributeError) as error:
            return JSONResponse(
                _error(str(error) if isinstance(error, BadRequest) else "Send one JSON object."), 400
            )
        name = f"chatcmpl-{secrets.token_hex(12)}"
        if not asked.stream:
            return await _whole(endpoint, name, choices, request)
        events = _streamed(endpoint, name, choices, bool(asked.stream_options.get("include_usage")))
        return StreamingResponse(events, media_type="text/event-stream")

    return router
