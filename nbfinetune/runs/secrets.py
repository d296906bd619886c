"""Takes secrets out of text before it is stored or shown."""

import os
import re
import sys
from typing import Any, TextIO

_SECRET_NAME = re.compile(r"(TOKEN|PASSWORD|PASSWD|SECRET|API_KEY|ACCESS_KEY)$")
_URL_PASSWORD = re.compile(r"(?<=://)([^/\s:@]*):[^/\s]*@")
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST = 6  # anything shorter would match ordinary words


def is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(name))


def redact(text: str) -> str:
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST and is_secret_name(name):
            text = text.replace(value, "***")
    return _HUB_TOKEN.sub("***", _URL_PASSWORD.sub(r"\1:***@", text))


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
