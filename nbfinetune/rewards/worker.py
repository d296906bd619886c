"""What a reward worker does: it calls the user's functions, one request at a time."""

import asyncio
import inspect
import math
import random
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import numpy as np

from nbfinetune.errors import InputError
from nbfinetune.recipe import callables
from nbfinetune.recipe.data import normalized
from nbfinetune.recipe.pickles import with_cell_names
from nbfinetune.rewards.signatures import Signature, methods_of

Key = tuple[int, int]
"""A completion's group, and its place in that."""
_SHOWN = 2000  # characters of a completion, in an error


@dataclass(frozen=True)
class Scored:
    """A completion, as reward functions get it."""

    key: Key
    columns: dict[str, Any]
    own: dict[str, Any]
    """The arguments of a function of one completion."""
    of_trl: dict[str, Any]
    """Its item of each list that a function in TRL's form gets."""


@dataclass
class Scores:
    values: list[float | None] = field(default_factory=list)
    metrics: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, list[Any]] = field(default_factory=dict)


class Lost(Exception):
    """The environment was in a worker that has been replaced."""


def _arguments(signature: Signature, columns: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """A column is found whatever its letter case and spaces."""
    alike = {normalized(name): value for name, value in columns.items()}
    found = {name: alike[normalized(name)] for name in signature.parameters if normalized(name) in alike}
    offered = found | columns | ours
    return {
        key: value for key, value in offered.items() if signature.takes_all or key in signature.parameters
    }


@contextmanager
def _blaming(name: str, about: str) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        stack = traceback.TracebackException.from_exception(error)
        theirs = [at for at in stack.stack if at.filename != __file__ and "/asyncio/" not in at.filename]
        stack.stack = traceback.StackSummary.from_list(theirs)
        shown = with_cell_names("".join(stack.format()))
        raise InputError(f"{name} raised an error.\n\n{shown}\n{about}") from None


def _about(scored: Scored) -> str:
    prompt, completion = (scored.own[key][-_SHOWN:] for key in ("prompt", "completion"))
    return f"The prompt was: {prompt!r}\nThe completion was: {completion!r}"


def _number(value: Any, name: str, scored: Scored) -> float | None:
    plain = value.item() if getattr(value, "shape", None) == () else value
    if plain is None or (isinstance(plain, int | float) and not math.isinf(plain)):
        return None if plain is None else float(plain)
    raise InputError(
        f"{name} returned {repr(value)[:200]}. A reward must be a finite number, True, False or None.\n"
        + _about(scored)
    )


class Worker:
    def __init__(self, rewards: list[str], tools: list[str], factory: str | None) -> None:
        self._rewards = [(callables.name_of(path), callables.load(path)) for path in rewards]
        self._tools = {callables.name_of(path): callables.load(path) for path in tools}
        self._factory = callables.load(factory) if factory else None
        self._environment_name = callables.name_of(factory or "")
        if self._factory and hasattr(self._factory(), "get_reward"):
            self._rewards.append((self._environment_name, lambda environment: environment.get_reward()))
        self._environments: dict[Key, Any] = {}
        self._loop = asyncio.new_event_loop()

    def describe(self) -> list[tuple[str, bool]]:
        """Each reward's name, and whether it should get a whole group at once."""
        signatures = [(name, Signature.of(function)) for name, function in self._rewards]
        return [(name, each.takes_lists or each.is_async) for name, each in signatures]

    def run(self, method: str, seed: int, *arguments: Any) -> Any:
        """Seeded, so that a resume draws the same."""
        random.seed(seed)
        np.random.seed(seed)
        return getattr(self, method)(*arguments)

    def _finished(self, result: Any) -> Any:
        """The loop runs only for what is async, so a plain function is free to start its own."""
        return self._loop.run_until_complete(result) if inspect.isawaitable(result) else result

    def reset(self, key: Key, columns: dict[str, Any]) -> str:
        """As in TRL, an instance is made once and reset often."""
        assert self._factory
        with _blaming(f"{self._environment_name}.reset", f"The row was: {repr(columns)[:_SHOWN]}"):
            if key not in self._environments:
                self._environments[key] = self._factory()
            reset = self._environments[key].reset
            return str(self._finished(reset(**_arguments(Signature.of(reset), columns, {}))) or "")

    def use_tool(self, key: Key, name: str, arguments: dict[str, Any]) -> tuple[str, bool]:
        """The result, and whether the call failed. The model reads the error, and can learn from it."""
        tools = self._tools | (methods_of(self._environment(key)) if self._factory else {})
        try:
            if name not in tools:
                raise ValueError(f"Tool {name} not found.")
            return str(self._finished(tools[name](**arguments))), False
        except (Exception, SystemExit) as error:
            return str({"error": str(error)}), True

    def score(self, which: int, batch: list[Scored], state: dict[str, Any]) -> Scores:
        (name, function), scores = self._rewards[which], Scores()
        signature = Signature.of(function)
        shared = {
            "trainer_state": SimpleNamespace(**state),
            "log_metric": lambda name, value: scores.metrics.append((str(name), float(value))),
            "log_extra": lambda column, values: scores.extras.update({str(column): list(values)}),
        }
        call = self._score_lists if signature.takes_lists else self._score_each
        values = call(name, function, signature, batch, shared)
        scores.values = [_number(value, name, one) for value, one in zip(values, batch, strict=True)]
        return scores

    def _score_each(
        self, name: str, function: Callable, signature: Signature, batch: list[Scored], shared: dict[str, Any]
    ) -> list[Any]:
        """The calls of an async function run together."""
        results = []
        for one in batch:
            ours = one.own | shared | ({"environment": self._environment(one.key)} if self._factory else {})
            with _blaming(name, _about(one)):
                result = function(**_arguments(signature, one.columns, ours))
            results.append(
                asyncio.ensure_future(result, loop=self._loop) if inspect.isawaitable(result) else result
            )
        for place, one in enumerate(batch):
            with _blaming(name, _about(one)):
                results[place] = self._finished(results[place])
        return results

    def _score_lists(
        self, name: str, function: Callable, signature: Signature, batch: list[Scored], shared: dict[str, Any]
    ) -> list[Any]:
        columns = {key: [one.columns[key] for one in batch] for key in batch[0].columns}
        columns = {key: values for key, values in columns.items() if key not in ("prompt", "completion")}
        ours = {key: [one.of_trl[key] for one in batch] for key in batch[0].of_trl} | shared
        ours |= {"environments": [self._environment(one.key) for one in batch]} if self._factory else {}
        absent = dict.fromkeys(signature.columns(bool(self._factory)), [None] * len(batch))
        about = (
            _about(batch[0]) if len(batch) == 1 else f"The prompt was: {batch[0].own['prompt'][-_SHOWN:]!r}"
        )
        try:
            with _blaming(name, about):
                values = self._finished(function(**absent | _arguments(signature, columns, ours)))
        except InputError as error:
            values = error
        if isinstance(values, InputError):
            for one in batch if len(batch) > 1 else []:  # to find the completion that it fails on
                self._score_lists(name, function, signature, [one], shared)
            raise values
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != len(batch):
            raise InputError(
                f"{name} takes lists, and so must return a list of {len(batch)} rewards, one for each "
                f"completion. It returned {repr(values)[:200]}. To score one at a time, take `completion`."
            )
        return list(values)

    def _environment(self, key: Key) -> Any:
        if key not in self._environments:
            raise Lost
        return self._environments[key]
