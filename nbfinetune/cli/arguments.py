"""Arguments that several commands share."""

from typing import Annotated

import typer

RunName = Annotated[str, typer.Argument(help="The run's name, or its folder.", metavar="NAME")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(help="Changes to the recipe, such as train.max_steps=10.", metavar="[KEY=VALUE]..."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")]
Detach = Annotated[bool, typer.Option("--detach", help="Print the run's name and return at once.")]
