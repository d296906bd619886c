"""Commands that use a run's result."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from nbfinetune.api.run import Run
from nbfinetune.cli.arguments import RunName


def merge(
    name: RunName,
    output: Annotated[Path | None, typer.Option(help="A new or empty folder.", metavar="DIR")] = None,
) -> None:
    """Write the tuned model as a plain Transformers folder, and print its path."""
    print(Run(name).merge(output))


def register(
    name: RunName,
    model_name: Annotated[str, typer.Option("--as", help="The model's name in the registry.")],
) -> None:
    """Register the tuned model in MLflow."""
    print(Run(name).register(model_name))


def chat(
    name: RunName,
    prompt: Annotated[str | None, typer.Argument(help="Left out: each line of standard input.")] = None,
    system: Annotated[str | None, typer.Option(help="A system prompt.")] = None,
    max_new_tokens: int = 256,
) -> None:
    """Answer with the base and the tuned model."""
    run = Run(name)
    if prompt is None and sys.stdin.isatty():
        print("Type a prompt; Ctrl-D ends.", file=sys.stderr)
        batches = ([line.strip()] for line in sys.stdin if line.strip())
    else:
        given = [line.strip() for line in sys.stdin if line.strip()] if prompt is None else [prompt]
        batches = (batch for batch in [given])
    for prompts in batches:
        for answer in run.chat(prompts, system=system, max_new_tokens=max_new_tokens):
            print(answer, flush=True)
