"""As a rank's $RANK_HOOK: a rank with no torch, which starts a child and waits to be ended.

A fork of tests/preloaded/server.py is ended by that server. This is a process that only the run can end.
"""

import os
import subprocess
import sys
from pathlib import Path

from nbfinetune.process.lifeline import run_worker
from nbfinetune.runs.folder import RunFolder


def work(go):
    go.wait()
    subprocess.run(["sleep", "600"])


attempt = RunFolder(Path(sys.argv[1])).attempt(int(sys.argv[2]))
run_worker(work, attempt.error(f"rank-{os.environ['RANK']}"))
