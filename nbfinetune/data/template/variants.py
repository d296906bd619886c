"""Changes to a conversation that a template cannot write as it is. None of them loses any text."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace

from nbfinetune.data.formats.messages import Turn, joined

_FOLDED = "The template would lose the system prompt of {rows}, so it was put at the start of a user turn."
_ALTERNATED = (
    "The template needs turns to alternate, and those of {rows} do not. "
    "Neighbours with the same role were joined, and an empty user turn put before an opening answer."
)
MOVED = "The template writes a call's text after the result, so in {rows} that text opens the next answer."
_THOUGHT = "The template has one place for a call's text and reasoning, so those of {rows} were joined."
_ONE_BY_ONE = "The template writes one call in a turn, so in {rows} each call is followed by its result."


def _system_folded(turns: list[Turn]) -> list[Turn]:
    folded, waiting = [], ""
    for turn in turns:
        if turn.role == "system":
            waiting = joined(waiting, turn.content)
            continue
        if waiting and turn.role == "user":
            turn = replace(turn, content=joined(waiting, turn.content))
        elif waiting:
            folded.append(Turn("user", waiting))
        folded.append(turn)
        waiting = ""
    return [*folded, Turn("user", waiting)] if waiting else folded


def _alternating(turns: list[Turn]) -> list[Turn]:
    result: list[Turn] = []
    for turn in turns:
        last = result[-1] if result else None
        if turn.role == "assistant" and (last is None or last.role == "system"):
            result += [Turn("user", ""), turn]
        elif last is None or last.role != turn.role or turn.role == "tool" or last.calls:
            result.append(turn)
        elif turn.role == "assistant" and last.trained != turn.trained:
            result += [Turn("user", ""), turn]
        else:
            result[-1] = last.followed_by(turn)
    return result


def _texts_moved(turns: list[Turn]) -> list[Turn]:
    """The text beside a call goes to the answer that follows the results."""
    result = list(turns)
    for n, turn in enumerate(result):
        later = next((m for m in range(n + 1, len(result)) if result[m].role != "tool"), n)
        if turn.calls and turn.content and later > n + 1 and result[later].role == "assistant":
            if turn.trained and not result[later].trained:
                continue
            result[n] = replace(turn, content="", untrained=[])
            result[later] = replace(turn, reasoning="", calls=[]).followed_by(result[later])
    return result


def _calls_one_by_one(turns: list[Turn]) -> list[Turn]:
    result, waiting = [], list(turns)
    while waiting:
        turn = waiting.pop(0)
        results = list(itertools.takewhile(lambda later: later.role == "tool", waiting))
        if not 1 < len(turn.calls) == len(results):
            result.append(turn)
            continue
        del waiting[: len(results)]
        for call in turn.calls:
            own = next((n for n, one in enumerate(results) if one.call_id == call.id), 0)
            result += [replace(turn, calls=[call]), results.pop(own)]
            turn = replace(turn, content="", reasoning="", untrained=[])
    return result


def _texts_as_reasoning(turns: list[Turn]) -> list[Turn]:
    return [
        replace(turn, content="", reasoning=joined(turn.reasoning, turn.content))
        if turn.calls and turn.reasoning and not turn.untrained
        else turn
        for turn in turns
    ]


_CHANGES: dict[str, Callable[[list[Turn]], list[Turn]]] = {
    _FOLDED: _system_folded,
    _ALTERNATED: _alternating,
    MOVED: _texts_moved,
    _ONE_BY_ONE: _calls_one_by_one,
    _THOUGHT: _texts_as_reasoning,
}


def variants(turns: list[Turn]) -> Iterator[tuple[list[Turn], tuple[str, ...]]]:
    """The conversation as it is, and then changed more and more, each with the notes that tell how."""
    yield turns, ()
    for count in range(1, len(_CHANGES) + 1):
        for changes in itertools.combinations(_CHANGES, count):
            steps = list(itertools.accumulate(changes, lambda was, name: _CHANGES[name](was), initial=turns))
            if all(before != after for before, after in itertools.pairwise(steps)):
                yield steps[-1], changes
