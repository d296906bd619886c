"""One connection to nbfinetune on a host, through the user's own ssh and its configuration."""

import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from nbfinetune import __version__
from nbfinetune.errors import InputError
from nbfinetune.launch.ssh.wire import GREETING, Wire
from nbfinetune.recipe import Compute
from nbfinetune.runs.failure import Failure, log_tail
from nbfinetune.secrets import assigned_in, with_names_for

# The same for every run, and fit for any login shell. The script comes on standard input, up to a NUL.
_COMMAND = shlex.join(["bash", "-c", 'IFS= read -r -d "" script; eval "$script"'])
# There is no terminal to ask on. A link that has silently died is given up after a minute.
_OPTIONS = ("BatchMode=yes", "ConnectTimeout=20", "ServerAliveInterval=15", "ServerAliveCountMax=4")


@contextmanager
def connect(compute: Compute) -> Iterator[Wire]:
    """Raises ConnectionError, with what ssh said, if the connection cannot be made or is lost."""
    assert compute.host
    if not shutil.which("ssh"):
        raise InputError("compute.host: there is no ssh here. Install OpenSSH's client.")
    script = (
        f"set -e\n{{ :\n{compute.setup or ''}\n\n}} </dev/null >&2\n"
        "exec python3 -P -m nbfinetune.launch.ssh.serve\0"
    )
    command = ["ssh", "-T", *(f"-o{option}" for option in _OPTIONS), "--", compute.host, _COMMAND]
    with tempfile.NamedTemporaryFile(prefix="nbfinetune-ssh-") as log:
        ssh = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
        assert ssh.stdin and ssh.stdout
        try:
            ssh.stdin.write(script.encode())
            ssh.stdin.flush()
            if (greeting := next((line for line in ssh.stdout if GREETING in line), None)) is None:
                raise ConnectionError
            if (theirs := greeting.partition(GREETING)[2].strip().decode()) != __version__:
                raise InputError(
                    f"compute.host: {compute.host} has nbfinetune {theirs}, and this machine {__version__}. "
                    "Install the same version on both."
                )
            yield Wire(ssh.stdout, ssh.stdin)
        except ConnectionError as error:
            with suppress(subprocess.TimeoutExpired):
                ssh.wait(2)  # for its last words
            said = with_names_for(assigned_in(compute.setup or ""), log_tail(Path(log.name), lines=3))
            raise ConnectionError(said or str(error) or "it was closed") from None
        finally:
            with suppress(OSError):
                ssh.stdin.close()
            ssh.terminate()
            ssh.wait()
            ssh.stdout.close()


def reply(wire: Wire) -> dict[str, Any]:
    """The host's next message. A failure there is raised here."""
    message = wire.receive()
    if "failure" in message:
        raise Failure(**message["failure"]).exception()
    return message


def ask_once(compute: Compute, **request: Any) -> dict[str, Any]:
    try:
        with connect(compute) as wire:
            wire.send(**request)
            return reply(wire)
    except ConnectionError as error:
        raise InputError(
            f"compute.host: cannot start nbfinetune on {compute.host}: {error}\n"
            f"`ssh {compute.host} python3 -m nbfinetune` must work with no prompt. If nbfinetune is in a "
            "venv there, activate that in compute.setup."
        ) from None
