"""`torchkeel bench` with no family: every benchmark in turn, each in a process of its own."""

import argparse
import contextlib
import datetime
import io
import json
import math
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console

from torchkeel.bench import report
from torchkeel.bench.worker import OUT_OF_TIME, Crew, Worker
from torchkeel.cli import common
from torchkeel.cli.bench import shared
from torchkeel.cli.common import Json
from torchkeel.env._host import cores, cpu_name

# A benchmark is told to stop this much sooner than its process is killed, so that it can report.
GRACE_SECONDS = 6
LONGEST_PART_SECONDS = 24 * 3600


class Part(NamedTuple):
    command: str
    # Under a time limit, the parts before it leave it this long. About what it takes on an H100.
    reserved_seconds: int = 0
    needs_gpu: bool = False


PARTS = {
    "attention": Part("bench attention --device {device}"),
    "sparse": Part("bench sparse --device {device}", 60),
    "rnn": Part("bench rnn --device {device}", 35),
    "jpeg": Part("bench jpeg --device {device}", 35),
    "topology": Part("topology --measure", needs_gpu=True),
    "attention-cpu": Part("bench attention --device cpu --suite sdpa", needs_gpu=True),
    "sparse-cpu": Part("bench sparse --device cpu", needs_gpu=True),
    "demo": Part("demo --device {device}"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    shared.add_arguments(parser)
    shared.add_selection(parser, "--part", list(PARTS))
    parser.add_argument(
        "--pictures",
        type=shared.folder,
        metavar="FOLDER",
        help="JPEG files for the jpeg part (default: generated pictures)",
    )


def run(arguments: argparse.Namespace) -> int:
    device, log = shared.start(arguments)
    names = _selection(arguments.part, device)
    results: Json = {**_machine(device), "parts": {name: _failed("not run") for name in names}}
    with Crew(LONGEST_PART_SECONDS, log, arguments.time_limit) as crew:
        # All import torch now, and none still does when the first time is taken.
        workers = {name: crew.hire() for name in names}
        for worker in workers.values():
            worker.submit(_ready)
        for worker in workers.values():
            worker.result_or(str)
        for index, (name, worker) in enumerate(workers.items()):
            log(f"== {name}")
            seconds = allowance(crew.deadline - time.monotonic(), names[index + 1 :])
            command = _command(name, device, seconds, arguments)
            results["parts"][name], tables = _run_part(worker, command, seconds)
            if arguments.output is not None:
                arguments.output.write_text(common.to_json(results))
            if tables and not arguments.json:
                print(f"== {name}\n{tables}", flush=True)
    common.emit(results, arguments, render)
    return 1 if problems(results) else 0


def allowance(seconds_left: float, later: Sequence[str]) -> float:
    """The seconds that a part may take: all that the later ones do not need, or an even share."""
    reserved = sum(PARTS[name].reserved_seconds for name in later)
    return max(seconds_left - reserved, seconds_left / (1 + len(later)))


def problems(results: Json) -> list[str]:
    return [
        f"{name}: {part['problem']}" for name, part in results["parts"].items() if part["problem"]
    ]


def render(results: Json, console: Console) -> None:
    table = shared.make_table("part", ["seconds", "outcome"])
    for name, part in results["parts"].items():
        table.add_row(name, f"{part['seconds']:.0f}", "FAILED" if part["problem"] else "done")
    console.print(table)
    shared.print_problems(problems(results), console)


def _selection(wanted: list[str] | None, device: str) -> tuple[str, ...]:
    possible = [name for name, part in PARTS.items() if device == "cuda" or not part.needs_gpu]
    if device == "cpu":
        shared.require_on_cpu("--part", wanted or (), possible)
    return shared.chosen(wanted, possible)


def _machine(device: str) -> Json:
    return {
        **report.environment(device),
        "device": device,
        "date": datetime.date.today().isoformat(),
        "cuda": torch.version.cuda,
        "torchvision": next((d.version for d in metadata.distributions(name="torchvision")), None),
        "cpu": cpu_name(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": cores(),
    }


def _command(name: str, device: str, seconds: float, arguments: argparse.Namespace) -> list[str]:
    words = PARTS[name].command.format(device=device).split()
    if words[0] == "bench":
        words += ["--timeout", str(arguments.timeout)]
        if arguments.no_peers:
            words.append("--no-peers")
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
        part, tables = worker.call_or(lambda why: (_failed(why), ""), _run_command, command)
    return {**part, "seconds": time.monotonic() - began}, tables


def _failed(problem: str) -> Json:
    return {"problem": problem, "report": None, "seconds": 0}


def _ready() -> None:
    """Receiving this function makes a worker import the commands."""


def _run_command(command: list[str]) -> tuple[Json, str]:
    from torchkeel.cli import main  # Which imports this module.

    with tempfile.TemporaryDirectory(prefix="torchkeel-") as folder:
        file = Path(folder, "report.json")
        with contextlib.redirect_stdout(io.StringIO()) as tables:
            try:
                status = main([*command, "--output", str(file)])
            except Exception as error:
                if not file.exists():
                    raise
                traceback.print_exception(error)  # Only the tables are lost.
                status = 1
        measured = json.loads(file.read_text()) if file.exists() else None
    problem = f"`torchkeel {' '.join(command[:2])}` ended with status {status}" if status else None
    return {"problem": problem, "report": measured}, tables.getvalue()
