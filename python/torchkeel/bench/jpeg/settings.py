"""What a run of the JPEG benchmark is asked to do."""

import os
from dataclasses import dataclass
from pathlib import Path

CASES = ("photos", "444", "large", "single", "two-cores")


@dataclass(frozen=True)
class Settings:
    device: str
    folder: Path | None = None  # Without one, pictures are generated.
    cases: tuple[str, ...] = CASES
    batch: int = 256
    repeats: int = 5
    peers: bool = True
    threads: int = len(os.sched_getaffinity(0))
