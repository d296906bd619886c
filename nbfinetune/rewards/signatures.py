"""What the user's functions ask for and offer, read from their signatures."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

from nbfinetune.errors import InputError
from nbfinetune.recipe import Recipe, callables

OF_A_COMPLETION = (
    *("completion", "completion_answer", "completion_reasoning", "completion_messages"),
    *("completion_truncated", "environment"),
)
OF_A_GROUP = "completions", "prompts", "environments"
_OF_EITHER = "completion_ids", "trainer_state", "log_metric", "log_extra"


@dataclass(frozen=True)
class Signature:
    parameters: dict[str, bool]
    """By name, whether it must be given."""
    takes_all: bool
    is_async: bool

    @classmethod
    def of(cls, function: Callable) -> Self:
        every = inspect.signature(function).parameters.values()
        named = {
            p.name: p.default is p.empty for p in every if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
        }
        is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
        return cls(named, any(p.kind is p.VAR_KEYWORD for p in every), is_async)

    @property
    def takes_lists(self) -> bool:
        """As TRL's reward functions do."""
        names = self.parameters.keys()
        return not names.isdisjoint(OF_A_GROUP) or (self.takes_all and names.isdisjoint(OF_A_COMPLETION))

    def columns(self, has_environment: bool) -> list[str]:
        """The parameters that only the data can fill."""
        ours = {*_OF_EITHER, *(OF_A_GROUP if self.takes_lists else (*OF_A_COMPLETION, "prompt"))}
        ours -= set() if has_environment else {"environment", "environments"}
        return [name for name, required in self.parameters.items() if required and name not in ours]


def methods_of(environment: Any) -> dict[str, Callable]:
    """Those that are tools."""
    names = (
        name for name in dir(type(environment)) if name[0] != "_" and name not in ("reset", "get_reward")
    )
    return {
        name: getattr(environment, name)
        for name in names
        if inspect.isfunction(getattr(type(environment), name))
    }


@dataclass(frozen=True)
class Needs:
    """What preparing the data must know of the user's functions."""

    columns: dict[str, str]
    """Those that the data must have, each with a function that takes it."""
    filled: list[str]
    """Those that no row may leave empty."""
    named: list[str]
    """All that a function names."""
    tools: list[dict[str, Any]]
    """Their JSON schemas."""

    @classmethod
    def of(cls, recipe: Recipe) -> Self:
        """For a frozen recipe. It runs the user's code."""
        columns, filled, named = dict[str, str](), list[str](), list[str]()
        tools = [(callables.name_of(path), callables.load(path)) for path in recipe.tools]
        for path in recipe.reward:
            name, signature = callables.name_of(path), Signature.of(callables.load(path))
            if not signature.takes_lists and signature.parameters.keys().isdisjoint(
                (*OF_A_COMPLETION, "completion_ids")
            ):
                raise InputError(
                    f"reward: {name} has no parameter called `completion`, so it cannot see what the model "
                    f"wrote. Arguments are passed by name: def {name}(completion, ...)."
                )
            needed = signature.columns(bool(recipe.environment_factory))
            columns |= dict.fromkeys(needed, name)
            filled += [] if signature.takes_lists else needed
            named += signature.parameters
        if recipe.environment_factory:
            name, environment = callables.name_of(recipe.environment_factory), _environment(recipe)
            parameters = Signature.of(environment.reset).parameters
            columns |= {
                key: f"{name}.reset" for key, required in parameters.items() if required and key != "prompt"
            }
            named += parameters
            tools += methods_of(environment).items()
        return cls(columns, filled, named, _schemas(tools))


def _environment(recipe: Recipe) -> Any:
    name, factory = callables.name_of(recipe.environment_factory), callables.load(recipe.environment_factory)
    try:
        environment = factory()
    except Exception as error:
        raise InputError(f"environment_factory: {name}() raised {type(error).__name__}: {error}") from None
    if not callable(getattr(environment, "reset", None)):
        raise InputError(f"environment_factory: {name} has no method `reset`. Add def reset(self, **row).")
    if not (recipe.reward or recipe.teacher or hasattr(environment, "get_reward")):
        raise InputError(f"environment_factory: {name} has no `get_reward`. Add that method, or a `reward`.")
    return environment


def _schemas(tools: Iterable[tuple[str, Callable]]) -> list[dict[str, Any]]:
    schemas = {}
    for name, function in tools:
        from transformers.utils import get_json_schema

        if name in schemas:
            raise InputError(f"tools: two tools are called {name}. Rename one.")
        try:
            schemas[name] = get_json_schema(function)
        except Exception as error:
            raise InputError(
                f"tools: {name} cannot be described to the model: {str(error).rstrip('.!')}. A tool needs "
                "type hints, and a docstring with an `Args:` section that has a line for each argument."
            ) from None
        schemas[name]["function"]["name"] = name
    return list(schemas.values())
