"""Tells whether a long run keeps memory of any kind."""

import ctypes
import gc
import re
import sys
from pathlib import Path

import torch

from torchkeel.testing.footprint import resident_bytes

KIB, MIB = 2**10, 2**20


class MallocStatistics(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def memory_in_use(device):
    gc.collect()
    sys._clear_type_cache()  # It keeps up to 4096 names, as they come.
    statistics = ctypes.CDLL(None).mallinfo2
    statistics.restype = MallocStatistics
    counts = statistics().counts
    used = {
        "Python objects": sys.getallocatedblocks(),
        "heap": counts[4] + counts[7],  # hblkhd and uordblks.
        "resident": resident_bytes(),
    }
    if device == "cuda":
        # The driver maps pinned memory from one of these two devices.
        maps = Path("/proc/self/maps").read_text()
        spans = re.findall(r"^(\w+)-(\w+) .*/dev/(?:zero|nvidia)", maps, re.MULTILINE)
        used["pinned"] = sum(int(end, 16) - int(start, 16) for start, end in spans)
        used["allocated"] = torch.cuda.memory_allocated()
        used["reserved"] = torch.cuda.memory_reserved()
    return used


def assert_flat(before, after, **allowed):
    # Pools and caches may take one more step. A loss in each batch would be larger.
    steps = {"Python objects": 200, "heap": 100 * KIB, "resident": 16 * MIB, "pinned": 16 * MIB}
    growth = {name: after[name] - before[name] for name in before}
    assert all(growth[name] <= (steps | allowed).get(name, 0) for name in growth), growth
