"""Commands that look at a run's rows, and fork it."""

import sys
from typing import Annotated, Any

import typer

from nbfinetune.api.preview import harmless
from nbfinetune.api.run import Run
from nbfinetune.cli.arguments import AsJson, Detach, Overrides, RunName
from nbfinetune.cli.exports import Checkpoint, chosen
from nbfinetune.cli.training import attend
from nbfinetune.errors import InputError
from nbfinetune.recipe.load import parse_overrides

Top = Annotated[int, typer.Option(help="How many rows to print; 0 prints all.", min=0)]
_CHARACTERS = 300


def _print(text: str) -> None:
    print(harmless(text).encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding))


def _print_rows(table: Any, top: int, as_json: bool) -> None:
    table = table.head(top or None)
    if as_json:
        return print(table.to_json(orient="records"))
    for row in table.to_dict("records"):
        step = "" if row["step"] is None else f"  step {row['step']}"
        _print(f"{row['id']}  loss {row['loss']:.3f}{step}")
        row["text"] = row["text"].removesuffix(f"\n{row['answer']}")
        for key in ("text", "answer", "rejected", "label", "model_answer"):
            if isinstance(text := row.get(key), str) and (key != "answer" or text != row["text"]):
                _print(f"  {key + ':':14}{text[:_CHARACTERS]!r}")


def rows(
    name: RunName,
    step: Annotated[int | None, typer.Option(help="Only this step's. Default: all steps.")] = None,
    top: Top = 20,
    as_json: AsJson = False,
) -> None:
    """Print the rows that had the highest loss when they were trained on."""
    table = Run(name).rows
    if step is not None and (table := table[table["step"] == step]).empty:
        raise InputError(
            f"The run {name} has no rows of step {step}. `nbfinetune show {name}` says how far it is."
        )
    _print_rows(table.sort_values("loss", ascending=False, na_position="first"), top, as_json)


def suspects(
    name: RunName,
    top: Top = 20,
    limit: Annotated[int, typer.Option(help="Rows to score; 0 takes all.")] = 5000,
    checkpoint: Checkpoint = None,
    as_json: AsJson = False,
) -> None:
    """Print the rows that are likeliest to be wrong, with the model's own answers."""
    _print_rows(
        Run(name).suspects(limit=limit or None, answers=top or 200, **chosen(checkpoint)), top, as_json
    )


def inspect(
    name: RunName,
    row: Annotated[str, typer.Argument(help="FILE:LINE, or a number from the `row` column.")],
    checkpoint: Checkpoint = None,
) -> None:
    """Print each trained token of a row with its loss, before and after training."""
    _print(repr(Run(name).inspect(int(row) if row.isdecimal() else row, **chosen(checkpoint))))


def fork(
    name: RunName,
    overrides: Overrides = None,
    step: Annotated[str | None, typer.Option(help="A checkpoint's step, or best. Default: the last.")] = None,
    new_name: Annotated[str | None, typer.Option("--name", help="Default: NAME-fork.")] = None,
    detach: Detach = False,
) -> None:
    """Start a run from a checkpoint, with changes such as train.max_steps=200."""
    if {"name", "step"} & (changes := parse_overrides(overrides or [])).keys():
        raise InputError("Give the fork's name with --name, and its checkpoint with --step.")
    attend(Run(name).fork(chosen(step)["checkpoint"], name=new_name, **changes), detach)
