"""The options on the first line of a `%%finetune` cell, which the magic and the panel both read."""

import argparse
import keyword
import re
import shlex
from typing import Any, NoReturn

from nbfinetune.errors import InputError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"%%finetune: {message}. `%%finetune?` lists the options.")


def _gpus(text: str) -> int | list[int]:
    if not re.fullmatch(r"\[?\d+(, ?\d+)*,?\]?", text):
        raise argparse.ArgumentTypeError(f"give a count, such as 2, or ids, such as 0,3; not {text!r}")
    return int(text) if text.isdigit() else [int(index) for index in re.findall(r"\d+", text)]


def parse_options(line: str) -> argparse.Namespace:
    parser = _Parser(add_help=False, allow_abbrev=False)
    parser.add_argument("variable", nargs="?", default="run")
    parser.add_argument("--gpus", type=_gpus)
    parser.add_argument("--processes", type=int)
    parser.add_argument("--python", action="store_true")
    parser.add_argument("--name")
    parser.add_argument("--wait", action="store_true")
    parser.add_argument("--from", dest="base")
    try:
        words = shlex.split(line, comments=True)
    except ValueError as error:
        parser.error(str(error).lower())
    options = parser.parse_args(words)
    if not options.variable.isidentifier() or keyword.iskeyword(options.variable):
        parser.error(f"{options.variable!r} cannot be a variable's name; the run's own name goes in --name")
    return options


def compute_overrides(options: argparse.Namespace) -> dict[str, Any]:
    """GPUs replace CPU ranks, and the reverse."""
    overrides: dict[str, Any] = {} if options.gpus is None else {"gpus": options.gpus}
    if options.processes is not None:
        return {"gpus": 0, **overrides, "processes": options.processes}
    return overrides | ({"processes": None} if options.gpus else {})
