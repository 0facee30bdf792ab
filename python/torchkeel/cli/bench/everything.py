"""`torchkeel bench` with no family: every benchmark in turn, each in a process of its own."""

import argparse
import contextlib
import importlib.util
import io
import json
import math
import tempfile
import time
import traceback
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rich.console import Console

from torchkeel.bench import report
from torchkeel.bench.worker import OUT_OF_TIME, Worker, WorkerError
from torchkeel.cli import common
from torchkeel.cli.bench import shared, tables
from torchkeel.cli.bench.shared import Option
from torchkeel.cli.common import Json

# A benchmark is told to stop this much sooner than its process is killed, so that it can report.
GRACE_SECONDS = 6
LONGEST_PART_SECONDS = 24 * 3600


class Part(NamedTuple):
    command: str
    # Under a time limit, the parts before it leave it this long. About what it takes on an H100.
    reserved_seconds: int = 0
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
OPTIONS = (
    Option("--part", "run only these", list(PARTS), many=True),
    Option("--pictures", "JPEG files for the jpeg part", shared.folder, "FOLDER"),
)


def run(arguments: argparse.Namespace) -> int:
    with shared.start(arguments) as harness:
        device = harness.device
        possible = [name for name, part in PARTS.items() if device == "cuda" or not part.needs_gpu]
        installed = (name for name in possible if importlib.util.find_spec(PARTS[name].module))
        names = list(dict.fromkeys(arguments.part or installed))
        shared.require_on_cpu("--part", names, possible)
        results = {**report.environment(device), "parts": {x: _failed("not run") for x in names}}
        workers = {name: harness.hire() for name in names}
        for worker in workers.values():  # None may still import when the first time is taken.
            with contextlib.suppress(WorkerError):
                worker.call(_ready)
        for index, (name, worker) in enumerate(workers.items()):
            harness.log(f"== {name}")
            seconds = allowance(harness.deadline - time.monotonic(), names[index + 1 :])
            command = _command(name, device, seconds, arguments)
            results["parts"][name], text = _run_part(worker, command, seconds)
            if arguments.output is not None:
                arguments.output.write_text(common.to_json(results))
            if text and not arguments.json:
                print(f"== {name}\n{text}", flush=True)
    common.emit(results, arguments, render)
    return 1 if any(part["problem"] for part in results["parts"].values()) else 0


def allowance(seconds_left: float, later: Sequence[str]) -> float:
    """The seconds that a part may take: all that the later ones do not need, or an even share."""
    reserved = sum(PARTS[name].reserved_seconds for name in later)
    return max(seconds_left - reserved, seconds_left / (1 + len(later)))


def render(results: Json, console: Console) -> None:
    parts = results["parts"]
    seconds = [f"{part['seconds']:.0f}" for part in parts.values()]
    outcomes = ["FAILED" if part["problem"] else "done" for part in parts.values()]
    console.print(tables.make_table("part", parts, {"seconds": seconds, "outcome": outcomes}))
    failed = {name: part["problem"] for name, part in parts.items() if part["problem"]}
    tables.print_problems((f"{name}: {problem}" for name, problem in failed.items()), console)


def _command(name: str, device: str, seconds: float, arguments: argparse.Namespace) -> list[str]:
    words = PARTS[name].command.format(device=device).split()
    if words[0] == "bench":
        words += [f"--timeout={arguments.timeout}"] if arguments.timeout else []
        words += ["--no-peers"] if arguments.no_peers else []
        words += [f"--without={peer}" for peer in arguments.without or ()]
        if math.isfinite(seconds):
            words += ["--time-limit", str(max(1, int(seconds - GRACE_SECONDS)))]
    if name == "jpeg" and arguments.pictures:
        words.append(str(arguments.pictures.absolute()))
    return words


def _run_part(worker: Worker, command: list[str], seconds: float) -> tuple[Json, str]:
    """The part's entry in the results, and its tables."""
    began = time.monotonic()
    worker.timeout = min(seconds, LONGEST_PART_SECONDS)
    with contextlib.closing(worker):  # The next part gets all of the GPU's memory.
        if seconds < GRACE_SECONDS:
            return _failed(OUT_OF_TIME), ""
        try:
            part, text = worker.call(_run_command, command)
        except WorkerError as error:
            part, text = _failed(str(error)), ""
    return {**part, "seconds": time.monotonic() - began}, text


def _failed(problem: str) -> Json:
    return {"problem": problem, "report": None, "seconds": 0}


def _ready() -> None:
    """Receiving this function makes a worker import the commands."""


def _run_command(command: list[str]) -> tuple[Json, str]:
    from torchkeel.cli import main  # Which imports this module.

    with tempfile.TemporaryDirectory(prefix="torchkeel-") as folder:
        file = Path(folder, "report.json")
        with contextlib.redirect_stdout(io.StringIO()) as text:
            try:
                status = main([*command, "--output", str(file)])
            except Exception as error:
                if not file.exists():
                    raise
                traceback.print_exception(error)  # Only the tables are lost.
                status = 1
        measured = json.loads(file.read_text()) if file.exists() else None
    problem = f"`torchkeel {' '.join(command[:2])}` ended with status {status}" if status else None
    return {"problem": problem, "report": measured}, text.getvalue()
