"""Runs a run's models over its own rows: to show one token by token, and to find those that are wrong."""

import itertools
from typing import Any

import numpy as np

from nbfinetune.data.store.images import ImageStore
from nbfinetune.data.store.rows import IGNORED, Example, Row, open_rows, rows_of
from nbfinetune.inference.generator import greedy
from nbfinetune.model.prompts import last_answer
from nbfinetune.model.result import Result
from nbfinetune.model.scoring import (
    base_and_tuned,
    feature_caches,
    predictions,
    tokenizer_of,
    tuned_model,
    vision_of,
)
from nbfinetune.progress import Occasional
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.rows import row_losses

_BETA = 0.1  # it turns a change in log-probability into a loss, as in DPO


class _Stored:
    """By their places in the run's sources: the training rows, and then the held-out ones."""

    def __init__(self, result: Result) -> None:
        self.result, self.task = result, TASKS[result.plan.task]
        names = ["train", "eval"] if result.plan.data["eval_rows"] else ["train"]
        self._parts = [open_rows(result.folder.data / f"{name}.arrow", result.plan.task) for name in names]
        self.trained, self.count = len(self._parts[0]), sum(map(len, self._parts))
        self._caches = feature_caches(result)

    def __getitem__(self, place: int) -> Example:
        return self._parts[0][place] if place < self.trained else self._parts[1][place - self.trained]

    def sides(self, place: int) -> list[Row]:
        """As `predictions` takes them: only a classifier's has a `label`."""
        unwanted = set() if self.task.classifies else {"label"}
        return [{key: row[key] for key in row.keys() - unwanted} for row in rows_of(self[place])]

    def vision(self, model: Any, name: str) -> Any:
        if not self.result.plan.data.get("images"):
            return None
        return vision_of(self.result, model, ImageStore(self.result.folder.data).open, self._caches[name])


def inspect(run: str, row: int, checkpoint: int | str | None) -> list[tuple[str, float | None, float | None]]:
    """The row's text in pieces. Each trained token is one, with its base and its tuned loss."""
    stored = _Stored(result := Result.open(run, checkpoint))
    sides, tokenizer = stored.sides(row), tokenizer_of(result)

    def losses(model: Any, name: str) -> list[float]:
        vision = stored.vision(model, name)
        return [loss for side in sides for loss in predictions(model, side, vision)[0].tolist()]

    scores = zip(*base_and_tuned(result, losses), strict=True)
    if stored.task.classifies:
        text, label = tokenizer.decode(sides[0]["input_ids"].tolist(), True), sides[0]["label"]
        return [(f"{text}\n\nLabel: ", None, None), (result.plan.data["label_names"][label], *next(scores))]
    pieces: list[Any] = []
    for side, title in zip(
        sides, ["Chosen:\n", "\n\nRejected:\n"] if stored.task.paired else [""], strict=True
    ):
        pieces += [(title, None, None)] * bool(title)
        marks = [False, *(side["labels"][1:] != IGNORED)]
        texts = zip(token_texts(tokenizer, side["input_ids"].tolist()), marks, strict=True)
        for is_trained, own in itertools.groupby(texts, lambda pair: pair[1]):
            parts = [text for text, _ in own]
            pieces += (
                [(text, *next(scores)) for text in parts] if is_trained else [("".join(parts), None, None)]
            )
    return pieces


def token_texts(tokenizer: Any, ids: list[int]) -> list[str]:
    """A character of several tokens goes to its last."""
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer.backend_tokenizer, token) or "" for token in ids]


def suspects(
    run: str, checkpoint: int | str | None, limit: int | None, answers: int, max_new_tokens: int
) -> dict[str, list[Any]]:
    """Columns, with the rows in the order of their `score`."""
    stored = _Stored(result := Result.open(run, checkpoint))
    seen, report = row_losses(result.folder).dropna(), Occasional()
    seen = seen[seen["step"] <= result.step]
    # Against the others of its step, since all losses fall as the run goes on.
    against = seen["loss"] / seen.groupby("step")["loss"].transform("median").clip(lower=1e-6)
    priority = against.groupby(seen["row"]).last().reindex(range(stored.count), fill_value=1.0)
    places = sorted(priority.sort_values(ascending=False, kind="stable").index[:limit])
    if len(places) < stored.count:
        report.now(f"Scoring {len(places):,} of the {stored.count:,} rows. To score all, pass limit=None.")

    def scored(model: Any, name: str) -> list[list[Any]]:
        vision, found = stored.vision(model, name), []
        for done, place in enumerate(places):
            report(f"Scoring the {name} model: {done:,} of {len(places):,} rows.")
            found.append([predictions(model, side, vision) for side in stored.sides(place)])
        return found

    compares = stored.task.paired or stored.task.rated
    model = tuned_model(result) if not compares else None
    before, after = base_and_tuned(result, scored) if compares else (None, scored(model, "tuned"))
    if before:
        losses = scores = np.array(
            [_unlearned(stored[place], *pair) for place, *pair in zip(places, before, after, strict=True)]
        )
    else:
        losses = np.array([float(sides[0][0].mean()) for sides in after])
        # A model learns even a wrong row by heart in the end, but later than the others.
        later = (
            seen[seen.duplicated("row")]
            .groupby("row")["loss"]
            .agg(["sum", "count"])
            .reindex(places, fill_value=0)
        )
        scores = ((losses + later["sum"]) / (1 + later["count"])).to_numpy()
    order = np.argsort(-scores, kind="stable").tolist()
    ranked = [places[n] for n in order]
    own = _answers(
        stored, model or tuned_model(result), ranked, [after[n][0][1] for n in order], answers, max_new_tokens
    )
    steps = seen.groupby("row")["step"].last()
    return {
        "step": [int(steps[place]) if place in steps else None for place in ranked],
        "loss": losses[order].tolist(),
        "model_answer": own,
        "score": scores[order].tolist(),
        "held_out": [place >= stored.trained for place in ranked],
        "row": ranked,
    }


def _unlearned(example: Example, before: list[Any], after: list[Any]) -> float:
    """High where training has made the worse answer likelier, or the better one less likely."""
    gains = [float(old[0].sum() - new[0].sum()) for old, new in zip(before, after, strict=True)]
    gain = gains[0] - gains[1] if len(gains) == 2 else gains[0] if example["label"] else -gains[0]
    return float(np.logaddexp(0, -_BETA * gain))


def _answers(
    stored: _Stored, model: Any, places: list[int], guesses: list[Any], most: int, limit: int
) -> list[str | None]:
    """`guesses` are the model's first choices for each row's trained tokens."""
    result, report = stored.result, Occasional()
    if stored.task.classifies:
        return [result.plan.data["label_names"][guess[0]] for guess in guesses]
    tokenizer, found = tokenizer_of(result), {}
    asked: dict[int, tuple[list[int], Any]] = {}
    for place, guess in zip(places, guesses, strict=True):
        if parts := last_answer(side := stored.sides(place)[0]):
            if guess[-len(parts[1]) :].tolist() == parts[1]:  # greedy decoding would write just this
                found[place] = parts[1]
            elif len(asked) < most:
                asked[place] = parts[0], side.get("images", [])
    written = greedy(
        model,
        [prompt for prompt, _ in asked.values()],
        result.stops,
        limit,
        lambda count: report(f"The model has answered {count} of {len(asked)} prompts."),
        stored.vision(model, "tuned"),
        [images for _, images in asked.values()],
    )
    found |= dict(zip(asked, written, strict=True))
    return [
        tokenizer.decode(found[place], skip_special_tokens=True) if place in found else None
        for place in places
    ]
