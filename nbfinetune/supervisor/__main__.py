"""python -m nbfinetune.supervisor RUN_FOLDER ATTEMPT, holding the attempt's lock from its launcher."""

import sys
from pathlib import Path

from nbfinetune.runs.folder import RunFolder
from nbfinetune.supervisor.supervise import Supervisor

if __name__ == "__main__":
    folder = RunFolder(Path(sys.argv[1]))
    Supervisor(folder, folder.attempt(int(sys.argv[2]))).run()
