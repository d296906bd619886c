"""On the PYTHONPATH of test_gpu_ranks.py's runs: lets two NCCL ranks share one GPU, and steers a rank.

NCCL refuses two ranks on a device only if it takes them to be on one host. With a host id each, they talk
over sockets. That tests collectives, sharding and saving on CUDA, but neither speed nor a second device.
"""

import os
import sys
from dataclasses import replace
from pathlib import Path

IS_RANK = "nbfinetune.process.rank" in sys.orig_argv


def twice(visible_devices):
    """With another id for the second, since a run takes a lock for each."""
    return lambda: [
        replace(gpu, uuid=gpu.uuid + end) for gpu in visible_devices()[:1] for end in ("", "-twin")
    ]


def stop_after(steps):
    """As `run.stop(wait=False)` would, but at a known step."""
    from torch.optim.optimizer import register_optimizer_step_post_hook

    from nbfinetune.runs.folder import RunFolder
    from nbfinetune.runs.status import request_stop

    counted = iter(range(1, sys.maxsize))
    attempt = RunFolder(Path(sys.orig_argv[-2])).attempt(1)
    register_optimizer_step_post_hook(lambda *_: next(counted) == steps and request_stop(attempt))


def cut_as_for_two_ranks():
    from nbfinetune.train.cutting import balance
    from nbfinetune.train.engines.base import micro_batches, token_count
    from nbfinetune.train.engines.fast.engine import FastEngine

    deal = FastEngine.deal

    def in_halves(self, examples):
        deal(self, examples)
        return micro_batches(examples, list(filter(None, balance(list(map(token_count, examples)), 2))), 1)

    FastEngine.deal = in_halves


if os.environ.get("ONE_GPU_AS_TWO"):
    first, comma, _ = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")
    if comma:
        os.environ["CUDA_VISIBLE_DEVICES"] = first
    if IS_RANK and "RANK" in os.environ:
        os.environ |= {"LOCAL_RANK": "0", "NCCL_HOSTID": f"host-{os.environ['RANK']}"}
    # Preparation counts the GPUs that it is left. Shown two, a run on one would plan steps twice as large.
    elif comma or "nbfinetune.supervisor" in sys.orig_argv:
        import pynvml

        from nbfinetune.plan.hardware import nvidia

        by_uuid = pynvml.nvmlDeviceGetHandleByUUID
        pynvml.nvmlDeviceGetHandleByUUID = lambda uuid: by_uuid(uuid.removesuffix("-twin"))
        nvidia.visible_devices = twice(nvidia.visible_devices)
if IS_RANK and sys.orig_argv[-2].endswith("/stopped") and sys.orig_argv[-1] == "1":
    stop_after(3)
if IS_RANK and sys.orig_argv[-2].endswith("/halved"):
    cut_as_for_two_ranks()
