"""python -m nbfinetune.process.prepare RUN_FOLDER ATTEMPT: gets a run ready, for the supervisor."""

import gc
import sys
from pathlib import Path

from nbfinetune.prepare.run import prepare_run
from nbfinetune.process.lifeline import run_worker
from nbfinetune.runs.folder import RunFolder

if __name__ == "__main__":
    gc.set_threshold(100_000)  # or a quarter of the imports' time goes to looking for garbage
    run = RunFolder(Path(sys.argv[1]))
    this = run.attempt(int(sys.argv[2]))
    run_worker(lambda _: prepare_run(run, this), this.error("prepare"))
