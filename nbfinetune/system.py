"""Calls that differ between operating systems: container limits, CPU features, process lifetime."""

import ctypes
import math
import os
import platform
import signal
import sys
from pathlib import Path

import psutil

_CGROUP = Path("/sys/fs/cgroup")


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> list[Path]:
    """This process's cgroup and those above it, since a limit on any of them applies."""
    folders = []
    for line in _words(Path("/proc/self/cgroup")):
        _, controllers, name = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            root = _CGROUP / controller if controllers else _CGROUP
            own = Path(name.lstrip("/"))
            folders += [root / part for part in (own, *own.parents)]
    return folders


def usable_cores() -> int:
    """The cores that this process may keep busy. A container sees all the host's, but has a quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(cores, max(psutil.cpu_count(logical=False) or cores, 2))
    for group in _cgroups("cpu"):
        quota = _words(group / "cpu.max") or (
            _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def free_host_memory() -> int:
    """The bytes that can still be allocated, within the container's limit."""
    free = psutil.virtual_memory().available
    for group in _cgroups("memory"):
        limit = _words(group / "memory.max") or _words(group / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            words = _words(group / "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Not memory.current: that counts the page cache, which gives way.
            free = min(free, int(limit[0]) - int(stat.get("anon") or stat.get("total_rss") or 0))
    return max(free, 0)


def cpu_has_bf16() -> bool:
    """Whether the CPU multiplies in bf16 itself. Where it does not, bf16 is many times slower than fp32."""
    return not {"avx512_bf16", "amx_bf16", "bf16"}.isdisjoint(_words(Path("/proc/cpuinfo")))


def in_wsl() -> bool:
    """Also in a container there. A kernel that its user has built need not have Microsoft's name."""
    return "microsoft" in platform.release().lower() or Path("/dev/dxg").exists()


def die_with_parent() -> None:
    """Have the system kill this process when its parent ends, even if it is stuck. Linux only."""
    if sys.platform == "linux":
        set_parent_death_signal = 1
        ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def loopback_interface() -> str:
    return "lo0" if sys.platform == "darwin" else "lo"
