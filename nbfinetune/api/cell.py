"""A cell of Python as a function: its code, and the notebook's values that it reads."""

import ast
import builtins
import dis
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from nbfinetune.errors import InputError

_RESULT = "__result__"


def names_read(code: CodeType) -> Iterator[str]:
    """The global names that the code, or a function in it, reads and has not set before."""
    assigned = set()
    for step in dis.get_instructions(code):
        if step.opname == "STORE_NAME":
            assigned.add(step.argval)
        elif step.opname in ("LOAD_NAME", "LOAD_GLOBAL") and step.argval not in assigned:
            yield step.argval
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from (name for name in names_read(inner) if name not in assigned)


class Cell:
    """Calling it gives the value of its last line, as a notebook would show it."""

    def __init__(self, source: str, filename: str, namespace: Mapping[str, Any]) -> None:
        self.__name__ = "cell"
        try:
            tree = ast.parse(source, filename)
            if tree.body and isinstance(last := tree.body[-1], ast.Expr):
                keep = ast.Assign([ast.Name(_RESULT, ast.Store())], last.value)
                tree.body[-1] = ast.fix_missing_locations(ast.copy_location(keep, last))
            self._code = compile(tree, filename, "exec")
        except SyntaxError as error:
            raise InputError(
                f"The cell, line {error.lineno}: {error.msg}. With --python it must be plain Python."
            ) from None
        if not tree.body:
            raise InputError("%%finetune --python: the cell is empty. Write the code for the ranks below it.")
        # Numbers and texts cost nothing to send, and the cell may set one only on some branch.
        plain = [name for name in self._code.co_names if isinstance(namespace.get(name), int | float | str)]
        self.values = {
            name: namespace[name] for name in (*names_read(self._code), *plain) if name in namespace
        }

    def __call__(self) -> Any:
        namespace = self.values | {"__name__": "__main__", "__builtins__": builtins}
        FunctionType(self._code, namespace)()
        return namespace.get(_RESULT)
