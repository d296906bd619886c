"""Prepares a recipe's data once, for training and for the preview alike."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from nbfinetune.data.columns import choose_task
from nbfinetune.data.convert import Converter, RowCounts
from nbfinetune.data.formats.labels import RATINGS, check_ratings
from nbfinetune.data.images import RowImages
from nbfinetune.data.origins import origins_of, write_sources
from nbfinetune.data.prompts import PromptConverter
from nbfinetune.data.read.sources import Reader
from nbfinetune.data.rows import Notes, rows_text
from nbfinetune.data.selection import mixed, train_and_eval
from nbfinetune.data.store import cache
from nbfinetune.data.store import files as store
from nbfinetune.data.template.call_parser import add_call_parser
from nbfinetune.data.template.tokenizer import (
    known_stops,
    load_tokenizer,
    own_tokens,
    set_template,
    vocabulary_size,
)
from nbfinetune.errors import InputError
from nbfinetune.progress import progress
from nbfinetune.recipe import Recipe
from nbfinetune.recipe.tasks import TASKS, Task, setting_of
from nbfinetune.rewards.signatures import Needs
from nbfinetune.runs.files import link_or_copy, read_json, write_json

_SUMMARY = "prepared.json"
_BINS = 24


@dataclass(frozen=True)
class Prepared:
    task: str
    format: str
    fingerprint: str
    """Of the tokens and labels themselves."""
    train_rows: int
    eval_rows: int
    tokens: int
    """In the training rows."""
    longest: int
    skipped: int
    warnings: list[str]
    """Losses that follow from the user's own choices."""
    stop_token_ids: list[int]
    """The tokens that end an answer."""
    label_names: list[str]
    """A classifier's classes."""
    rows: int = 0
    """Read from all sources, the skipped ones too."""
    truncated: int = 0
    trained_tokens: int = 0
    label_counts: list[int] = field(default_factory=list)
    """Training rows, by label. For KTO: the undesirable, and the desirable."""
    histogram: dict[str, list[int]] = field(default_factory=dict)
    """Lengths before truncation: `counts[i]` are over `edges[i]` and at most `edges[i + 1]`."""
    pad_token_id: int | None = None
    cached: bool = False
    tokens_lost: int = 0
    """To `max_length`."""
    notes: list[str] = field(default_factory=list)
    """What else was found or done, as plain information."""
    tools: list[dict[str, Any]] = field(default_factory=list)
    """For GRPO: the JSON schemas of those that the prompts offer."""
    images: int = 0
    mix: list[list[int]] = field(default_factory=list)
    """If the sources have weights: each one's training rows, and how many of them an epoch draws."""
    special_token_ids: list[int] = field(default_factory=list)
    """Those of `special_tokens` whose embeddings are to be trained."""
    vocab_size: int = 0
    """If the special tokens need more embeddings than the model has."""


def prepare(
    recipe: Recipe, model_dir: Path, target: Path, max_length: int, report: Callable[[str], None] = progress
) -> Prepared:
    """Puts the rows' Arrow files, `images/` and `tokenizer/` into `target`."""
    with prepared_folder(recipe, model_dir, max_length, report=report) as (folder, prepared):
        ignore = shutil.ignore_patterns(_SUMMARY)
        shutil.copytree(folder, target, ignore=ignore, copy_function=link_or_copy, dirs_exist_ok=True)
    return prepared


@contextmanager
def prepared_folder(
    recipe: Recipe,
    model_dir: Path,
    max_length: int,
    for_training: bool = True,
    report: Callable[[str], None] = progress,
) -> Iterator[tuple[Path, Prepared]]:
    """The cache's folder for a frozen recipe."""
    notes = Notes()
    readers = [
        [Reader(part, notes) for part in parts] for parts in (recipe.data.parts(), recipe.data.eval_parts())
    ]

    needs = Needs.of(recipe) if recipe.task and TASKS[recipe.task].on_policy else None

    def build(folder: Path) -> None:
        built = _build(
            recipe,
            readers,
            model_dir,
            max_length,
            folder,
            notes,
            needs,
            RowImages(recipe, model_dir, folder, notes, report),
        )
        write_json(folder / _SUMMARY, asdict(built))
        if _changed(stamps):
            raise InputError("The data changed while it was being read. Start again once it is written.")

    stamps = {
        path: path.stat().st_mtime_ns for group in readers for r in group for path in r.files if path.exists()
    }
    key = cache.cache_key(recipe, readers, model_dir, max_length, needs and asdict(needs))
    with cache.entry(key, build) as (folder, cached):
        prepared = Prepared(**read_json(folder / _SUMMARY))
        more = _check_for_objective(prepared, recipe) if for_training else []
        yield folder, replace(prepared, cached=cached, notes=prepared.notes + more)


def _check_for_objective(prepared: Prepared, recipe: Recipe) -> list[str]:
    """Returns notes. They are not cached, since they depend on `train:` keys that change no token."""
    if TASKS[prepared.task].rated:
        weights = [setting_of(prepared.task, recipe.train, f"{name}_weight") for name in RATINGS]
        return check_ratings(prepared.label_counts, weights)
    if setting_of(prepared.task, recipe.train, "nll_on_prompt"):
        return [
            "ORPO also trains on the prompt of each chosen answer, as TRL's does. To train on the answers "
            "only, set `train.nll_on_prompt: false`."
        ]
    return []


def _changed(stamps: dict[Path, int]) -> bool:
    return any(not path.exists() or path.stat().st_mtime_ns != stamp for path, stamp in stamps.items())


def _build(
    recipe: Recipe,
    readers: list[list[Reader]],
    model_dir: Path,
    max_length: int,
    folder: Path,
    notes: Notes,
    needs: Needs | None,
    images: RowImages,
) -> Prepared:
    task_name = choose_task(recipe, readers[0] + readers[1])
    task = TASKS[task_name]
    tokenizer = load_tokenizer(recipe, model_dir)
    set_template(tokenizer, recipe, notes)
    tokenizer.save_pretrained(folder / "tokenizer")
    shared = tokenizer, model_dir, max_length, notes, images
    converter = PromptConverter(recipe, needs, *shared) if needs else Converter(recipe, task_name, *shared)

    files = [folder / f"{number}.staged" for number, group in enumerate(readers) if group]
    all_counts = [converter.convert(group, file) for group, file in zip(readers, files, strict=False)]
    converter.exclusions.check(notes)
    _check_cuts(all_counts, recipe, max_length, notes)
    for counts, kind in zip(all_counts, ("training", "eval"), strict=False):
        if not counts.lengths:
            raise InputError(
                " ".join([f"No {kind} row is left.", *notes.messages(True), *notes.messages(False)])
            )
    train, held_out = train_and_eval(all_counts, recipe, task, notes)
    mix = mixed(all_counts[0], train, readers[0], task, notes)
    if not task.on_policy:
        each = task.rows_per_example
        write_sources(folder / "sources.arrow", [(files[0], train[::each]), (files[-1], held_out[::each])])

    names = converter.classes.ordered()
    places = {name: place for place, name in enumerate(names)}
    renumbered = np.array([places[name] for name in converter.classes.numbers], dtype=np.int64)
    labels = [renumbered[np.asarray(counts.labels)] if names else None for counts in all_counts]
    label_counts = [] if labels[0] is None else np.bincount(labels[0][train], minlength=len(names)).tolist()
    if held_out.any():
        store.copy_rows(files[-1], folder / "eval.arrow", held_out, labels[-1])
    if train.all() and not names:
        files[0].rename(folder / "train.arrow")
    else:
        store.copy_rows(files[0], folder / "train.arrow", train, labels[0])
    for file in files:
        file.unlink(missing_ok=True)
        origins_of(file).unlink(missing_ok=True)

    wholes = all_counts[0].row_hashes.wholes
    if repeats := len(wholes) - len(np.unique(wholes)):
        notes.say(f"Duplicates of an earlier row: {rows_text(repeats)}. They are kept, and so weigh more.")
    if task.rated:
        kinds = np.asarray(all_counts[0].labels)
        if both := len(np.intersect1d(wholes[kinds == 0], wholes[kinds == 1])):
            notes.say(f"Answers labelled both true and false: {both:,}. Such rows work against each other.")
    elif names:
        converter.classes.check_counts(dict(zip(names, label_counts, strict=True)), notes)
    stop_token_ids = _stop_token_ids(converter, tokenizer, recipe, task, notes)
    if images.count:
        images.tokens.save(folder / "tokenizer")
    if needs and needs.tools:
        add_call_parser(converter.chat.probe, needs.tools)
        tokenizer.save_pretrained(folder / "tokenizer")
    if task.on_policy:  # a completion ends at any of them
        stop_token_ids += sorted(
            {*tokenizer.convert_tokens_to_ids([*known_stops(model_dir, tokenizer)])} - {*stop_token_ids}
        )
    needed = max(own := own_tokens(recipe, tokenizer), default=0) + 1
    return Prepared(
        task=task_name,
        format="+".join(converter.formats),
        fingerprint=cache.hash_files(sorted({*folder.glob("*.arrow")} - {folder / "sources.arrow"})),
        train_rows=int(train.sum()) // task.rows_per_example,
        eval_rows=int(held_out.sum()) // task.rows_per_example,
        tokens=int(np.asarray(all_counts[0].lengths)[train].sum()),
        longest=max(max(counts.lengths) for counts in all_counts),
        skipped=sum(counts.skipped for counts in all_counts),
        warnings=notes.messages(True),
        notes=notes.messages(False),
        tokens_lost=sum(counts.tokens_lost for counts in all_counts),
        stop_token_ids=stop_token_ids,
        label_names=names if task.classifies else [],
        rows=sum(counts.read for counts in all_counts),
        truncated=sum(counts.truncated for counts in all_counts),
        trained_tokens=int(np.asarray(all_counts[0].trained)[train].sum()),
        label_counts=label_counts,
        images=images.count,
        mix=mix,
        special_token_ids=[n for n in own if n != tokenizer.pad_token_id or n == tokenizer.eos_token_id],
        vocab_size=needed if needed > vocabulary_size(model_dir, tokenizer) else 0,
        tools=needs.tools if needs else [],
        pad_token_id=tokenizer.pad_token_id,
        histogram=_histogram(np.concatenate([counts.full_lengths for counts in all_counts]), max_length),
    )


def _check_cuts(all_counts: list[RowCounts], recipe: Recipe, max_length: int, notes: Notes) -> None:
    for counts, kind in zip(all_counts, ("", "eval "), strict=False):
        rows = len(counts.sizes) + counts.emptied
        if counts.emptied > rows / 10 and recipe.data.on_bad_rows == "stop":
            raise InputError(
                f"With max_length at {max_length:,} tokens, {counts.emptied:,} of the {rows:,} {kind}rows "
                f"keep nothing to learn. The longest has {max(counts.full_lengths):,} tokens. Raise "
                "`train.max_length`, or leave it out. To train on the rest, set `data.on_bad_rows: skip`."
            )
    if lost := sum(counts.tokens_lost for counts in all_counts):
        total = lost + sum(sum(counts.lengths) for counts in all_counts)
        cut = sum(counts.truncated + counts.emptied for counts in all_counts)
        notes.say(
            f"Truncated {rows_text(cut)} to max_length ({max_length:,} tokens), which loses {lost:,} of "
            f"{total:,} tokens ({lost / total:.1%}).",
            warning=True,
        )


def _stop_token_ids(
    converter: Converter, tokenizer: Any, recipe: Recipe, task: Task, notes: Notes
) -> list[int]:
    if not converter.used_template:
        return [] if task.classifies or tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    probe, vocabulary = converter.chat.probe, tokenizer.get_vocab()
    markers = dict.fromkeys(unit for unit in probe.units(probe.sample) if probe.is_marker(unit))
    lacking = [marker for marker in markers if marker not in vocabulary]
    if lacking and recipe.chat_template:  # with its own template, the model has learnt them spelt out
        spelt = f"The tokenizer lacks the template's markers {', '.join(lacking)}, so it spells them out."
        notes.say(spelt, warning=True)
    endings = converter.chat.endings()
    stops = [vocabulary[ending] for ending in endings if ending in vocabulary and probe.is_marker(ending)]
    if not stops:
        endless = (
            f"Answers end with {''.join(endings[:1])!r}, which is no special token here, so generation will "
            "not stop at it by itself. `chat_template: plain` ends them with the model's own EOS."
        )
        if not recipe.chat_template:
            raise InputError(f"The chat template of {recipe.model} does not fit its tokenizer. {endless}")
        notes.say(endless, warning=True)
    return list(dict.fromkeys(stops))


def _histogram(lengths: np.ndarray, max_length: int) -> dict[str, list[int]]:
    """Equal bins with an edge at max_length. One very long row must not squeeze the rest into one bin."""
    longest = int(lengths.max())
    step = -(-min(longest, max_length) // _BINS) or 1
    edges = [*range(0, min(longest, max_length), step), min(longest, max_length)]
    if longest > max_length:
        edges += [*range(max_length + step, min(longest, max_length + 6 * step), step), longest]
    counts = np.bincount(np.searchsorted(edges[1:], lengths), minlength=len(edges) - 1)
    return {"edges": edges, "counts": counts.tolist()}
