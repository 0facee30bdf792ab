"""JPEG decoding beside torchvision and nvImageCodec, on the GPU and on the CPU's cores"""

import functools
import importlib.util
from dataclasses import dataclass
from pathlib import Path

from torchkeel.bench.harness import Harness, is_installed
from torchkeel.cli.bench.shared import Family, Option, folder
from torchkeel.cli.common import CommandError, Json
from torchkeel.env._host import cores
from torchkeel.image import decode_jpeg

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


def measure(harness: Harness, s: Settings) -> Json:
    if not importlib.util.find_spec("PIL"):
        raise CommandError("bench jpeg checks pixels against Pillow: pip install pillow")
    from torchkeel.bench.jpeg import pictures, suites

    if s.peers and not is_installed("torchvision"):
        harness.log("torchvision is left out, since it is not installed.")
    harness.pool.append(harness.hire())  # It imports torch while the pictures are read.
    find = functools.cache(functools.partial(pictures.find, folder=s.folder, log=harness.log))
    if not (loads := dict(suites.loads(s.cases, s.batch, s.threads, find))):
        raise CommandError(f"{s.folder} has no JPEG file for {', '.join(s.cases)}")
    for name in (name for name in s.cases if name not in loads):
        harness.log(f"{name}: left out, since the folder has no such pictures")
    harness.measure({"jpeg": suites.suite(loads, s.device)}, s.repeats)
    result = harness.results["jpeg"]
    rows = [
        {
            "case": name,
            "distinct_files": len(load.files),
            **{key: getattr(load, key) for key in ("mean_bytes", "images", "batch", "threads")},
            **result.row(name),
        }
        for name, load in loads.items()
    ]
    return {
        "pictures": s.folder.absolute().name if s.folder else "Generated pictures",
        "rows": rows,
    }


def _try_gpu() -> None:
    """The decoder also runs on GPUs that attention does not."""
    decode_jpeg([], device="cuda")


_OPTIONS = (
    Option("folder", "read to any depth (default: generated pictures)", folder, "FOLDER"),
    Option("--case", "run only these", CASES, many=True, field="cases"),
    Option("--batch", "photographs in a call"),
    Option("--repeats", "timed rounds on the CPU; a GPU gets more"),
    Option("--threads", "threads for every contender, one for each core"),
)
_HEADING = "{pictures}, from host bytes to RGB tensors, on {threads} threads."
FAMILY = Family(_OPTIONS, {x: Settings(x) for x in ("cuda", "cpu")}, measure, _HEADING, _try_gpu)
