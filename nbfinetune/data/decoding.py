"""Opens a text file in whichever encoding it was saved, compressed or not."""

import codecs
import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from nbfinetune.data.rows import MAX_ROW_CHARACTERS, TOO_LONG, Notes
from nbfinetune.errors import InputError

_CHUNK = 1 << 20
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16's, which it starts with
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_UTF8_LETTER = re.compile(rb"[\xc2\xc3][\x80-\xbf]|[\xe2-\xef][\x80-\xbf]{2}")
# Western words have a few accents among plain letters. Other scripts are runs of high bytes.
_OTHER_SCRIPT = re.compile(rb"[\xa1-\xff]{5}|[\x81\x8d\x8f\x90\x9d]")


def open_bytes(path: Path) -> Any:
    with path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if packed else path.open("rb")


def _chunks(path: Path) -> Iterator[tuple[int, bytes]]:
    """The file in pieces, each with the line that it starts on."""
    line = 1
    with open_bytes(path) as file:
        while chunk := file.read(_CHUNK):
            chunk += file.readline(_CHUNK)
            yield line, chunk
            line += chunk.count(b"\n")


def _first_line_not_utf8(path: Path) -> int | None:
    decoder = codecs.getincrementaldecoder("utf-8")()
    unbroken = 0
    for line, chunk in _chunks(path):
        try:
            decoder.decode(chunk)
        except UnicodeDecodeError as error:
            return line + chunk.count(b"\n", 0, error.start)
        unbroken = 0 if b"\n" in chunk else unbroken + len(chunk)
        if unbroken > 4 * MAX_ROW_CHARACTERS:
            break  # the reader will refuse such a line, or else meet any wrong byte itself
    return None


def _encoding(path: Path, notes: Notes) -> str:
    with open_bytes(path) as file:
        head = file.read(4096)
    if found := next((name for bom, name in _BOMS.items() if head.startswith(bom)), None):
        return found
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 16 and min(even, odd) < max(even, odd) / 4:
        return "utf-16-le" if odd > even else "utf-16-be"
    if even + odd > len(head) / 100 or head.startswith((b"PK\x03\x04", b"%PDF", b"\xd0\xcf\x11\xe0")):
        raise InputError(f"{path} is not a text file. Check that its name ends as its format does.")
    if (line := _first_line_not_utf8(path)) is None:
        return "utf-8-sig"
    for _, chunk in _chunks(path):
        if _OTHER_SCRIPT.search(chunk) or _UTF8_LETTER.search(chunk):
            raise InputError(
                f"{path}, line {line}: the text is neither UTF-8 nor Windows-1252 throughout, "
                "so its letters can only be guessed. Save the file as UTF-8."
            )
    notes.say(f"{path} is not UTF-8 and was read as Windows-1252. Check the accents in line {line}.")
    return "cp1252"


@contextmanager
def open_text(path: Path, notes: Notes) -> Iterator[IO[str]]:
    """Every kind of line end reads as `\\n`, so a file gives the same tokens wherever it was saved."""
    try:
        encoding = _encoding(path, notes)
        with io.TextIOWrapper(open_bytes(path), encoding=encoding) as file:
            yield file
    except UnicodeError as error:
        raise InputError(f"{path} is not valid text ({error}). Save it as UTF-8.") from None
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or incomplete ({error}). Copy or compress it again.") from None


def bounded_lines(file: IO[str], origin: str) -> Iterator[str]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{origin} {number}: {TOO_LONG}.")
        yield line
