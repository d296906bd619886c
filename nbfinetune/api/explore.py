"""What a `Run` tells about its rows: their losses, their tokens, and which look wrong."""

from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING, Any

from nbfinetune.api.exports import Checkpoint, Exports, check_count
from nbfinetune.errors import InputError
from nbfinetune.runs.folder import RunFolder
from nbfinetune.runs.rows import row_losses, sources_of

if TYPE_CHECKING:
    import pandas

_DARKEST_LOSS = 6.0
_UNDERLINE = "border-bottom:2px solid #8886"
_TEXT = "white-space:pre-wrap;word-break:break-word;max-height:30em;overflow:auto;margin:4px 0;padding:8px"


def _with_sources(folder: RunFolder, table: "pandas.DataFrame", *first: str) -> "pandas.DataFrame":
    """`table` has a `row` column. Its columns named in `first` go beside the answer."""
    from nbfinetune.plan.plan import Plan
    from nbfinetune.recipe.tasks import TASKS

    sources = sources_of(folder).take(table["row"].to_numpy()).to_pandas()
    task = TASKS[Plan.of(folder).task]
    prompt, answer = sources["prompt"], sources["answer"]
    sources["text"] = prompt if task.classifies else (prompt + "\n").where(prompt != "", "") + answer
    other = ["rejected"] if task.paired else ["label"] if task.rated else []
    whole = table.join(sources.rename(columns=dict(zip(["other"], other, strict=False))))
    front = ["step", "loss", "file", "line", "text", "answer", *other, *first]
    return whole[[*front, *(name for name in table if name not in front), "id"]]


@dataclass(frozen=True, repr=False)
class Inspection:
    """One row's tokens, with their losses under the base and the tuned model."""

    file: str
    line: int
    tokens: "pandas.DataFrame"
    """`text`, `base` and `tuned`. A piece that is not trained has no loss."""

    def _title(self, model: str) -> str:
        return f"{model.title()}: loss {self.tokens[model].mean():.3f}"

    def __repr__(self) -> str:
        from nbfinetune.api.preview import harmless

        lines = [
            f"{self.file}, line {self.line}. {self._title('base')}. {self._title('tuned')}.",
            "  base  tuned",
        ]
        for text, base, tuned in self.tokens.itertuples(index=False):
            lines.append(f"{'':13}  {text!r}" if base != base else f"{base:6.2f} {tuned:6.2f}  {text!r}")
        return harmless("\n".join(lines))

    def _repr_html_(self) -> str:
        def coloured(text: str, loss: float) -> str:
            if loss != loss:
                return f'<span style="opacity:.6">{escape(text)}</span>'
            fill = f"background:rgba(239,68,68,{0.75 * min(loss / _DARKEST_LOSS, 1):.2f})"
            return f'<span title="loss {loss:.3f}" style="{fill};{_UNDERLINE}">{escape(text)}</span>'

        sides = "".join(
            f'<div style="flex:1 1 20em;min-width:0"><b>{self._title(model)}</b>'
            f'<pre style="{_TEXT};border:1px solid #8884">'
            f"{''.join(map(coloured, self.tokens['text'], self.tokens[model]))}</pre></div>"
            for model in ("base", "tuned")
        )
        return (
            f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(self.file)}, line {self.line}. '
            "Trained tokens are underlined. The redder a token, the less the model expects it.</p>"
            f'<div style="display:flex;flex-wrap:wrap;gap:12px">{sides}</div></div>'
        )


class Exploring(Exports):
    @property
    def rows(self) -> "pandas.DataFrame":
        """Each row of each step so far, with its `step`, `loss`, `file`, `line` and `text`."""
        return _with_sources(self._folder, row_losses(self._folder))

    def inspect(self, row: Any, *, checkpoint: Checkpoint = None) -> Inspection:
        """Shows each trained token's loss, before and after training.

        `row` is a row of `run.rows` or `run.suspects()`, its `row` number, or FILE:LINE.
        """
        import pandas

        self._await_result(checkpoint is not None)
        sources = sources_of(self._folder)
        place = _place_of(row, sources)
        found = self._export("inference.rows:inspect", row=place, checkpoint=checkpoint)
        tokens = pandas.DataFrame(found, columns=["text", "base", "tuned"]).astype(
            {"base": float, "tuned": float}
        )
        return Inspection(sources["file"][place].as_py(), sources["line"][place].as_py(), tokens)

    def suspects(
        self,
        *,
        limit: int | None = 5000,
        answers: int = 200,
        max_new_tokens: int = 128,
        checkpoint: Checkpoint = None,
    ) -> "pandas.DataFrame":
        """The rows, the likeliest to be wrong first, with the tuned model's own answer as `model_answer`.

        Of more rows than `limit`, those that had the highest losses in training are scored. The model
        writes an answer for the first `answers` of the rows in which it would not write the row's own.
        """
        import pandas

        check_count("limit", 1 if limit is None else limit)
        check_count("answers", answers or 1)
        check_count("max_new_tokens", max_new_tokens)
        self._await_result(checkpoint is not None)
        sources_of(self._folder)
        options = {"limit": limit, "answers": answers, "max_new_tokens": max_new_tokens}
        found = self._export("inference.rows:suspects", checkpoint=checkpoint, **options)
        return _with_sources(self._folder, pandas.DataFrame(found).astype({"step": "Int64"}), "model_answer")


def _place_of(row: Any, sources: Any) -> int:
    from nbfinetune.recipe.exclude import ROW_ID

    if hasattr(row, "itertuples") and len(row) == 1:
        row = row.iloc[0]
    if not isinstance(row, str) and hasattr(row, "row"):
        row = row.row
    if hasattr(row, "__index__") and not isinstance(row, bool):
        if not 0 <= row < len(sources):
            raise InputError(f"There is no row {row}. The rows are numbered from 0 to {len(sources) - 1}.")
        return int(row)
    if not (isinstance(row, str) and (parts := ROW_ID.fullmatch(row)) and parts["file"]):
        raise InputError(
            'inspect() takes one row of run.rows, its `row` number, or a text such as "chats.jsonl:12".'
        )
    places = [
        int(place)
        for place in (sources["line"].to_numpy() == int(parts["line"])).nonzero()[0]
        if f"/{sources['file'][place]}".endswith(f"/{parts['file'].lstrip('/')}")
    ]
    if len({sources["file"][place].as_py() for place in places}) != 1:
        raise InputError(
            f"{row} is {'in several files' if places else 'no row of this run'}. Give its `row` number."
        )
    return places[0]
