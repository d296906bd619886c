"""The part of a cell or a file that some code was compiled from. The rest may hold secrets."""

import ast
import linecache
import re
from collections.abc import Iterable, Iterator
from types import CodeType

_Span = tuple[int, int, int, int | None]  # first line, its column, last line, its end; as `ast` counts


def lines_of(filename: str, codes: Iterable[CodeType]) -> list[str]:
    """The file's lines, blank but for this code. Each keeps its place, for tracebacks and `inspect`."""
    lines, starts = linecache.getlines(filename), {(code.co_name, code.co_firstlineno) for code in codes}
    if any(name == "<module>" for name, _ in starts):
        return lines
    try:
        tree = ast.parse("".join(lines))
    except (SyntaxError, ValueError):
        return []
    whole = [line.encode().rstrip(b"\n") for line in lines]
    kept = [bytearray(re.sub(rb"[^\t]", b" ", line)) for line in whole]
    for first, start, last, end in (span for node in ast.walk(tree) for span in _spans(node, starts)):
        for number in range(first, last + 1):
            part = slice(start if number == first else 0, end if number == last else None)
            kept[number - 1][part] = whole[number - 1][part]
    return [line.decode().rstrip() + "\n" for line in kept]


def _spans(node: ast.AST, starts: set[tuple[str, int]]) -> Iterator[_Span]:
    if isinstance(node, ast.Lambda) and ("<lambda>", node.lineno) in starts:
        yield node.lineno, node.col_offset, node.end_lineno or node.lineno, node.end_col_offset
    elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        first = min([node.lineno, *(decorator.lineno for decorator in node.decorator_list)])
        if (node.name, first) in starts:
            for decorator in node.decorator_list:  # by its name alone: @distributed(env=...) has values
                name = decorator.func if isinstance(decorator, ast.Call) else decorator
                yield decorator.lineno, 0, name.end_lineno or name.lineno, name.end_col_offset
            yield node.lineno, 0, node.end_lineno or node.lineno, None


def restore_lines(filename: str, lines: list[str]) -> None:
    """Where this machine has the same file, that is kept: other code may need the rest of it."""
    if not lines or filename in linecache.cache:
        return
    here = linecache.getlines(filename)
    if len(here) != len(lines) or any(sent.strip() not in own for sent, own in zip(lines, here, strict=True)):
        linecache.cache[filename] = (len(lines), None, lines, filename)  # with no time, it is never checked
