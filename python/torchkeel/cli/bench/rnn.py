"""LSTM, GRU and gae beside cuDNN, TorchRL, torch.nn's cells and loops over steps"""

import argparse
import re

from torchkeel.bench.harness import Harness
from torchkeel.bench.rnn.suites import (
    CPU_THREADS,
    REFERENCE_SETTINGS,
    ROWS,
    Settings,
    row_of,
    suites,
)
from torchkeel.cli.bench.shared import Family, Option, require_on_cpu
from torchkeel.cli.common import CommandError, Json
from torchkeel.env._host import cores
from torchkeel.testing.rnn.layers import Shape

MAX_WORKERS = 8  # Each holds a float64 reference of up to 8 GB on the GPU.
_FORM = "CELL:BATCHxSTEPSxHIDDEN"


def _shape(text: str) -> Shape:
    size = "([1-9][0-9]*)"
    if not (match := re.fullmatch(f"(lstm|gru):{size}x{size}x{size}", text.lower())):
        raise argparse.ArgumentTypeError(f"must be {_FORM}, such as gru:256x128x256, got {text!r}")
    return Shape(match[1].upper(), int(match[2]), int(match[3]), int(match[4]))


def measure(harness: Harness, s: Settings) -> Json:
    if s.device == "cpu":
        require_on_cpu("--row", s.rows, ("cpu", "step", "gae"))
        if s.graphs:
            raise CommandError("--graphs needs a GPU")
    harness.measure(suites(s), s.repeats, min(MAX_WORKERS, max(1, cores() // CPU_THREADS)))
    return {
        **({"hardware": f"{CPU_THREADS} threads"} if s.device == "cpu" else {}),
        "launches": "from CUDA graphs" if s.graphs else "eager",
        "cases": [
            {"name": name, "group": group, "contenders": entries}
            for group, result in harness.results.items()
            for name, entries in result.rows.items()
        ],
        "comparisons": [
            {"row": row_of(each), "group": group, **each._asdict(), **result.summary(each)}
            for group, result in harness.results.items()
            for each in result.comparisons
        ],
    }


_OPTIONS = (
    Option("--row", "run only these", ROWS, many=True, field="rows"),
    Option("--workload", "shapes for every row", _shape, _FORM, many=True, field="shapes"),
    Option("--repeats", "timed rounds"),
    Option("--graphs", "replay every contender on the GPU from a CUDA graph", bool),
)
_HEADING = "Float32, {launches}. torch.nn's layers and cells cannot reset, and run without."
FAMILY = Family(_OPTIONS, REFERENCE_SETTINGS, measure, _HEADING)
