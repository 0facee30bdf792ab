"""The host's processor."""

import os
import platform
from pathlib import Path


def cores() -> int:
    """Those that this process may run on."""
    return len(os.sched_getaffinity(0))


def cpu_name() -> str:
    try:
        lines = Path("/proc/cpuinfo").read_text().splitlines()
    except OSError:
        lines = []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
