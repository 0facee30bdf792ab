"""`torchkeel bench` with no family: every benchmark in turn, each in a process of its own."""

import argparse
import importlib.util
import json
import math
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from torchkeel.bench import report, worker
from torchkeel.bench.harness import Harness
from torchkeel.bench.options import folder, option, require_on_cpu
from torchkeel.cli import common
from torchkeel.cli.bench import tables
from torchkeel.cli.common import Json

# A benchmark's time limit is this much shorter than its process's, which has to start and report.
GRACE_SECONDS = 15


class Part(NamedTuple):
    command: str
    reserved_seconds: int = 0  # Under a time limit, the parts before it leave it this long.
    needs_gpu: bool = False
    module: str = "torch"  # Without it, the part runs only on request, to say what to install.


PARTS = {
    "attention": Part("bench attention --device {device}"),
    "sparse": Part("bench sparse --device {device}", 60),
    "rnn": Part("bench rnn --device {device}", 35),
    "jpeg": Part("bench jpeg --device {device}", 35),
    "models": Part("bench models --device {device}", 60, module="transformers"),
    "topology": Part("topology --measure", needs_gpu=True),
    "attention-cpu": Part("bench attention --device cpu --suite sdpa", needs_gpu=True),
    "sparse-cpu": Part("bench sparse --device cpu", needs_gpu=True),
    "demo": Part("demo --device {device}"),
}


@dataclass(frozen=True)
class Everything:
    part: tuple[str, ...] = option("run only these", (), kind=PARTS)
    pictures: str | None = option("JPEG files for the jpeg part", kind=folder)

    def run(self, harness: Harness, arguments: argparse.Namespace) -> int:
        possible = [k for k, x in PARTS.items() if harness.device == "cuda" or not x.needs_gpu]
        names = self.part or [x for x in possible if importlib.util.find_spec(PARTS[x].module)]
        require_on_cpu("--part", names, possible)
        parts = {name: {"problem": "not run", "report": None, "seconds": 0} for name in names}
        results = {**report.environment(harness.device), "parts": parts}
        for index, name in enumerate(names):
            print(f"== {name}", file=sys.stderr if arguments.json else sys.stdout, flush=True)
            seconds = allowance(harness.deadline - time.monotonic(), names[index + 1 :])
            parts[name] = _run_part(self._command(name, harness, seconds), seconds, arguments.json)
            if arguments.output is not None:
                arguments.output.write_text(common.to_json(results))
        common.emit(results, arguments, render)
        return 1 if any(part["problem"] for part in parts.values()) else 0

    def _command(self, name: str, harness: Harness, seconds: float) -> list[str]:
        words = PARTS[name].command.format(device=harness.device).split()
        if words[0] == "bench":
            words += [f"--timeout={harness.timeout}", *(f"--without={x}" for x in harness.without)]
            words += ["--no-peers"] if harness.no_peers else []
            words += [f"--time-limit={seconds - GRACE_SECONDS:.0f}"] if harness.time_limit else []
        return [*words, self.pictures] if name == "jpeg" and self.pictures else words


def allowance(seconds_left: float, later: Sequence[str]) -> float:
    """The seconds that a part may take: all that the later ones do not need, or an even share."""
    reserved = sum(PARTS[name].reserved_seconds for name in later)
    return max(seconds_left - reserved, seconds_left / (1 + len(later)))


def _run_part(words: list[str], seconds: float, is_quiet: bool) -> Json:
    if seconds < GRACE_SECONDS + 1:
        return {"problem": worker.OUT_OF_TIME, "report": None, "seconds": 0}
    with tempfile.TemporaryDirectory(prefix="torchkeel-") as directory:
        began, file = time.monotonic(), Path(directory, "report.json")
        try:
            status = subprocess.call(
                [sys.executable, "-m", "torchkeel", *words, f"--output={file}"],
                env=worker.environment_with({}),
                stdout=subprocess.DEVNULL if is_quiet else None,
                timeout=seconds if math.isfinite(seconds) else None,
            )
            problem = status and f"`torchkeel {' '.join(words[:2])}` ended with status {status}"
        except subprocess.TimeoutExpired:
            problem = worker.OUT_OF_TIME
        measured = json.loads(file.read_text()) if file.exists() else None
    return {"problem": problem or None, "report": measured, "seconds": time.monotonic() - began}


def render(results: Json, console: Console) -> None:
    rows = [
        {"part": name, "seconds": f"{x['seconds']:.0f}", "outcome": x["problem"] or "done"}
        for name, x in results["parts"].items()
    ]
    tables.print_table(rows, console)
