"""Opens a text file, compressed or not."""

import gzip
import io
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nbfinetune.data.rows import MAX_ROW_CHARACTERS, TOO_LONG
from nbfinetune.errors import InputError


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def _undecodable(path: Path, encoding: str) -> InputError:
    with io.TextIOWrapper(open_bytes(path), encoding=encoding, errors="replace") as file:
        lines = iter(lambda: file.readline(MAX_ROW_CHARACTERS), "")
        try:
            line = next((n for n, text in enumerate(lines, 1) if "\ufffd" in text or "\0" in text), 1)
        except (UnicodeError, EOFError, zlib.error, gzip.BadGzipFile):
            line = 1
    return InputError(
        f"{path}, line {line}: the text is not {encoding.upper()}. Save the file as UTF-8, or name its "
        "encoding in `data.encoding`: cp1252 is usual for Excel's CSV in Western languages, and utf-16 for "
        "its Unicode text."
    )


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Every kind of line end reads as `\\n`, so a file gives the same tokens wherever it was saved."""
    try:
        with io.TextIOWrapper(open_bytes(path), encoding=encoding) as file:
            head = file.read(4096)
            if head.count("\0") > max(1, len(head) / 100):  # UTF-16 can pass as UTF-8 that is full of NULs
                raise _undecodable(path, encoding)
            yield rewound(file)
    except UnicodeError:
        raise _undecodable(path, encoding) from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or incomplete ({error}). Copy or compress it again.") from None


def rewound(file: IO[str]) -> IO[str]:
    """The file at its start, after any byte order mark."""
    file.seek(0)
    if file.read(1) != "\ufeff":
        file.seek(0)
    return file


def bounded_lines(file: IO[str], origin: str) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{origin} {number}: {TOO_LONG}.")
        yield line
