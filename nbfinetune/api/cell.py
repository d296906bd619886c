"""A cell of Python as a function: its code, and the notebook's values that it reads."""

import ast
import builtins
import dis
import inspect
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from nbfinetune.errors import InputError

_RESULT = "__result__"
_READS = ("LOAD_NAME", "LOAD_GLOBAL", "DELETE_NAME")
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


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


def _may_read_unset(code: CodeType, name: str) -> bool:
    """Whether some way through a cell reads the name before the cell itself has set it."""
    steps = list(dis.get_instructions(code))
    place = {step.offset: number for number, step in enumerate(steps)}
    # A `with` block counts as run to its end: few of them swallow an exception.
    handlers = [
        entry
        for entry in dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
        if steps[place[entry.target] + 1].opname != "WITH_EXCEPT_START"
    ]
    # A function reads the name when it is used, and so does one that uses such a function.
    inner = {each: set(names_read(each)) for each in code.co_consts if isinstance(each, CodeType)}
    readers = {name}
    for _ in inner:
        readers |= {each.co_name for each, names in inner.items() if names & readers}
    pending, seen = [0], set()
    while pending:
        if (number := pending.pop()) in seen:
            continue
        seen.add(number)
        step = steps[number]
        if step.opname in _READS and step.argval in readers:
            return True
        if isinstance(made := step.argval, CodeType) and made.co_name in readers:
            is_def = made.co_name.isidentifier() and made.co_flags & inspect.CO_NEWLOCALS
            if not is_def and inner[made] & readers:  # a class, a lambda or a comprehension
                return True
        if step.opname in ("STORE_NAME", "STORE_GLOBAL") and step.argval == name:
            continue
        pending += [place[entry.target] for entry in handlers if entry.start <= step.offset < entry.end]
        pending += [place[step.argval]] if step.opcode in dis.hasjrel else []
        pending += [] if step.opname in _ENDS + _ALWAYS_JUMPS else [number + 1]
    return False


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
        # The cell may set a name only on some branch. A number or a text then goes along; others may be huge.
        plain = [name for name in self._code.co_names if isinstance(namespace.get(name), int | float | str)]
        plain = [name for name in plain if _may_read_unset(self._code, name)]
        self.values = {
            name: namespace[name] for name in (*names_read(self._code), *plain) if name in namespace
        }

    def __call__(self) -> Any:
        namespace = self.values | {"__name__": "__main__", "__builtins__": builtins}
        FunctionType(self._code, namespace)()
        return namespace.get(_RESULT)
