"""JPEG decoding beside torchvision and nvImageCodec, on the GPU and on the CPU's cores"""

import importlib.util

from torchkeel.bench.harness import Harness, is_installed
from torchkeel.bench.jpeg.settings import CASES, REFERENCE_SETTINGS, Settings
from torchkeel.cli.bench.shared import Family, Option, folder
from torchkeel.cli.common import CommandError, Json
from torchkeel.image import decode_jpeg


def measure(harness: Harness, s: Settings) -> Json:
    if not importlib.util.find_spec("PIL"):
        raise CommandError("bench jpeg checks pixels against Pillow: pip install pillow")
    from torchkeel.bench.jpeg import suites

    if s.peers and not is_installed("torchvision"):
        harness.log("torchvision is left out, since it is not installed.")
    harness.pool.append(harness.hire())  # It imports torch while the pictures are read.
    if not (loads := dict(suites.loads(s, harness.log))):
        raise CommandError(f"{s.folder} has no JPEG file for {', '.join(s.cases)}")
    harness.measure({"jpeg": suites.suite(loads, s.device)}, s.repeats)
    result = harness.results["jpeg"]
    rows = [
        {
            "case": name,
            "distinct_files": len(load.files),
            **{key: getattr(load, key) for key in ("mean_bytes", "images", "batch", "threads")},
            "contenders": result.rows[name],
            "speedup": result.speedup(name),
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
FAMILY = Family(_OPTIONS, REFERENCE_SETTINGS, measure, _HEADING, _try_gpu)
