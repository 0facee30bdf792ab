"""What a run of the JPEG benchmark is asked to do."""

from dataclasses import dataclass
from pathlib import Path

from torchkeel.env._host import cores

CASES = ("photos", "444", "large", "single", "two-cores")


@dataclass(frozen=True)
class Settings:
    device: str
    folder: Path | None = None  # Without one, pictures are generated.
    cases: tuple[str, ...] = CASES
    batch: int = 256
    repeats: int = 5
    peers: bool = True
    threads: int = cores()


REFERENCE_SETTINGS = {device: Settings(device) for device in ("cuda", "cpu")}
