"""Shows what a recipe's data becomes, before any weights are loaded."""

import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from html import escape
from pathlib import Path
from typing import Any

from nbfinetune.api.exports import say
from nbfinetune.api.results import images_html
from nbfinetune.errors import InputError
from nbfinetune.launch.child import call
from nbfinetune.plan.profiles import with_profile
from nbfinetune.plan.trainer_keys import check_trainer_keys
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.freeze import freeze
from nbfinetune.recipe.load import RecipeLike, load_recipe
from nbfinetune.recipe.tasks import TASKS
from nbfinetune.runs.rollouts import caption

_SHOWN = 20  # examples; a notebook keeps its output
_CHARACTERS = 1200  # of one stretch of text; the middle of a longer one is left out
_LABELS = 30
_BLUE, _ORANGE = "#2f7ed8", "#e07b00"
_TEXT = (
    "white-space:pre-wrap;overflow-wrap:anywhere;max-height:22em;overflow:auto;margin:2px 0 10px;padding:8px"
)
_WARNING = f"border-left:3px solid {_ORANGE};padding-left:8px"
_TRAINED = "background:rgba(46,160,67,.3);color:inherit;border-bottom:2px solid #2ea043"
_AVOIDED = "background:rgba(229,72,77,.25);color:inherit;border-bottom:2px dashed #e5484d"


@dataclass(frozen=True, repr=False)
class Preview:
    format: str
    task: str
    rows: int
    """Read from all sources, the skipped ones too."""
    skipped: int
    truncated: int
    tokens_lost: int
    """To `max_length`."""
    train_rows: int
    eval_rows: int
    tokens: int
    trained_tokens: int
    longest: int
    max_length: int
    histogram: dict[str, list[int]]
    """Lengths before truncation: `counts[i]` are over `edges[i]` and at most `edges[i + 1]`."""
    lengths: list[int]
    """The tokens of each training row, or of both sides of a pair. `to_dict` leaves them out."""
    label_names: list[str]
    label_counts: list[int]
    cached: bool
    warnings: list[str]
    """Losses that follow from your own choices, such as `max_length`."""
    notes: list[str]
    """What else was found or done."""
    examples: list[dict[str, Any]]
    """Each has `text` (all that the model sees), `trained` (the spans under the loss), `spans` (where
    they are in the text) and `tokens`; for a classifier and KTO `label`, and for a preference `rejected`."""
    images: int = 0
    """In all the data. An example's `images` each have a `size`, `seen_at`, `tokens` and a `thumbnail`."""
    mix: list[list[int]] = field(default_factory=list)
    """If the sources have weights: each one's training rows, and how many of them an epoch draws."""
    rollouts: list[dict[str, Any]] = field(default_factory=list)
    """For GRPO: a few prompts, each with `completions` that the model has sampled, and their rewards."""

    def to_dict(self) -> dict[str, Any]:
        facts = asdict(replace(self, lengths=[]))
        del facts["lengths"]
        return facts

    def __repr__(self) -> str:
        return _as_text(vars(self))

    def _repr_html_(self) -> str:
        return _as_html(vars(self))


def preview(recipe: RecipeLike | Any = None, /, *, limit: int | None = 5, **keys: Any) -> Preview:
    """Reads and tokenises the data as training would, and returns counts, warnings and examples.

        preview(panel.recipe)
        preview("chats.jsonl", model="HuggingFaceTB/SmolLM2-135M-Instruct")

    The first argument is a recipe; or the data, if `model` is given and `data` is not. Other keywords
    are keys of the recipe. `limit` is how many examples to show; None shows all. All rows are counted.
    For GRPO it also loads the model, and samples and scores a few completions, unless `limit` is 0.
    """
    if limit is not None and (isinstance(limit, bool) or not isinstance(limit, int) or limit < 0):
        raise InputError(f"limit is the number of examples to show, not {limit!r}.")
    if recipe is None or ("model" in keys and "data" not in keys and not _is_recipe(recipe)):
        recipe = {} if recipe is None else {"data": recipe}
    with tempfile.TemporaryDirectory(prefix="nbfinetune-") as inputs:
        loaded, module = load_recipe(recipe, keys), "data.preview"
        if loaded.task and TASKS[loaded.task].on_policy and limit != 0:
            check_trainer_keys(loaded := with_profile(loaded))
            module = "inference.by_reward"
        frozen = freeze(loaded, Path(inputs)).model_dump(mode="json", exclude_unset=True)
        return Preview(
            **call(
                f"nbfinetune.{module}:preview",
                on_progress=lambda text: say(text.capitalize()),
                recipe=frozen,
                limit=limit,
            )
        )


def _is_recipe(value: Any) -> bool:
    if isinstance(value, str | Path):
        return str(value).endswith((".yaml", ".yml"))
    return isinstance(value, Recipe) or (isinstance(value, dict) and "data" in value)


def _summary(facts: dict[str, Any]) -> str:
    counts = [f"{facts['train_rows']:,} to train on"]
    kinds = {"eval_rows": "held out", "skipped": "skipped", "truncated": "truncated"}
    counts += [f"{facts[key]:,} {words}" for key, words in kinds.items() if facts[key]]
    task = TASKS[facts["task"]]
    trained = (
        "" if task.classifies or task.on_policy else f", {facts['trained_tokens']:,} of them under the loss"
    )
    return (
        f"Format {facts['format']}, task {facts['task']}. {facts['rows']:,} rows read: {', '.join(counts)}. "
        f"{facts['tokens']:,} tokens{trained}." + (f" {facts['images']:,} images." if facts["images"] else "")
    )


def _labels(facts: dict[str, Any]) -> str:
    pairs = list(zip(facts["label_names"], facts["label_counts"], strict=True))
    more = f", and {len(pairs) - _LABELS:,} more" if len(pairs) > _LABELS else ""
    return f"Labels: {', '.join(f'{name} ({count:,})' for name, count in pairs[:_LABELS])}{more}."


def _bins(facts: dict[str, Any]) -> list[tuple[str, int, bool]]:
    """Each bin's range and count, and whether it lies beyond max_length."""
    edges, counts = facts["histogram"]["edges"], facts["histogram"]["counts"]
    return [
        (f"{low + 1:,} to {high:,}", count, high > facts["max_length"])
        for low, high, count in zip(edges, edges[1:], counts, strict=False)
    ]


def _examples(facts: dict[str, Any]) -> Iterator[tuple[str, bool, list[tuple[str, bool]], list[Any]]]:
    """Each example's heading, whether its answer is bad, its text as (stretch, is trained), and images."""
    for number, example in enumerate(facts["examples"], 1):
        sides = (
            {", chosen": example, ", rejected": example["rejected"]}
            if "rejected" in example
            else {"": example}
        )
        for side, shown in sides.items():
            label = f", label {shown['label']}" if "label" in shown else ""
            cuts = [0, *(cut for span in shown["spans"] for cut in span), None]
            stretches = [(shown["text"][cuts[n] : cuts[n + 1]], n % 2 == 1) for n in range(len(cuts) - 1)]
            heading = f"Example {number}{side}: {shown['tokens']:,} tokens{label}"
            is_bad = shown is not example or (TASKS[facts["task"]].rated and shown["label"] == "undesirable")
            if token := shown.get("image_token"):
                run = re.compile(f"({re.escape(token)}){{2,}}")
                stretches = [
                    (run.sub(lambda n: f"[{n[1]} x {len(n[0]) // len(n[1])}]", text), on)
                    for text, on in stretches
                ]
            yield (
                heading,
                is_bad,
                [(_shortened(text), on) for text, on in stretches if text],
                shown.get("images", []),
            )


def _about(image: dict[str, Any]) -> str:
    scaled = (
        ", seen at {} x {}".format(*image["seen_at"]) if image["seen_at"] not in (None, image["size"]) else ""
    )
    return "Image of {} x {}{}: {:,} tokens".format(*image["size"], scaled, image["tokens"])


def _shortened(text: str) -> str:
    if len(text) <= _CHARACTERS + 100:
        return text
    half = _CHARACTERS // 2
    return f"{text[:half]} [… {len(text) - _CHARACTERS:,} characters not shown …] {text[-half:]}"


def harmless(text: str) -> str:
    """Data must not be able to steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: ascii(found[0])[1:-1], text)


def _as_text(facts: dict[str, Any]) -> str:
    lines = [_summary(facts), *([_labels(facts)] if facts["label_names"] else [])]
    lines += facts["notes"]
    lines += [f"Warning: {warning}" for warning in facts["warnings"]]
    lines += ["", f"Tokens in a row (max_length is {facts['max_length']:,}):"]
    bins = _bins(facts)
    most = max(count for _, count, _ in bins)
    for name, count, beyond in bins:
        if count:
            lines.append(
                f"{name:>18} {'#' * -(-count * 40 // most)} {count:,}{' too long' if beyond else ''}"
            )
    for heading, _, stretches, images in _examples(facts):
        key = "; ⟦trained⟧" if any(trained for _, trained in stretches) else ""
        lines += [
            "",
            f"--- {heading}{key}",
            *map(_about, images),
            "".join(f"⟦{text}⟧" if on else text for text, on in stretches),
        ]
    for group in facts["rollouts"]:
        lines += ["", f"--- Completions of: {_shortened(group['prompt'])}"]
        lines += [f"[{caption(one)}] {_shortened(one['completion'])}" for one in group["completions"]]
    return harmless("\n".join(lines))


def _safe(text: str) -> str:
    # Each dollar sign stands in an element of its own, or MathJax would typeset what lies between two.
    return escape(text).replace("$", "<span>$</span>")


def _histogram(facts: dict[str, Any]) -> str:
    bins = _bins(facts)
    most, bars = max(count for _, count, _ in bins), []
    line = f'<div style="height:100%;border-left:2px dashed {_ORANGE}" title="max_length"></div>'
    for name, count, beyond in bins:
        if beyond and line not in bars:
            bars.append(line)
        height = f"max(2px,{100 * count / most:.1f}%)" if count else "0"
        bars.append(
            f'<div title="{name} tokens: {count:,}" '
            f'style="flex:1;height:{height};background:{_ORANGE if beyond else _BLUE}"></div>'
        )
    longest, limit = facts["histogram"]["edges"][-1], facts["max_length"]
    caption = f"Rows by length, on a scale of 1 to {longest:,} tokens. " + (
        f"Those right of the line are over max_length, {limit:,}; the last bar holds all the longest."
        if longest > limit
        else f"All fit max_length, {limit:,}."
    )
    return (
        f'<div role="img" aria-label="{caption}" style="display:flex;align-items:flex-end;gap:2px;'
        f'height:70px;max-width:560px;border-bottom:1px solid #888">{"".join(bars)}</div>'
        f"<p>{caption}</p>"
    )


def _group_as_html(group: dict[str, Any]) -> str:
    cell = 'style="text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere;width:{}%"'
    rows = "".join(
        f"<tr><td {cell.format(25)}>{_safe(caption(one))}</td>"
        f"<td {cell.format(75)}>{_safe(_shortened(one['completion']))}</td></tr>"
        for one in group["completions"]
    )
    prompt = images_html(group.get("images", [])) + _safe(_shortened(group["prompt"]))
    return f'<p><b>{prompt}</b></p><table style="width:100%;margin:0 0 10px">{rows}</table>'


def _as_html(facts: dict[str, Any]) -> str:
    parts = [f"<p><b>{_safe(_summary(facts))}</b></p>"]
    if facts["label_names"]:
        parts.append(f"<p>{_safe(_labels(facts))}</p>")
    parts += [f"<p>{_safe(note)}</p>" for note in facts["notes"]]
    for warning in facts["warnings"]:
        parts.append(f'<p style="{_WARNING}">Warning: {_safe(warning)}</p>')
    parts.append(_histogram(facts))
    parts += map(_group_as_html, facts["rollouts"])
    if facts["examples"] and (task := TASKS[facts["task"]]).on_policy:
        parts.append("<p>The model sees these prompts, and learns from its own completions.</p>")
    elif facts["examples"] and not task.classifies:
        good, bad = (f'<mark style="{style}">this</mark>' for style in (_TRAINED, _AVOIDED))
        learns = f"learns {good}" if task.imitates else f"learns to prefer {good} and to avoid {bad}"
        parts.append(f"<p>The model sees it all, and {learns}.</p>")
    for heading, is_bad, stretches, images in _examples(facts | {"examples": facts["examples"][:_SHOWN]}):
        style = _AVOIDED if is_bad else _TRAINED
        text = "".join(f'<mark style="{style}">{_safe(t)}</mark>' if on else _safe(t) for t, on in stretches)
        shown = "".join(
            f'<div style="display:inline-block;margin-right:12px">'
            f"{images_html([one['thumbnail']])}<br>{_about(one)}</div>"
            for one in images
        )
        parts.append(
            f'<div>{_safe(heading)}</div>{shown}<pre style="{_TEXT};border:1px solid #8886">{text}</pre>'
        )
    if len(facts["examples"]) > _SHOWN:
        parts.append(f"<p>The other {len(facts['examples']) - _SHOWN:,} are in <code>.examples</code>.</p>")
    return f'<div class="nbf-preview tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'
