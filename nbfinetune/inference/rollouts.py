"""Samples groups of completions, with their tool calls, and has them scored."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbfinetune.data.store.rows import IGNORED, PromptFacts, Row
from nbfinetune.errors import InputError
from nbfinetune.inference.choosing import Completion
from nbfinetune.inference.generator import Generator
from nbfinetune.inference.slots import TokenStep
from nbfinetune.inference.teacher import Teacher
from nbfinetune.inference.turns import Turns, reasoning_and_answer
from nbfinetune.model.vision import Vision
from nbfinetune.pictures import thumbnail
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.grpo import GrpoSettings
from nbfinetune.rewards.pool import Call, Pool
from nbfinetune.rewards.worker import Key, Scored
from nbfinetune.secrets import redact

_NO_RESULT = str({"error": "The tool did not finish."}), True


@dataclass
class Rollout:
    key: Key
    seed: tuple[int, ...]
    facts: PromptFacts
    prompt: list[int]
    images: list[str]
    ids: list[int] = field(default_factory=list)
    """All that follows the prompt."""
    sampled: list[bool] = field(default_factory=list)
    """For each of those, whether the model wrote it, and not a tool."""
    log_probs: list[float] = field(default_factory=list)
    """Of the sampled tokens, as they were drawn."""
    teacher_log_probs: np.ndarray | None = None
    messages: list[dict[str, Any]] = field(default_factory=list)
    text: str = ""
    truncated: bool = False
    tool_calls: int = 0
    tool_failures: int = 0
    rewards: dict[str, float | None] = field(default_factory=dict)
    reward: float | None = None
    """The weighted sum. None if the completion is unscored."""
    timed_out: str | None = None
    """The function that did not finish."""
    logged: list[tuple[str, float]] = field(default_factory=list)
    extras: dict[str, Any] = field(default_factory=dict)

    @property
    def question(self) -> str:
        return next(turn["content"] for turn in reversed(self.facts["messages"]) if turn["role"] == "user")

    @property
    def last_turn(self) -> str:
        return next(turn["content"] or "" for turn in reversed(self.messages) if turn["role"] == "assistant")

    @property
    def teacher_kl(self) -> np.ndarray:
        """For each sampled token, an estimate of the student's KL divergence from the teacher."""
        return np.subtract(
            self.log_probs, self.teacher_log_probs if self.teacher_log_probs is not None else self.log_probs
        )

    def row(self) -> Row:
        """The very tokens that were sampled: none is decoded and encoded again."""
        labels = [IGNORED] * len(self.prompt) + np.where(self.sampled, self.ids, IGNORED).tolist()
        return {
            "input_ids": np.array(self.prompt + self.ids),
            "labels": np.array(labels),
            "images": self.images,
        }

    def shown(self) -> dict[str, Any]:
        """As runs/rollouts.py stores it."""
        parts = {name: value if _is_number(value) else None for name, value in self.rewards.items()}
        facts = {
            "reward": self.reward,
            "rewards": parts,
            "tokens": len(self.ids),
            "truncated": self.truncated,
        }
        extras = {name: redact(str(value)) for name, value in self.extras.items()}
        return {"completion": redact(self.text), **facts} | ({"extras": extras} if extras else {})


Group = list[Rollout]


def shown(group: Group, vision: Vision | None = None) -> dict[str, Any]:
    images = {"images": [thumbnail(vision.open(name)) for name in group[0].images]} if vision else {}
    return {"prompt": redact(group[0].question), **images, "completions": [one.shown() for one in group]}


def _is_number(value: float | None) -> bool:
    return value is not None and not math.isnan(value)


def _seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


class Rollouts:
    def __init__(
        self,
        recipe: Recipe,
        data: dict[str, Any],
        tokenizer: Any,
        max_length: int,
        cores: int,
        teacher: Teacher | None = None,
    ) -> None:
        """For a frozen recipe. `data` is what preparing it found."""
        self._recipe, self.settings = recipe, GrpoSettings.of(recipe.train)
        self._max_length, self._teacher, self._stops = max_length, teacher, data["stop_token_ids"]
        self._turns = Turns(tokenizer, self._stops, data["tools"])
        self._pool = Pool(
            recipe, self.settings.reward_workers or min(max(cores, 1), 8), self.settings.reward_timeout
        )

    def close(self) -> None:
        self._pool.close()

    @property
    def has_rewards(self) -> bool:
        return bool(self._pool.rewards())

    def sample(
        self,
        model: Any,
        rows: Sequence[tuple[Row, tuple[int, ...]]],
        count: int,
        temperature: float,
        room: int | None = None,
        limit: int | None = None,
        vision: Vision | None = None,
        token_step: TokenStep | None = None,
    ) -> list[Group]:
        """`count` completions for each row, which comes with its seed."""
        groups = [
            [
                Rollout(
                    (place, n),
                    (*seed, n),
                    json.loads(row["facts"]),
                    row["input_ids"].tolist(),
                    row.get("images", []),
                )
                for n in range(count)
            ]
            for place, (row, seed) in enumerate(rows)
        ]
        every, limit = (
            [one for group in groups for one in group],
            limit or self.settings.max_completion_length,
        )
        if self._recipe.environment_factory:
            self._reset(every)
        generator, going = Generator(model, self._stops, temperature, room, vision, token_step), every
        for turn in range(self.settings.max_tool_calling_iterations + 1):
            completions = [
                Completion(one.prompt + one.ids, self._room(one, limit), (*one.seed, turn), one.images)
                for one in going
            ]
            generator.complete(completions)
            for one, completion in zip(going, completions, strict=True):
                one.ids += completion.ids
                one.sampled += [True] * len(completion.ids)
                one.log_probs += completion.log_probs
                one.messages.append(
                    self._turns.message(completion.prompt, completion.ids, completion.stopped)
                )
                one.truncated = not completion.stopped or "tool_calls" in one.messages[-1]
            going = [one for one in going if "tool_calls" in one.messages[-1]]
            if not going or turn == self.settings.max_tool_calling_iterations:
                break
            going = list(self._use_tools(going, limit))
        for one in every:
            written = one.ids[:-1] if one.ids[-1] in self._stops else one.ids
            one.text = self._turns.opening(one.prompt) + self._turns.decode(written)
        return groups

    def score(self, groups: list[Group], step: int, max_steps: int) -> None:
        given = self.settings.reward_weights or []
        weights, state = {}, {"global_step": step, "max_steps": max_steps}
        batches: list[tuple[str, int, Group]] = []
        for which, (name, takes_group) in enumerate(self._pool.rewards()):
            name = f"{name}_{which + 1}" if name in weights else name
            weights[name] = given[which] if which < len(given) else 1.0
            parts = groups if takes_group else [[one] for group in groups for one in group]
            batches += [(name, which, part) for part in parts]
        calls = [
            Call(
                part[0].key[0],
                ("score", _seed(part[0].seed, which), which, list(map(_for_rewards, part)), state),
            )
            for _, which, part in batches
        ]
        for (name, _, part), scores in zip(batches, self._pool.map(calls), strict=True):
            part[0].logged += scores.metrics if scores else []
            for place, one in enumerate(part):
                one.rewards[name] = scores.values[place] if scores else math.nan
                one.timed_out = one.timed_out if scores else name
                extras = scores.extras.items() if scores else ()
                one.extras |= {column: values[place] for column, values in extras if place < len(values)}
        for group in groups:
            _add_up(group, weights)
            if self._teacher:
                for one in group:
                    one.teacher_log_probs = self._teacher.log_probs(one.row())

    def _room(self, rollout: Rollout, limit: int) -> int:
        return min(limit, self._max_length - len(rollout.prompt)) - len(rollout.ids)

    def _reset(self, rollouts: Group) -> None:
        """A group's environments get one seed, so that a task drawn at random is the same for all."""
        calls = [
            Call(one.key[0], ("reset", _seed(one.seed[:-1]), one.key, one.facts["columns"]))
            for one in rollouts
        ]
        for one, observation in zip(rollouts, self._pool.map(calls), strict=True):
            if observation:
                asked = next(turn for turn in reversed(one.facts["messages"]) if turn["role"] == "user")
                asked["content"] += observation
                one.prompt = self._turns.encode(
                    self._turns.as_text(observation).join(one.facts["around_observation"])
                )
            if not one.question.strip() or len(one.prompt) >= self._max_length:
                what = (
                    f"of {len(one.prompt):,} tokens, which leaves no room"
                    if one.question.strip()
                    else "that is empty"
                )
                late = " It did not finish: see train.reward_timeout." * (observation is None)
                raise InputError(f"The environment's `reset` gave a prompt {what}.{late}")

    def _use_tools(self, rollouts: Group, limit: int) -> Iterator[Rollout]:
        """Yields those that have room to go on."""
        asked = [[call["function"] for call in one.messages[-1]["tool_calls"]] for one in rollouts]
        calls = [
            Call(
                one.key[0],
                ("use_tool", _seed(one.seed, len(one.ids), n), one.key, call["name"], call["arguments"]),
            )
            for one, own in zip(rollouts, asked, strict=True)
            for n, call in enumerate(own)
        ]
        results = iter(self._pool.map(calls))
        for one, own in zip(rollouts, asked, strict=True):
            names = [call["name"] for call in own]
            texts, failed = zip(*(next(results) or _NO_RESULT for _ in own), strict=True)
            one.tool_calls, one.tool_failures = one.tool_calls + len(own), one.tool_failures + sum(failed)
            ids = self._turns.results(names, list(texts))
            if ids is not None and len(ids) < self._room(one, limit):
                one.messages += [
                    {"role": "tool", "name": n, "content": t} for n, t in zip(names, texts, strict=True)
                ]
                one.ids += ids
                one.sampled += [False] * len(ids)
                yield one


def _for_rewards(one: Rollout) -> Scored:
    reasoning, answer = reasoning_and_answer(one.last_turn)
    own = {"prompt": one.question, "completion": one.last_turn, "completion_ids": one.ids}
    own |= {"completion_reasoning": reasoning, "completion_answer": answer}
    more = {"completion_messages": one.messages, "completion_truncated": one.truncated}
    as_text = one.facts["as_text"]
    lists = {"prompts": one.question if as_text else one.facts["messages"], "completion_ids": one.ids}
    return Scored(
        one.key,
        one.facts["columns"],
        own | more,
        lists | {"completions": one.last_turn if as_text else one.messages},
    )


def _add_up(group: Group, weights: dict[str, float]) -> None:
    """A function that gives None for a whole group does not apply. No other gap may count as 0."""
    applying = [name for name in weights if any(one.rewards[name] is not None for one in group)]
    for one in group:
        if applying and all(_is_number(one.rewards[name]) for name in applying):
            one.reward = sum(weights[name] * (one.rewards[name] or 0.0) for name in applying)
