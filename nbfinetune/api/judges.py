"""Has a function, a local model or an OpenAI-style endpoint say which of two answers is better.

Judges favour a position, so each pair is shown in both orders. One that changes its mind gives a tie.
"""

import inspect
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

from nbfinetune.api.server import Server
from nbfinetune.errors import InputError, RunError
from nbfinetune.launch.child import call
from nbfinetune.secrets import redact

_SHARE_OF_THE_FIRST = {"a": 1.0, "b": 0.0, "tie": 0.5}
_VERDICT = re.compile(r"^\W*(?:(?:answer|verdict)\W+)*(a|b|tie)\W*$", re.I | re.M)
_AT_ONCE = 4


class Pair(NamedTuple):
    prompt: str
    a: str
    b: str
    expected: str | None

    def question(self) -> str:
        reference = "" if self.expected is None else f"<reference>\n{self.expected}\n</reference>\n\n"
        return (
            f"Two assistants answered this request.\n\n<request>\n{self.prompt}\n</request>\n\n{reference}"
            f"<answer_A>\n{self.a}\n</answer_A>\n\n<answer_B>\n{self.b}\n</answer_B>\n\n"
            "Which answer is more correct and helpful? Length and order do not count. "
            "Reply with one word: A, B or tie."
        )


Judge = Callable[[list[Pair]], list[str | None]]
"""For each pair: `a`, `b`, `tie`, or None if its reply was none of those."""


def judge_of(given: Any, report: Callable[[str], None]) -> Judge:
    """Raises now if it cannot be used, before any answer is generated."""
    if isinstance(given, Server):
        return _endpoint({"url": given.base_url, "api_key": given.token})
    if isinstance(given, Mapping) or (isinstance(given, str) and "://" in given):
        return _endpoint({"url": given} if isinstance(given, str) else given)
    if isinstance(given, str | os.PathLike):
        call("nbfinetune.inference.judge:check", model=(model := os.fspath(given)))
        ask = partial(call, "nbfinetune.inference.judge:verdicts", on_progress=report, model=model)
        return lambda pairs: [word.lower() for word in ask(questions=[pair.question() for pair in pairs])]
    if not callable(given):
        raise InputError(
            "judge is a function of (prompt, a, b), a model's name, or an address such as http://host/v1."
        )
    return lambda pairs: [_called(given, pair) for pair in pairs]


def _called(function: Callable[..., Any], pair: Pair) -> str:
    more = {"expected": pair.expected} if "expected" in inspect.signature(function).parameters else {}
    try:
        said = function(*pair[:3], **more)
    except Exception as error:
        error.add_note(
            f"In the judge, given {pair.a!r} and {pair.b!r}. The answers are kept: trying again is quick."
        )
        raise
    if not (isinstance(said, str) and said.lower() in _SHARE_OF_THE_FIRST):
        raise InputError(f'The judge must return "A", "B" or "tie", and returned {said!r}.')
    return said.lower()


def _endpoint(given: Mapping[str, Any]) -> Judge:
    import openai

    if given.keys() - {"url", "model", "api_key"} or not isinstance(url := given.get("url"), str):
        raise InputError("judge: an endpoint is given as {'url': ..., 'model': ..., 'api_key': ...}.")
    # OpenAI's key goes only to the address that it is for.
    is_openai = url.rstrip("/") == os.environ.get("OPENAI_BASE_URL", "https://api.openai.com/v1").rstrip("/")
    key = (
        given.get("api_key")
        or os.environ.get("NBFINETUNE_JUDGE_KEY")
        or (is_openai and os.environ.get("OPENAI_API_KEY"))
    )
    client = openai.OpenAI(base_url=url, api_key=str(key or "none"), max_retries=3)

    def safely(request: Callable[[], Any]) -> Any:
        try:
            return request()
        except openai.OpenAIError as error:
            said = str(error).replace(key, "***") if key else str(error)
            raise RunError(redact(f"judge: {url} did not answer as it should: {said[:300]}")) from None

    offered = (
        [given["model"]] if given.get("model") else safely(lambda: [each.id for each in client.models.list()])
    )
    if len(offered) != 1:
        raise InputError(
            f"judge: that address has {len(offered)} models. Name one: judge={{'url': ..., 'model': ...}}."
        )

    def verdict(pair: Pair) -> str | None:
        messages: Any = [{"role": "user", "content": pair.question()}]
        reply = safely(lambda: client.chat.completions.create(model=offered[0], messages=messages))
        words = _VERDICT.findall(reply.choices[0].message.content or "")
        return words[-1].lower() if words else None

    def verdicts(pairs: list[Pair]) -> list[str | None]:
        with ThreadPoolExecutor(_AT_ONCE) as pool:
            return list(pool.map(verdict, pairs))

    return verdicts


def judged(judge: Judge, rows: list[dict[str, Any]]) -> tuple[list[float], str]:
    """For each row the tuned model's share of the win; and a sentence on how far the judge can be trusted."""
    differing = {
        n: Pair(row["prompt"], row["tuned"]["answer"], row["base"]["answer"], row.get("expected"))
        for n, row in enumerate(rows)
        if row["tuned"]["answer"].strip() != row["base"]["answer"].strip()
    }
    pairs = [each for pair in differing.values() for each in (pair, pair._replace(a=pair.b, b=pair.a))]
    said = judge(pairs) if pairs else []
    if (unread := said.count(None)) > len(said) / 2:
        raise RunError(
            f"judge: {unread} of its {len(said)} replies were not A, B or tie. Use a stronger model."
        )
    firsts = [_SHARE_OF_THE_FIRST[word or "tie"] for word in said]
    orders = {n: (one, 1 - other) for n, one, other in zip(differing, firsts[::2], firsts[1::2], strict=True)}
    steady = sum(one == other for one, other in orders.values())
    note = (
        f"The judge gave the same verdict in both orders for {steady} of the {len(orders)} pairs that differ."
    )
    note += f" {unread} of its replies had no verdict, and count as ties." if unread else ""
    return [sum(orders.get(n, (0.5, 0.5))) / 2 for n in range(len(rows))], note
