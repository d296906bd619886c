"""Keeps a run's base and tuned model loaded, and streams their answers token by token in turn."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from itertools import zip_longest
from pathlib import Path
from typing import Any

import torch

from nbfinetune.compat import cache_keyword
from nbfinetune.errors import InputError
from nbfinetune.model.adapter_files import load_adapter
from nbfinetune.model.loading import load_base
from nbfinetune.model.prompts import asking, open_uri
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import tokenizer_of, vision_of
from nbfinetune.model.served import placement
from nbfinetune.model.vision import Vision
from nbfinetune.progress import progress
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.files import read_json

_Side = tuple[Any, Callable[[], AbstractContextManager[Any]]]
"""A model, and the context in which it is that side's."""
_SHOW_EVERY_SECONDS = 0.05


def _sides(result: Result) -> dict[str, _Side]:
    def load(weights: Path, adapter: Path | None) -> Any:
        model = load_base(weights, result.recipe, result.plan, **placement(weights))
        return (load_adapter(model, adapter) if adapter else model).eval()

    tuned = load(*result.tuned())
    if result.start() == (result.tuned()[0], None):  # one copy of the weights serves both
        return {"base": (tuned, tuned.disable_adapter), "tuned": (tuned, nullcontext)}
    return {"base": (load(*result.start()), nullcontext), "tuned": (tuned, nullcontext)}


def _tokens(
    side: _Side, prompt: list[int], stops: list[int], limit: int, vision: Vision | None, images: list[str]
) -> Iterator[int]:
    (model, as_this_side), new, cache = side, prompt, None
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None) or 10**9
    if len(prompt) > context:
        raise InputError(
            f"The conversation has {len(prompt):,} tokens, and the model takes {context:,}. Clear it."
        )
    shift = 0
    for done in range(min(limit, context + 1 - len(prompt))):
        with torch.no_grad(), as_this_side():
            ids = torch.tensor([new], device=model.device)
            seen = vision.inputs(ids, images) if vision and cache is None else {}
            if vision and (spatial := vision.positions(ids, [len(new)], seen)) is not None:
                seen["position_ids"], shift = spatial, int(spatial.max()) + 1 - len(new)
            elif done and vision:  # or the model would go by the images of the last prompt that it read
                seen["position_ids"] = torch.tensor([[len(prompt) + done - 1 + shift]], device=model.device)
            output = model(
                **seen, input_ids=ids, **{cache_keyword(model): cache}, use_cache=True, logits_to_keep=1
            )
        new, cache = [int(output.logits[0, -1].argmax())], output.past_key_values
        if new[0] in stops:
            return
        yield new[0]


def converse(
    run: str, attempt: int, inbox: str, system: str | None, max_new_tokens: int, idle_seconds: float
) -> None:
    """Answers each request that appears as the file `inbox`, until none has come for `idle_seconds`.

    A request has its `number`, and for each side the `turns` so far. Replacing it ends its answers.
    One for a later `attempt` ends this process, whose weights a resume has replaced.
    """
    result = Result.open(run)
    if TASKS[result.plan.task].classifies:
        raise InputError(f"The run {result.folder.name} trained a classifier, which does not chat.")
    tokenizer, sides, answered, since = tokenizer_of(result), _sides(result), None, time.monotonic()
    visions: dict[str, Vision] = {}
    while time.monotonic() - since < idle_seconds or answered is None:
        if (request := read_json(Path(inbox))) == answered or not request["turns"]:
            answered = request
            time.sleep(0.05)
            continue
        if request["attempt"] != attempt:
            return
        streams = []
        images = request.get("images") or []
        for name, side in sides.items():
            if any(images) and name not in visions:
                visions[name] = vision_of(result, side[0], open_uri)
            prompt = asking(result.plan, tokenizer, system, request["turns"][name], images, visions.get(name))
            every = [uri for own in images for uri in own]
            streams.append(_tokens(side, prompt, result.stops, max_new_tokens, visions.get(name), every))
        answers: dict[str, list[int]] = {name: [] for name in sides}

        def tell(done: bool, number: int = request["number"], answers: Any = answers) -> None:
            texts = {name: tokenizer.decode(ids, skip_special_tokens=True) for name, ids in answers.items()}
            progress(json.dumps({"number": number, "done": done, "answers": texts | {"step": result.step}}))

        for tokens in zip_longest(*streams):
            for answer, token in zip(answers.values(), tokens, strict=True):
                answer += [] if token is None else [token]
            if time.monotonic() - since > _SHOW_EVERY_SECONDS:
                since = time.monotonic()
                tell(done=False)
                if read_json(Path(inbox)) != request:
                    break
        tell(done=True)
        answered, since = request, time.monotonic()
