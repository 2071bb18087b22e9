"""How many workers this machine can carry."""

import math
import os
from pathlib import Path

_WORKER_BYTES = 1 << 30
_CGROUP = Path("/sys/fs/cgroup")


def _limit(file: Path) -> list[int]:
    """A container sees all of its host's cores and memory, but may use only what these say."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):  # It says "max" where there is no limit.
        return []


def default_workers(cgroup: Path = _CGROUP) -> int:
    memory = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    counts = [len(os.sched_getaffinity(0))]
    counts.append(min(memory + _limit(cgroup / "memory.max")) // _WORKER_BYTES)
    if len(quota := _limit(cgroup / "cpu.max")) == 2:
        counts.append(math.ceil(quota[0] / quota[1]))
    return max(min(counts), 1)
