"""Runs the user's own function on every rank."""

import codecs
import functools
import re
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Generic, ParamSpec, TypeVar

from nbfinetune import hooks
from nbfinetune.api.cell import Cell, names_read
from nbfinetune.api.run import Run
from nbfinetune.errors import InputError
from nbfinetune.launch.attempt import start_attempt
from nbfinetune.launch.checks import check_machine, check_no_secrets
from nbfinetune.launch.follower import start_follower
from nbfinetune.launch.ssh.client import check_function_on_host, start_on_host
from nbfinetune.plan.hardware.placement import expected_placement
from nbfinetune.plan.profiles import written_out
from nbfinetune.recipe import Compute
from nbfinetune.recipe.function import PYTHON, Function, compute_for_function
from nbfinetune.recipe.pickles import Packed, is_installed, pack
from nbfinetune.runs.files import write_bytes, write_json
from nbfinetune.runs.folder import RunFolder, check_name, home
from nbfinetune.secrets import redact, with_names_for
from nbfinetune.shell import in_kernel

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Distributed(Generic[_P, _R]):
    """Called as ever, the function runs here. `.distributed(...)` runs it on every rank."""

    def __init__(self, function: Callable[_P, _R], compute: Compute, name: str | None) -> None:
        functools.update_wrapper(self, function)
        self._function, self._compute, self._name = function, compute, name
        self.run: Run | None = None
        """The run of the latest `.distributed()`."""

    def __call__(self, *arguments: _P.args, **keywords: _P.kwargs) -> _R:
        return self._function(*arguments, **keywords)

    def distributed(self, *arguments: _P.args, **keywords: _P.kwargs) -> list[_R]:
        """Shows the run, waits for it, and returns each rank's result. An interrupt ends the waiting only."""
        self.run = start_function(self._function, arguments, keywords, self._compute, self._name)
        if in_kernel():
            hooks.show(self.run)
        return attend(self.run).results()

    def __getstate__(self) -> dict[str, Any]:
        # For a function that calls this one. It does not use this one's environment, which may hold secrets.
        compute = self._compute.model_copy(update={"env": {}, "setup": None})
        return vars(self) | {"run": None, "_compute": compute}


def distributed(
    function: Callable[..., Any] | None = None, /, *, name: str | None = None, **compute: Any
) -> Any:
    """A decorator. It takes the keys of a recipe's `compute:` section, and the run's `name`."""
    settings = compute_for_function(compute)
    if function is None:
        return lambda function: Distributed(function, settings, name)
    if not callable(function):
        raise InputError(f"distributed() takes named settings, as in distributed(gpus={function!r}).")
    return Distributed(function, settings, name)


def start_function(
    target: Callable[..., Any],
    arguments: tuple[Any, ...],
    keywords: Mapping[str, Any],
    compute: Compute,
    name: str | None,
) -> Run:
    called = getattr(target, "__name__", type(target).__name__)
    stem = re.sub(r"\W+", "", called).strip("_")[:50] or "function"
    name = f"{stem}-{time.strftime('%m%d-%H%M')}" if name is None else name
    check_name(name)
    compute = written_out(compute)
    check_no_secrets(compute)
    packed = _pack(called, target, arguments, keywords)
    paths = [str(Path(path).absolute()) for path in sys.path if Path(path).is_dir()]
    function = Function(
        name=called,
        compute=compute,
        python=PYTHON,
        folder=str(Path.cwd()),
        path=[path for path in dict.fromkeys(paths) if not is_installed(path)],
        secrets=packed.secrets,
    )
    if compute.host:
        start = functools.partial(start_on_host, start=check_function_on_host(function, name))
    else:
        start = functools.partial(start_attempt, placement=expected_placement(compute))
        check_machine(function, RunFolder(home() / "runs" / name))
    folder = RunFolder.create(name)
    try:
        write_bytes(folder.code, packed.data)
        write_json(folder.function_file, function.model_dump(mode="json", exclude_unset=True))
        start(folder, 1)
    except BaseException:
        folder.remove()
        raise
    start_follower(folder)
    return Run(folder.path)


def _pack(called: str, target: Any, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Packed:
    module = None if isinstance(target, Cell) else getattr(target, "__module__", None)
    try:
        return pack((target, arguments, dict(keywords)), module)
    except Exception as error:
        held = _values_held(target) | {f"argument {n}": value for n, value in enumerate(arguments, 1)}
        culprit = next(
            (name for name, value in {**held, **keywords}.items() if not _is_picklable(value, module)), None
        )
        raise InputError(
            f"{called} cannot be sent to the ranks{f', because of {culprit}' if culprit else ''}: {error}. "
            "Open files, connections and locks inside the code that is sent, not outside it."
        ) from None


def _values_held(target: Any) -> dict[str, Any]:
    if isinstance(target, Cell):
        return target.values
    if not hasattr(target, "__code__"):
        return {}
    cells = zip(target.__code__.co_freevars, target.__closure__ or (), strict=True)
    found = {
        name: target.__globals__[name] for name in names_read(target.__code__) if name in target.__globals__
    }
    return found | {name: cell.cell_contents for name, cell in cells}


def _is_picklable(value: Any, module: str | None) -> bool:
    try:
        pack(value, module)
    except Exception:
        return False
    return True


def attend(run: Run) -> Run:
    """Waits for the run, and meanwhile prints what rank 0 prints."""
    folder, read = RunFolder(run.folder), dict[int, int]()
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    private, waiting = folder.private_values(), ""
    while True:
        try:
            ended = bool(run._until_ended(timeout=0.3))
        except TimeoutError:
            ended = False
        for attempt in folder.attempts():
            if (log := attempt.log("rank-0")).exists():
                with log.open("rb") as file:
                    file.seek(read.get(attempt.number, 0))
                    waiting += decoder.decode(file.read())
                    read[attempt.number] = file.tell()
        # By whole lines where there are values to hide: one may be half written.
        cut = max(map(waiting.rfind, "\r\n")) + 1 if private and not ended else len(waiting)
        print(with_names_for(private, redact(waiting[:cut])), end="", flush=True)
        waiting = waiting[cut:]
        if ended:
            return run.wait()
