"""How much of the machine this process may use, inside a container too."""

import os
from pathlib import Path

import psutil

CGROUP = Path("/sys/fs/cgroup")
PROCESSORS = Path("/sys/devices/system/cpu")


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    for group in _control_groups():
        if (limit := _words(group / "memory.max")) and limit != ["max"]:
            # Cached files count as used, but give way when memory is needed.
            stat = _words(group / "memory.stat")
            available = min(available, int(limit[0]) - int(stat[stat.index("anon") + 1]))
    return available


def usable_cores() -> int:
    # Two threads on one core share its vector units, and only get in each other's way.
    cores = psutil.cpu_count(logical=False) or 1
    if hasattr(os, "sched_getaffinity"):
        cores = len({_core_of(processor) for processor in os.sched_getaffinity(0)})
    for group in _control_groups():
        if (quota := _words(group / "cpu.max")) and quota[0] != "max":
            cores = min(cores, int(quota[0]) // int(quota[1]))
    return max(1, int(cores))


def _core_of(processor: int) -> str:
    siblings = _words(PROCESSORS / f"cpu{processor}/topology/thread_siblings_list")
    return siblings[0] if siblings else str(processor)


def _control_groups() -> list[Path]:
    """This process's own and those above it, whose limits bind it too."""
    own = [word[4:] for word in _words(Path("/proc/self/cgroup")) if word.startswith("0::/")]
    return [CGROUP / group for path in map(Path, own) for group in (path, *path.parents)]


def _words(file: Path) -> list[str]:
    return file.read_text().split() if file.exists() else []
