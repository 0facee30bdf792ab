"""How much memory is in use, and the most that an action takes."""

import mmap
import threading
from collections.abc import Callable
from pathlib import Path

import torch


def resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def peak_bytes(action: Callable[[], object], device: str) -> int:
    return _peak_allocated(action) if device == "cuda" else _peak_resident(action)


def _peak_allocated(action: Callable[[], object]) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    action()
    return torch.cuda.max_memory_allocated() - before


def _peak_resident(action: Callable[[], object]) -> int:
    """Sampled, because the kernel's own high-water mark cannot be reset everywhere."""

    def sample() -> None:
        while not done.wait(0.001):
            samples.append(resident_bytes())

    samples, done = [resident_bytes()], threading.Event()
    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        action()
    finally:
        done.set()
        sampler.join()
    return max(*samples, resident_bytes()) - samples[0]
