"""Turns what the base and the tuned model did on held-out rows into scores, and shows them."""

import importlib.util
import itertools
import math
import os
from collections.abc import Callable, Mapping
from html import escape
from typing import Any

import numpy as np
import pandas

from nbfinetune.api.intervals import Interval, bootstrap, of_estimates, of_means, wilson
from nbfinetune.api.judges import Judge, judged
from nbfinetune.api.results import images_html
from nbfinetune.errors import InputError
from nbfinetune.recipe.tasks import OBJECTIVES, TASKS

Metric = Callable[[str, str], float]
_Scored = tuple[dict[str, list[Interval]], list[dict[str, Any]]]
"""Each score's intervals, and the examples."""
_MODELS = ("base", "tuned")
_COLUMNS = [f"{name}{end}" for name in (*_MODELS, "change") for end in ("", "_low", "_high")]
_HARNESS_OPTIONS = (
    *("limit", "num_fewshot", "batch_size", "apply_chat_template", "system_instruction", "gen_kwargs"),
    "include_path",
)
_FAR = 0.3  # nats a token
_SHOWN, _CHARACTERS = 6, 300


def named_metrics(metric: Any) -> dict[str, Metric]:
    if callable(metric):
        name = getattr(metric, "__name__", "")
        metric = {name if name.isidentifier() else "metric": metric}
    if not (metric is None or (isinstance(metric, Mapping) and all(map(callable, metric.values())))):
        raise InputError("metric is a function of (answer, expected), or a dict of such functions.")
    if {"loss", "prompt", "expected", "drift"} & set(metric or {}):
        raise InputError(
            "A metric cannot be named loss, prompt, expected or drift. Name it: metric={'mine': ...}."
        )
    return {str(name): function for name, function in (metric or {}).items()}


def benchmark_request(given: Any) -> dict[str, Any]:
    """`tasks`, and the harness's other `options`."""
    options = dict(given) if isinstance(given, Mapping) else {"tasks": given}
    tasks = options.pop("tasks", None)
    tasks = (
        tasks.split(",") if isinstance(tasks, str) else [tasks] if isinstance(tasks, os.PathLike) else tasks
    )
    if not (
        isinstance(tasks, list | tuple)
        and tasks
        and all(isinstance(task, str | os.PathLike) for task in tasks)
    ):
        raise InputError(
            'benchmarks is a list of tasks or their YAML files, or {"tasks": [...], "limit": 100}.'
        )
    if unknown := sorted(options.keys() - set(_HARNESS_OPTIONS)):
        raise InputError(f"benchmarks: `{unknown[0]}` is no option. They are {', '.join(_HARNESS_OPTIONS)}.")
    if not importlib.util.find_spec("lm_eval"):
        raise InputError("benchmarks need lm-evaluation-harness. Install nbfinetune's `benchmarks` extra.")
    return {"tasks": [os.fspath(task).strip() for task in tasks], "options": options}


def _same(answer: str, expected: str) -> bool:
    return answer.strip() == expected.strip()


def _applied(name: str, metric: Metric, answer: str, expected: str) -> float:
    try:
        value = metric(answer, expected)
    except Exception as error:
        error.add_note(f"In {name}({answer!r}, {expected!r}). The answers are kept: trying again is quick.")
        raise
    if not (isinstance(value, int | float | np.number | np.bool_) and math.isfinite(value)):
        raise InputError(f"The metric {name} must return a number or a bool, and returned {value!r}.")
    return float(value)


def _macro_f1(rows: np.ndarray) -> float:
    """Of (true, predicted) numbers; as in training, over the labels that occur or are predicted."""
    size = rows.max() + 1
    either = np.bincount(rows.ravel(), minlength=size)
    right = np.bincount(rows[rows[:, 0] == rows[:, 1], 0], minlength=size)
    return float(np.mean(2 * right[either > 0] / either[either > 0]))


def _both(rows: list[Any], key: str) -> list[np.ndarray]:
    return [np.array([row[model][key] for row in rows]) for model in _MODELS]


def _loss(rows: list[Any]) -> list[Interval]:
    base, tuned = map(np.column_stack, zip(_both(rows, "loss"), _both(rows, "terms"), strict=True))
    return bootstrap(base, tuned, lambda part: float(part[:, 0].sum() / part[:, 1].sum()))


def _against_the_base(right: np.ndarray) -> list[Interval]:
    """Of a reward that compares a model with the base. The base itself favours nothing: half right."""
    share, low, high = of_means(1.0 * right, 1.0 * right)[1]
    return [(0.5, 0.5, 0.5), (share, low, high), (share - 0.5, low - 0.5, high - 0.5)]


def _pair_scores(rows: list[Any], has_reference: bool) -> dict[str, list[Interval]]:
    base, tuned = _both(rows, "lead")
    if has_reference:
        rewarded = _against_the_base(tuned > base)
    else:  # the reward is the mean log-probability of a token, which the base has too
        rewarded = of_means(*(1.0 * (lead > 0) for lead in _both(rows, "lead_per_token")))
    return {"accuracy": of_means(1.0 * (base > 0), 1.0 * (tuned > 0)), "reward_accuracy": rewarded}


def _rated_scores(rows: list[Any]) -> dict[str, list[Interval]]:
    """One loss over both kinds of answer would mean nothing: one should fall, and the other rise."""
    desirable = np.array([row["label"] == "desirable" for row in rows])
    kinds = {"loss": desirable, "undesirable_loss": ~desirable}
    scores = {name: _loss(list(itertools.compress(rows, kind))) for name, kind in kinds.items() if kind.any()}
    base, tuned = _both(rows, "loss")
    return scores | {"reward_accuracy": _against_the_base(np.where(desirable, tuned < base, tuned > base))}


class Evaluation:
    """The base and the tuned model on the same held-out rows."""

    scores: pandas.DataFrame
    """A row for each metric. `base`, `tuned` and `change` each have a 95% interval: `_low` and `_high`."""
    examples: pandas.DataFrame
    """A row for each example: `prompt`, `expected`, the `base` and `tuned` answers, and their scores."""
    general: pandas.DataFrame
    """For each general prompt the `base` and `tuned` answers, and `kl`. The most changed come first."""

    def __init__(self, found: dict[str, Any], metrics: dict[str, Metric], judge: Judge | None = None) -> None:
        """`found` may also have `general` prompts and `benchmarks`."""
        rows, task = found["rows"], TASKS[found["task"]]
        self._available, self._notes = found["available"], list[str]()
        intervals: dict[str, list[Interval]] = {}
        table: list[dict[str, Any]] = []
        if rows:
            intervals, table = self._by_reward(rows) if task.on_policy else self._by_answers(found, metrics)
        if judge:
            intervals["judge"] = self._by_judge(judge, rows, table)
        self.general = pandas.DataFrame(found.get("general"), columns=["prompt", *_MODELS, "kl"])
        if len(self.general):
            intervals["drift"] = self._drift()
        intervals |= {name: of_estimates(**both) for name, both in found.get("benchmarks", {}).items()}
        flat = {
            name: [number for interval in three for number in interval] for name, three in intervals.items()
        }
        self.scores = pandas.DataFrame.from_dict(flat, orient="index", columns=_COLUMNS)
        self._images = [row.get("images", []) for row in rows]
        self.examples = pandas.DataFrame(table)

    def _by_judge(self, judge: Judge, rows: list[Any], table: list[dict[str, Any]]) -> list[Interval]:
        if not (places := [n for n, row in enumerate(rows) if "answer" in row["tuned"]]):
            raise InputError(
                "These rows have no prompt to answer, so a judge has nothing to compare. Leave it out."
            )
        shares, note = judged(judge, [rows[n] for n in places])
        for n, share in zip(places, shares, strict=True):
            table[n] |= {"base_judge": 1 - share, "tuned_judge": share}
        self._ranked_by = "judge"
        self._notes.append(note)
        # A tie is half a win, and Wilson's bounds stay honest where the judge always says the same.
        value, low, high = wilson(np.array(shares))
        return [
            (1 - value, 1 - high, 1 - low),
            (value, low, high),
            (2 * value - 1, 2 * low - 1, 2 * high - 1),
        ]

    def _drift(self) -> list[Interval]:
        self.general = general = self.general.sort_values("kl", ascending=False, ignore_index=True)
        kl, changed = general["kl"].to_numpy(), int((general["base"] != general["tuned"]).sum())
        far = " That is far: the model may have forgotten things." * bool(kl.mean() > _FAR)
        self._notes.append(
            f"`drift` is how far the model has moved on {len(kl)} general prompts, as a token's KL "
            f"divergence from the base.{far} {changed} of those answers changed; `.general` has them."
        )
        return bootstrap(np.zeros(len(kl)), kl, lambda rows: float(rows.mean()))

    def _by_reward(self, rows: list[Any]) -> _Scored:
        """A score is over the prompts for which both models have it."""
        names, intervals = list(rows[0]["base"]["scores"]), {}
        self._ranked_by = names[0]
        for name in names:
            pairs = np.array([[row[model]["scores"][name] for model in _MODELS] for row in rows], dtype=float)
            if len(pairs := pairs[~np.isnan(pairs).any(axis=1)]):
                intervals[name] = of_means(pairs[:, 0], pairs[:, 1])
        return intervals, [
            {"prompt": row["prompt"]}
            | {model: row[model]["answer"] for model in _MODELS}
            | {
                f"{model}_{name}": np.float64(row[model]["scores"][name])
                for name in names
                for model in _MODELS
            }
            for row in rows
        ]

    def _by_answers(self, found: dict[str, Any], metrics: dict[str, Metric]) -> _Scored:
        rows, task = found["rows"], TASKS[found["task"]]
        asked = [row for row in rows if "expected" in row]
        if metrics and not asked:
            kind = "all undesirable" if task.rated else "plain text"
            raise InputError(f"These rows are {kind}, with no answer for a metric to judge. Leave it out.")
        usual = {"accuracy": _same} if task.classifies else {"exact_match": _same} if task.imitates else {}
        metrics = usual | metrics if asked else {}
        self._ranked_by = next(reversed(metrics), "loss")
        intervals = _rated_scores(rows) if task.rated else {"loss": _loss(rows)}
        table = [self._example(row, metrics) for row in rows]
        if task.paired:
            intervals |= _pair_scores(rows, OBJECTIVES[found["objective"]].has_reference)
        judged = [row for row in table if "expected" in row]
        for name in metrics:
            base, tuned = (np.array([row[f"{model}_{name}"] for row in judged]) for model in _MODELS)
            intervals[name] = of_means(base, tuned)
        if task.classifies:
            labels = np.array(
                [[(row["expected"], row[model]["answer"]) for row in rows] for model in _MODELS]
            )
            base, tuned = np.unique(labels, return_inverse=True)[1].reshape(labels.shape)
            intervals["macro_f1"] = bootstrap(base, tuned, _macro_f1)
        return intervals, table

    @staticmethod
    def _example(row: dict[str, Any], metrics: dict[str, Metric]) -> dict[str, Any]:
        example = {key: value for key, value in row.items() if key not in (*_MODELS, "images")}
        if "expected" in row:
            example |= {model: row[model]["answer"] for model in _MODELS}
            for name, metric in metrics.items():
                example |= {
                    f"{m}_{name}": _applied(name, metric, example[m], row["expected"]) for m in _MODELS
                }
        return example | {f"{model}_loss": row[model]["loss"] / row[model]["terms"] for model in _MODELS}

    @property
    def changed(self) -> pandas.DataFrame:
        """The examples whose answer changed: first those that got worse, then the most improved."""
        if "tuned" not in self.examples:
            return self.examples.iloc[:0]
        rows = self.examples.dropna(subset="tuned")
        rows = rows[rows["base"] != rows["tuned"]]
        gain = rows[f"tuned_{self._ranked_by}"] - rows[f"base_{self._ranked_by}"]
        gain = -gain if self._ranked_by in ("loss", "teacher_kl") else gain
        return rows.loc[gain.where(gain < 0, 1 + gain.max() - gain).sort_values(kind="stable").index]

    def to_dict(self) -> dict[str, Any]:
        examples = self.examples.astype(object).where(self.examples.notna(), None).to_dict("records")
        scores = self.scores.astype(object).where(self.scores.notna(), None).to_dict("index")
        return {
            "rows": len(examples),
            "scores": scores,
            "examples": examples,
            "general": self.general.to_dict("records"),
        }

    def _to_log(self) -> dict[str, Any]:
        report = self.to_dict() | {"scores": self.scores.to_dict("index")}
        return {"examples": report.pop("examples"), "report": report}

    def _title(self) -> str:
        of = f" of {self._available:,}" if self._available > len(self.examples) else ""
        return f"{len(self.examples):,}{of} held-out rows, with 95% intervals"

    def _summary(self) -> pandas.DataFrame:
        def cell(row: Any, name: str, form: str) -> str:
            return f"{row[name]:{form}} ({row[name + '_low']:{form}} to {row[name + '_high']:{form}})"

        forms = {"base": ".3f", "tuned": ".3f", "change": "+.3f"}
        cells = {
            metric: [cell(row, *form) for form in forms.items()] for metric, row in self.scores.iterrows()
        }
        return pandas.DataFrame.from_dict(cells, orient="index", columns=list(forms))

    def _shown(self) -> tuple[str, list[dict[str, str]]]:
        def short(text: str, key: str) -> str:
            if len(text) <= _CHARACTERS:
                return text
            return "…" + text[-_CHARACTERS:] if key == "prompt" else text[:_CHARACTERS] + "…"

        changed = self.changed
        rows = [
            {key: short(row[key], key) for key in ("prompt", "expected", *_MODELS) if key in row}
            for row in changed.head(_SHOWN).to_dict("records")
        ]
        return f"{len(changed):,} answers changed. Any that got worse come first; `.changed` has all.", rows

    def __repr__(self) -> str:
        title, rows = self._shown()
        blocks = ["\n".join(f"{key + ':':10}{text!r}" for key, text in row.items()) for row in rows[:3]]
        return "\n\n".join(
            [
                f"{self._title()}\n{self._summary().to_string()}",
                *self._notes,
                *([title, *blocks] * bool(rows)),
            ]
        )

    def _repr_html_(self) -> str:
        title, rows = self._shown()
        style = (
            'style="text-align:left;vertical-align:top;white-space:pre-wrap;overflow-wrap:anywhere;width:25%"'
        )
        html = f"<p>{self._title()}</p>{self._summary().to_html()}"
        html += "".join(f"<p>{escape(note)}</p>" for note in self._notes)
        if rows:
            head = "".join(f"<th {style}>{key}</th>" for key in rows[0])
            images = (images_html(self._images[place]) for place in self.changed.index)
            cells = (
                [shown + escape(row.pop("prompt")), *map(escape, row.values())]
                for row, shown in zip(rows, images, strict=False)
            )
            lines = ("".join(f"<td {style}>{cell}</td>" for cell in line) for line in cells)
            body = "".join(f"<tr>{line}</tr>" for line in lines)
            html += f"<p>{title}</p><table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{html}</div>'
