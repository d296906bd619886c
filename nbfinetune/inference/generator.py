"""Writes completions, for rollouts, samples, chat and evaluation alike.

It takes no setting from the model's generation_config.json, which could make sampling nearly greedy. Each
completion has its own random numbers, so it does not depend on what else is in the batch.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig

from nbfinetune.errors import InputError
from nbfinetune.inference.choosing import Choice, Completion, choose
from nbfinetune.inference.graphs import uploaded
from nbfinetune.inference.slots import TokenStep, has_slots, slots_of
from nbfinetune.model.vision import Vision
from nbfinetune.plan.memory.sampling import sequences_at_once
from nbfinetune.plan.memory.shape import Shape
from nbfinetune.plan.model_config import language_config
from nbfinetune.system import free_host_memory

_PROMPT_TOKENS_AT_ONCE = 4096
_MOST_ARRIVING = 8


def _free_memory(device: torch.device) -> int:
    if device.type != "cuda":
        return free_host_memory()
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    return min(free + torch.cuda.memory_reserved(device), allowed) - torch.cuda.memory_allocated(device)


class Generator:
    def __init__(
        self,
        model: Any,
        stops: Sequence[int],
        temperature: float = 0.0,
        room: int | None = None,
        vision: Vision | None = None,
        token_step: TokenStep | None = None,
    ) -> None:
        """A temperature of 0 is greedy. `room` is the memory that it may take; by default, what is free."""
        self._model, self._stops, self._temperature, self._room = model, set(stops), temperature, room
        self._vision, self._token_step = vision, token_step
        # In a completion these would stand for images that are not there.
        marks = (getattr(model.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio"))
        self._never = [
            token
            for token in marks
            if token is not None and token < model.config.get_text_config().vocab_size
        ]

    @torch.no_grad()
    def complete(
        self,
        completions: list[Completion],
        on_progress: Callable[[int], None] = lambda done: None,
        arrivals: Callable[[], list[Completion]] | None = None,
    ) -> None:
        """Fills them in. Those with the same prompt should be neighbours.

        `arrivals` is asked between tokens for more to take on, where the model lets rows join a batch.
        """
        if not completions:
            return
        device = self._model.device
        shape = Shape.of(language_config(self._model.config.to_dict()))
        longest = max(len(one.prompt) + one.limit for one in completions)
        room = int(0.6 * _free_memory(device)) if self._room is None else self._room
        count = sequences_at_once(shape, self._model.dtype.itemsize, longest, room, device.type != "cpu")
        is_known = not self._vision or self._vision.is_known
        if is_known and has_slots(self._model):
            most = _MOST_ARRIVING if arrivals else len(completions)
            self._in_slots(completions, min(count, most), longest, on_progress, arrivals or list)
        else:
            self._in_padded_batches(completions, min(count, len(completions)), on_progress)

    def _in_slots(
        self,
        completions: list[Completion],
        count: int,
        longest: int,
        on_progress: Callable[[int], None],
        arrivals: Callable[[], list[Completion]],
    ) -> None:
        groups = (
            list(same) for _, same in itertools.groupby(completions, lambda one: (one.prompt, one.images))
        )
        waiting = deque(
            same[start : start + count] for same in groups for start in range(0, len(same), count)
        )
        active, unseen = list[Completion](), deque[Choice]()
        with slots_of(self._model, count, longest, self._vision, self._token_step) as slots:
            while active or waiting:
                # A group joins as soon as it fits, and whole, so that its prompt is read once.
                joining, tokens = list[Completion](), 0
                while (
                    waiting
                    and len(active + joining + waiting[0]) <= count
                    and tokens < _PROMPT_TOKENS_AT_ONCE
                ):
                    tokens += len(waiting[0][0].prompt)
                    joining += waiting.popleft()
                if joining:
                    logits = slots.add([one.prompt for one in joining], [one.images for one in joining])
                    active += joining
                else:
                    logits = slots.step()
                unseen.append(self._choose(joining or list(active), logits))
                slots.go_on_with(unseen[-1].tokens)
                # A GPU works on the next token while the host looks at this one.
                if len(unseen) > slots.runs_ahead:
                    unseen.popleft().hand_over(self._stops)
                if len(going := [slot for slot, one in enumerate(active) if not one.ended]) < len(active):
                    active = [active[slot] for slot in slots.keep(going)]
                    on_progress(len(completions) - len(active) - sum(map(len, waiting)))
                waiting.extend([one] for one in arrivals())

    def _in_padded_batches(
        self, completions: list[Completion], count: int, on_progress: Callable[[int], None]
    ) -> None:
        """For any other model. Transformers' `generate` runs it, and is told each token."""
        model = self._model.get_base_model() if hasattr(self._model, "get_base_model") else self._model
        own, model.generation_config = model.generation_config, GenerationConfig()
        waiting = sorted(completions, key=lambda one: (one.limit, -len(one.prompt)))
        try:
            while waiting:
                # One limit in a batch, or a long prompt would be taken past the model's context.
                batch = [one for one in waiting[:count] if one.limit == waiting[0].limit]
                self._pad_and_generate(model, batch)
                on_progress(len(completions) - len(waiting := waiting[len(batch) :]))
        finally:
            model.generation_config = own

    def _pad_and_generate(self, model: Any, batch: list[Completion]) -> None:
        def force(_: Tensor, logits: Tensor) -> Tensor:
            if going := [place for place, one in enumerate(batch) if not (one.ended and one.ids)]:
                self._choose([batch[place] for place in going], logits[going]).hand_over(self._stops)
            chosen = torch.tensor([one.ids[-1:] for one in batch], device=logits.device)
            return torch.zeros_like(logits).scatter_(1, chosen, 1)

        def have_ended(ids: Tensor, *_: Any, **__: Any) -> Tensor:
            return torch.full([len(ids)], all(one.ended for one in batch), device=ids.device)

        pads = [[0] * (len(batch[0].prompt) - len(one.prompt)) for one in batch]
        ids = [pad + one.prompt for pad, one in zip(pads, batch, strict=True)]
        mask = [pad + [1] * len(one.prompt) for pad, one in zip(pads, batch, strict=True)]
        padded, names = torch.tensor(ids, device=model.device), [name for one in batch for name in one.images]
        model.generate(
            input_ids=padded,
            **self._vision.inputs(padded, names) if self._vision else {},
            attention_mask=torch.tensor(mask, device=model.device),
            max_new_tokens=batch[0].limit,
            use_cache=True,
            logits_processor=[force],
            stopping_criteria=[have_ended],
        )

    def _choose(self, completions: list[Completion], logits: Tensor) -> Choice:
        never = uploaded(torch.tensor(self._never), logits.device) if self._never else None
        return choose(completions, logits, self._temperature, never)


def greedy(
    model: Any,
    prompts: list[list[int]],
    stops: Sequence[int],
    limit: int,
    on_progress: Callable[[int], None] = lambda done: None,
    vision: Vision | None = None,
    images: Sequence[list[str]] = (),
) -> list[list[int]]:
    """Each prompt's answer, without its stop token. `images` has the names of each prompt's."""
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 10**9
    if (longest := max(map(len, prompts), default=0)) > context:
        raise InputError(f"A prompt has {longest:,} tokens, and the model takes {context:,}. Shorten it.")
    if not all(prompts):
        raise InputError("A prompt is empty. Give some text to go on from.")
    completions = [
        Completion(prompt, min(limit, context + 1 - len(prompt)), images=list(names))
        for prompt, names in zip(prompts, images or [[]] * len(prompts), strict=True)
    ]
    Generator(model, stops, vision=vision).complete(completions, on_progress)
    return [one.without_stop for one in completions]
