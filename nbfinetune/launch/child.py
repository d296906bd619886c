"""The one way from the kernel to code that needs torch, Transformers or MLflow."""

import json
import subprocess
import tempfile
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any

from nbfinetune.errors import RunError
from nbfinetune.runs.failure import Failure
from nbfinetune.secrets import redact
from nbfinetune.supervisor.processes import child_environment, kill_group, module_command
from nbfinetune.system import usable_cores


def call(function: str, /, *, on_progress: Callable[[str], None] | None = None, **arguments: Any) -> Any:
    """Calls `module:function` in a new process. Arguments and result are JSON; paths travel as text.

    `on_progress` gets each text that the function passes to `nbfinetune.progress.progress`.
    """
    texts = replies(function, **arguments)
    try:
        while True:
            text = next(texts)
            if on_progress:
                on_progress(text)
    except StopIteration as end:
        return end.value
    finally:
        texts.close()


def replies(function: str, /, **arguments: Any) -> Generator[str, None, Any]:
    """Like `call`, but yields the texts, and returns the result. Closing it ends the process."""
    request = json.dumps({"function": function, "arguments": arguments}, default=str)
    with tempfile.TemporaryDirectory(prefix="nbfinetune-") as scratch:
        log = Path(scratch, "log")
        with (
            log.open("wb") as output,
            subprocess.Popen(
                module_command("nbfinetune.process.rpc"),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                # In a container torch would count the host's cores. And a killed child must leave no files.
                env={"OMP_NUM_THREADS": str(usable_cores())} | child_environment() | {"TMPDIR": scratch},
                text=True,
                process_group=0,
            ) as child,
        ):
            # Leaving this block, by an interrupt too, closes the child's input, and at that it ends.
            assert child.stdin and child.stdout
            print(request, file=child.stdin, flush=True)
            for line in child.stdout:
                match json.loads(line):
                    case {"progress": text}:
                        try:
                            yield text
                        except GeneratorExit:
                            kill_group(child)  # a fork of the kernel may be holding its input open
                            raise
                    case {"result": result}:
                        return result
                    case {"failure": fields}:
                        raise Failure(**fields).exception()
        tail = redact(log.read_bytes()[-3000:].decode(errors="replace"))
    killed = " It was killed, most likely for lack of memory." if child.returncode == -9 else ""
    raise RunError(f"The process for {function.partition(':')[2]} ended with no result.{killed}\n{tail}")
