"""Takes secrets out of text before it is stored or shown."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TextIO

_SECRET_NAME = re.compile(r"(TOKEN|PASSWORD|PASSWD|SECRET|API_KEY|ACCESS_KEY)$")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*):[^/\s]*@")
_WHOLE_URL = re.compile(r"[\w+]{1,40}://[^/\s:@]*:([^/\s]*)@\S*")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST = 6  # anything shorter would match ordinary words
MASK = "***"
_ENVIRONMENT_KEY = re.compile(r"(sweep\.)?compute\.(setup|env(\..*)?)")
_ASSIGNMENT = re.compile(r"""(\w+)=((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|'"()<>\\])+)""")


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def secrets_in_environment() -> dict[str, tuple[str, str]]:
    """Each secret, with its variable, and whether it is all of the `value` or an address's `password`."""
    found = {}
    for name, value in os.environ.items():
        if is_secret_name(name):
            found[value] = (name, "value")
        elif address := _WHOLE_URL.fullmatch(value):
            found.setdefault(address[1], (name, "password"))
    return {secret: place for secret, place in found.items() if len(secret) >= _SHORTEST}


def secrets_in_text(text: str) -> list[str]:
    """Those that their form gives away: the hub's tokens, and the password of an address."""
    address = _WHOLE_URL.fullmatch(text)
    return _HUB_TOKEN.findall(text) + ([address[1]] if address and len(address[1]) >= _SHORTEST else [])


def redact(text: str) -> str:
    for secret, (_, part) in secrets_in_environment().items():
        # An address's password is often an ordinary word, such as `postgres`.
        if part == "value" or not secret.isalpha():
            text = text.replace(secret, "***")
    return _HUB_TOKEN.sub("***", _URL_PASSWORD.sub(r"\1:***@", text))


def is_environment_key(dotted: str) -> bool:
    """Whether a recipe's key is `setup`, or in `env`. Any of their values may be a secret."""
    return bool(_ENVIRONMENT_KEY.fullmatch(dotted))


def masked(value: Any, dotted: str = "", in_cell: bool = False) -> Any:
    """A recipe's keys, or the value of one, with MASK for `setup` and for each value of `env`.

    In a cell, `$name` is a variable of the notebook and no value.
    """
    if isinstance(value, Mapping):
        return {key: masked(item, f"{dotted}.{key}".lstrip("."), in_cell) for key, item in value.items()}
    if isinstance(value, list) and re.fullmatch(r"(sweep\.)?compute", dotted):  # a sweep's whole sections
        return [masked(item, dotted, in_cell) for item in value]
    names_a_variable = in_cell and isinstance(value, str) and re.fullmatch(r"\$\w+", value)
    return MASK if is_environment_key(dotted) and value is not None and not names_a_variable else value


def assigned_in(script: str) -> dict[str, str]:
    """Each value that lines of bash write after `NAME=`, with that name. A long one counts line by line."""
    found: dict[str, str] = {}
    for name, word in _ASSIGNMENT.findall(script):
        with suppress(ValueError):
            lines = "".join(shlex.split(word)).splitlines()
            found |= {line.strip(): name for line in lines if len(line.strip()) >= _SHORTEST}
    return found


def with_names_for(values: Mapping[str, str], text: str) -> str:
    """The text with `$NAME` in place of each value, which tells the owner as much."""
    if not values:
        return text
    either = "|".join(map(re.escape, sorted(values, key=len, reverse=True)))
    whole = rf"(?<![A-Za-z0-9])(?:{either})(?![A-Za-z0-9])"
    return re.sub(whole, lambda found: f"${values[found[0]]}", text)


class _Redacting:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(redact(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def redact_output() -> None:
    """For a process whose output is a log. Libraries print secrets: MLflow, a server's whole address."""
    sys.stdout, sys.stderr = _Redacting(sys.stdout), _Redacting(sys.stderr)
