"""As a rank's $RANK_HOOK: does what the file named in $FAULT says, at a step or in a checkpoint.

The file has `do`, `rank`, and either `step` (of this attempt) or `opening` (the end of a path).
"""

import ctypes
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def planned():
    try:
        return json.loads(PLAN.read_text())
    except FileNotFoundError:
        return {}


def wait(fault, optimizer):
    """Until the test removes the file, or changes it."""
    while planned() == fault:
        time.sleep(0.05)


def wait_with_a_child(fault, optimizer):
    subprocess.Popen(["sleep", "600"])
    wait(fault, optimizer)


def fail(fault, optimizer):
    raise ArithmeticError("this rank is unwell")


def sleep(fault, optimizer):
    time.sleep(fault.get("seconds", 600))
    PLAN.unlink()  # a file may be opened twice


def spin(fault, optimizer):
    while True:
        pass


def hold_the_gil(fault, optimizer):
    while True:
        ctypes.PyDLL(None).sleep(600)


def exhaust_the_host(fault, optimizer):
    torch.empty(2**50)


def exhaust_the_gpu(fault, optimizer):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


def spoil_the_weights(fault, optimizer):
    for weight in optimizer.param_groups[0]["params"]:
        weight.data.fill_(float("nan"))


def die_in_an_event(fault, optimizer):
    with Path(sys.argv[1], "attempts", sys.argv[2], "events.jsonl").open("a") as events:
        events.write('{"kind": "metrics", "step": 99, "lo')
    os.kill(os.getpid(), signal.SIGKILL)


def compile_an_extension(fault, optimizer):
    from torch.utils.cpp_extension import load

    load("planted", [fault["source"]], is_python_module=False)


def strike(optimizer=None, step=None, opening=None):
    fault = planned()
    is_now = step == fault.get("step") if step else opening.endswith(fault.get("opening", "\0"))
    if is_now and str(fault["rank"]) == os.environ.get("RANK", "0"):
        PLAN.with_name("struck").touch()
        globals()[fault["do"]](fault, optimizer)


def after_step(optimizer, *_):
    global steps
    steps += 1
    strike(optimizer, step=steps)


def on_audit(event, arguments):
    if event == "open" and "/checkpoint-" in str(arguments[0]):
        strike(opening=str(arguments[0]))


PLAN, steps = Path(os.environ["FAULT"]), 0
register_optimizer_step_post_hook(after_step)
sys.addaudithook(on_audit)
