"""python -m nbfinetune.process.rewards DESCRIPTOR: a reward worker, started by rewards/pool.py."""

import contextlib
import sys
from multiprocessing.connection import Connection
from pathlib import Path

from nbfinetune.errors import InputError
from nbfinetune.rewards.worker import Lost, Worker
from nbfinetune.secrets import redact_output
from nbfinetune.system import die_with_parent


def serve(connection: Connection) -> None:
    try:
        worker = Worker(*connection.recv())
    except InputError as error:
        return connection.send(error)
    connection.send(worker.describe())
    while True:
        request = connection.recv()
        try:
            connection.send(worker.run(*request))
        except InputError as error:
            connection.send(error)
        except Lost:
            connection.send(None)


if __name__ == "__main__":
    die_with_parent()
    redact_output()
    sys.path.append(str(Path.cwd()))  # for a module beside the notebook
    with contextlib.suppress(EOFError):
        serve(Connection(int(sys.argv[1])))
