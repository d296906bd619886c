"""Chooses each completion's next token from its logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from nbfinetune.inference.graphs import kernels_for, uploaded
from nbfinetune.progress import Progress


@dataclass
class Completion:
    prompt: list[int]
    limit: int
    seed: Sequence[int] = (0,)
    images: list[str] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    """With the stop token, if one came."""
    log_probs: list[float] = field(default_factory=list)
    stopped: bool = False
    temperature: float | None = None
    """If not the generator's."""
    top_p: float = 1.0
    on_token: Callable[[], None] = lambda: None
    is_unwanted: bool = False

    @cached_property
    def random(self) -> np.random.RandomState:
        """One number is drawn for each token."""
        return np.random.RandomState(self.seed)

    @property
    def ended(self) -> bool:
        return self.stopped or self.is_unwanted or len(self.ids) >= self.limit

    @property
    def without_stop(self) -> list[int]:
        return self.ids[: len(self.ids) - self.stopped]


class Choice:
    """A token for each of some completions. A GPU can go on from it before the host has seen it."""

    def __init__(self, completions: list[Completion], tokens: Tensor, log_probs: Tensor) -> None:
        self._completions, self.tokens = completions, tokens
        self._on_host = [each.to("cpu", non_blocking=tokens.is_cuda) for each in (tokens, log_probs)]
        self._arrived = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def hand_over(self, stops: set[int]) -> None:
        if self._arrived:
            self._arrived.synchronize()
        found = zip(self._completions, *(each.tolist() for each in self._on_host), strict=True)
        for one, token, log_prob in found:
            if not (one.ended and one.ids):
                one.ids.append(token)
                one.log_probs.append(log_prob)
                one.stopped = token in stops
                one.on_token()
        Progress.steps += 1


def choose(completions: list[Completion], logits: Tensor, temperature: float, never: Tensor | None) -> Choice:
    """`never` are tokens that must not be chosen."""
    heats = [temperature if one.temperature is None else one.temperature for one in completions]
    shares = [
        max(1 - one.random.random_sample(), 1e-9) if heat else 0
        for one, heat in zip(completions, heats, strict=True)
    ]
    heat, share = uploaded(torch.tensor([heats, shares], dtype=torch.float32), logits.device)
    top_ps = [one.top_p for one in completions]
    if (kernels := kernels_for(logits.device)) and never is None and min(top_ps) >= 1:
        return Choice(completions, *kernels.draw(logits, heat, share))
    return Choice(completions, *draw(logits, heat, share, top_ps if any(heats) else None, never))


def draw(
    logits: Tensor, heats: Tensor, shares: Tensor, top_ps: list[float] | None, never: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tokens at which the chances add up to `shares`, and their log-probabilities.

    A row with a temperature of 0 gets its likeliest token. Without `top_ps` all rows do.
    """
    logits = logits.float() / heats.where(heats > 0, 1)[:, None]
    log_probs = logits.log_softmax(-1)
    if never is not None:
        logits.index_fill_(1, never, -torch.inf)
    tokens = logits.argmax(-1, keepdim=True)
    if top_ps:
        chances, last = log_probs.exp(), logits.shape[1] - 1
        if never is not None:
            chances.index_fill_(1, never, 0)
        for top_p, own in zip(top_ps, chances, strict=True):
            if top_p < 1:
                ordered = own.sort(descending=True).values
                own.masked_fill_(own < ordered[(ordered.cumsum(0) < top_p).sum().clamp(max=last)], 0)
        totals = chances.cumsum_(-1)
        drawn = torch.searchsorted(totals, shares[:, None] * totals[:, -1:]).clamp_(max=last)
        tokens = drawn.where(heats[:, None] > 0, tokens)
    return tokens[:, 0], log_probs.gather(1, tokens)[:, 0]
