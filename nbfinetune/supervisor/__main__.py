"""python -m nbfinetune.supervisor RUN_FOLDER ATTEMPT

On this machine its launcher holds the attempt's lock for it. Under Slurm one runs on each node.
"""

import os
import signal
import sys
import threading
from pathlib import Path

from nbfinetune.runs.folder import RunFolder
from nbfinetune.supervisor.nodes import Node, join_attempt, open_attempt
from nbfinetune.supervisor.processes import LIFELINE
from nbfinetune.supervisor.supervise import Supervisor


def _end_with_input() -> None:
    while os.read(0, 1):
        pass
    os._exit(1)


def main(folder: RunFolder, number: int) -> int:
    if os.environ.pop(LIFELINE, None):
        threading.Thread(target=_end_with_input, daemon=True).start()
    compute = folder.asked().compute
    if compute.slurm is None:
        return Supervisor(folder, folder.attempt(number), Node()).run()
    node = Node.in_slurm(compute.nodes)
    if node.index:
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # the first node acts on it
    attempt = join_attempt(folder, node) if node.index else open_attempt(folder, folder.attempt(number))
    if attempt is None:
        return int(node.index == 0)  # so that srun ends the nodes that still wait
    return Supervisor(folder, attempt, node).run()


if __name__ == "__main__":
    sys.exit(main(RunFolder(Path(sys.argv[1])), int(sys.argv[2])))
