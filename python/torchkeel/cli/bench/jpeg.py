"""JPEG decoding beside torchvision, on the GPU and on the CPU's cores"""

import argparse
import importlib.util
from collections.abc import Callable
from operator import itemgetter

from rich.console import Console
from rich.table import Table

from torchkeel.bench.jpeg.settings import CASES, Settings
from torchkeel.bench.worker import Crew
from torchkeel.cli.bench import shared
from torchkeel.cli.common import CommandError, Json
from torchkeel.image import decode_jpeg

_HEADINGS = {
    "gpu": "ours\nGPU",
    "nvjpeg": "ours\nnvJPEG",
    "torchvision_gpu": "torchvision\nGPU",
    "cpu": "ours\nCPU",
    "torchvision_threads": "torchvision\nthreads",
    "torchvision_list": "torchvision\nlist",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument(
        "folder",
        nargs="?",
        type=shared.folder,
        metavar="FOLDER",
        help="read to any depth (default: generated pictures)",
    )
    shared.add_arguments(parser)
    shared.add_selection(parser, "--case", CASES)
    shared.add_counts(
        parser,
        ("--batch", Settings.batch, "photographs in a call"),
        ("--repeats", Settings.repeats, "timed rounds on the CPU; a GPU gets more"),
        ("--threads", Settings.threads, "threads for every contender, one for each core"),
    )


def run(arguments: argparse.Namespace) -> int:
    if not importlib.util.find_spec("PIL"):
        raise CommandError("bench jpeg checks pixels against Pillow: pip install pillow")
    return shared.run_family(arguments, measure, render, itemgetter("problems"), _try_gpu)


def measure(arguments: argparse.Namespace, device: str, crew: Crew) -> Json:
    from torchkeel.bench.jpeg import driver  # It needs Pillow.

    peers = not arguments.no_peers
    if peers and not importlib.util.find_spec("torchvision"):
        crew.log("The peers are left out, since torchvision is not installed.")
        peers = False
    cases = shared.chosen(arguments.case, CASES)
    settings = Settings(
        device,
        arguments.folder,
        cases,
        arguments.batch,
        arguments.repeats,
        peers,
        arguments.threads,
    )
    report = driver.run(settings, crew)
    if not report["rows"]:
        raise CommandError(f"{arguments.folder} has no JPEG file for {', '.join(cases)}")
    return report


def _try_gpu() -> None:
    """The decoder also runs on GPUs that attention does not."""
    decode_jpeg([], device="cuda")


def render(report: Json, console: Console) -> None:
    settings = report["settings"]
    gpu = f"{report['hardware']}, " if settings["device"] == "cuda" else ""
    console.print(
        f"torchkeel {report['torchkeel']}, torch {report['torch']}, {gpu}"
        f"{settings['threads']} threads",
        f"{settings['folder'] or 'Generated pictures'}, from host bytes to RGB tensors.",
        sep="\n",
    )
    for title, key, cell in (
        ("Images a second", "contenders", _rate_cell),
        ("The peer's time over ours on the same device", "speedup", shared.ratio_cell),
        ("Images with libjpeg-turbo's pixels (worst difference)", "contenders", _pixels_cell),
    ):
        if any(row[key] for row in report["rows"]):
            console.print(f"\n{title}", style="bold")
            console.print(_table(report["rows"], key, cell))
    for row in report["rows"]:
        for name in "gpu", "nvjpeg":
            if name in row["contenders"] and (
                count := row["contenders"][name]["backends"].get("cpu")
            ):
                console.print(f"{row['case']}, {name}: {count} of the images went to the CPU")
    shared.print_problems(report["problems"], console)


def _table(rows: list[Json], key: str, cell: Callable[..., str]) -> Table:
    names = [name for name in _HEADINGS if any(name in row[key] for row in rows)]
    table = shared.make_table("case", (_HEADINGS[name] for name in names))
    for row in rows:
        label = f"{row['case']}, {row['batch']} x {row['mean_bytes'] / 1e3:,.0f} kB"
        table.add_row(label, *(cell(row[key][name]) if name in row[key] else "" for name in names))
    return table


def _rate_cell(entry: Json) -> str:
    return "FAILED" if entry["problem"] else f"{entry['images_per_second']:,.0f}"


def _pixels_cell(entry: Json) -> str:
    return "-" if entry["problem"] else "{equal_images} ({worst_difference})".format(**entry)
