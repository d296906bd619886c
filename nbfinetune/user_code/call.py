"""Calls the user's function on one rank, in the surroundings that torchrun would give it."""

import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta

import torch

from nbfinetune.errors import RunError
from nbfinetune.recipe.function import Function
from nbfinetune.recipe.pickles import pack, unpack
from nbfinetune.runs.events import EventLog
from nbfinetune.runs.files import read_json, write_bytes
from nbfinetune.runs.folder import Attempt, RunFolder
from nbfinetune.runs.inside import Inside, local_rank, rank, world_size
from nbfinetune.train.device import Gpu
from nbfinetune.train.group import open_store
from nbfinetune.user_code.stopping import Stopped, Stopping
from nbfinetune.user_code.trainers import watch_trainers

_STORE_TIMEOUT = timedelta(minutes=30)


def call_function(folder: RunFolder, attempt: Attempt, go: threading.Event) -> None:
    function = folder.function()
    assert function
    function.check_python()
    go.wait()
    store = torch.distributed.PrefixStore("nbfinetune", open_store(_STORE_TIMEOUT))
    _settle_in(function, on_gpu=read_json(attempt.start)["device"] == "cuda")
    Inside.log, Inside.output = EventLog(attempt.events) if rank() == 0 else None, folder.output
    Inside.phase("running")
    watch_trainers(Stopping(attempt, store))

    try:
        _write_result(folder, function, _call(folder))
    except Stopped:
        store.add("stopped", 1)
    store.add("ended", 1)
    if Inside.log:  # the others need the store, which is in this process
        while store.add("ended", 0) < world_size():
            time.sleep(0.05)
        Inside.log.write("end", state="stopped" if store.add("stopped", 0) else "finished")


def _settle_in(function: Function, on_gpu: bool) -> None:
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"  # init_process_group() then joins our store
    if on_gpu:
        torch.cuda.set_device(local_rank())
        Gpu(local_rank()).limit_memory(function.compute.max_memory)
    else:
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")  # or each rank's Trainer would train alone
    with suppress(OSError):  # a node may not have the notebook's folder
        os.chdir(function.folder)
    sys.path += [path for path in function.path if path not in sys.path]
    sys.argv = [function.name]


def _call(folder: RunFolder) -> object:
    target, arguments, keywords = unpack(folder.code.read_bytes())
    try:
        return target(*arguments, **keywords)
    except SystemExit as leaving:
        if leaving.code:
            raise
        return None


def _write_result(folder: RunFolder, function: Function, result: object) -> None:
    try:
        packed = pack(result)
    except Exception as error:
        raise RunError(
            f"Rank {rank()} ran {function.name} to its end, but its result cannot be sent back: {error}. "
            "Return plain values, and save the rest under nbfinetune.output_dir()."
        ) from None
    folder.results.mkdir(exist_ok=True)
    write_bytes(folder.result(rank()), packed.data)
