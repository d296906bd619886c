"""The `nbfinetune` command. Exit status: 0 done, 1 the run failed, 2 bad input."""

import sys

import typer

from nbfinetune.cli import data, doctor, estimate, explore, exports, lab, runs, sweeps, training
from nbfinetune.errors import InputError, NbfinetuneError

app = typer.Typer(
    help="Fine-tune a language model.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    training.run,
    data.data,
    estimate.estimate,
    training.wait,
    training.stop,
    training.resume,
    runs.ls,
    runs.show,
    runs.logs,
    runs.rollouts,
    explore.rows,
    explore.inspect,
    explore.suspects,
    explore.fork,
    runs.rm,
    sweeps.compare,
    doctor.doctor,
    lab.lab,
    exports.evaluate,
    exports.merge,
    exports.register,
    exports.serve,
    exports.gguf,
    exports.push,
    exports.chat,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="nbfinetune")
    except NbfinetuneError as error:
        print(f"nbfinetune: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
