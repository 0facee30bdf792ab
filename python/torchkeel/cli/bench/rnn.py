"""LSTM, GRU and gae beside cuDNN, torch.nn's cells and loops over steps"""

import argparse
import itertools
import re
from collections.abc import Callable

from rich.console import Console
from rich.table import Table

from torchkeel.bench.rnn import driver
from torchkeel.bench.rnn.layers import Shape
from torchkeel.bench.rnn.workloads import CPU_THREADS, ROWS, Settings
from torchkeel.bench.worker import Crew
from torchkeel.cli.bench import shared
from torchkeel.cli.common import CommandError, Json

_CPU_ROWS = ("cpu", "step", "gae")
_TITLES = {
    "layers": "Layers, forward + backward",
    "step": "One step, forward + backward unless it says forward",
    "gae": "Advantages",
    "cpu": f"The CPU with {CPU_THREADS} threads, forward + backward",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    shared.add_arguments(parser)
    shared.add_selection(parser, "--row", ROWS)
    parser.add_argument(
        "--workload",
        nargs="+",
        action="extend",
        type=_shape,
        metavar="CELL:BATCHxSTEPSxHIDDEN",
        help="run the rows on these, such as lstm:256x128x256, and not on their usual shapes",
    )
    shared.add_counts(parser, ("--repeats", Settings.repeats, "timed rounds"))
    parser.add_argument(
        "--graphs", action="store_true", help="replay every contender on the GPU from a CUDA graph"
    )


def _shape(text: str) -> Shape:
    size = "([1-9][0-9]*)"
    if not (match := re.fullmatch(f"(lstm|gru):{size}x{size}x{size}", text.lower())):
        raise argparse.ArgumentTypeError(
            f"must be CELL:BATCHxSTEPSxHIDDEN, such as gru:256x128x256, got {text!r}"
        )
    return Shape(match[1].upper(), int(match[2]), int(match[3]), int(match[4]))


def run(arguments: argparse.Namespace) -> int:
    return shared.run_family(arguments, measure, render, driver.problems)


def measure(arguments: argparse.Namespace, device: str, crew: Crew) -> Json:
    rows = shared.chosen(arguments.row, ROWS if device == "cuda" else ["cpu"])
    if device == "cpu":
        shared.require_on_cpu("--row", rows, _CPU_ROWS)
    if device == "cpu" and arguments.graphs:
        raise CommandError("--graphs needs a GPU")
    settings = Settings(
        device,
        rows,
        shapes=tuple(arguments.workload or ()),
        repeats=arguments.repeats,
        peers=not arguments.no_peers,
        graphs=arguments.graphs,
    )
    return driver.run(settings, crew)


def render(report: Json, console: Console) -> None:
    settings = report["settings"]
    console.print("torchkeel {torchkeel}, torch {torch}, {hardware}".format(**report))
    console.print(
        f"Float32, {'from CUDA graphs' if settings['graphs'] else 'eager'}. Medians of "
        f"{settings['repeats']}. torchkeel and the loops reset; torch.nn's layers and cells cannot."
    )
    for group, members in itertools.groupby(report["cases"], lambda case: case["group"]):
        cases = list(members)
        console.print(f"\n{_TITLES[group]}", style="bold")
        console.print(_case_table(cases, "ms", "milliseconds", "{:.3f}".format))
        console.print(_case_table(cases, "relative error", "relative_error", "{:.1e}".format))
        if group == "layers" and "memory" in settings["rows"]:
            console.print(_case_table(cases, "MiB kept", "kept_bytes", _mebibytes))
    if report["comparisons"]:
        console.print("\nThe peer's time or memory over torchkeel's", style="bold")
        console.print(_ratio_table(report["comparisons"]))
    shared.print_problems(driver.problems(report), console)


def _mebibytes(count: float) -> str:
    return f"{count / 2**20:.1f}"


def _case_table(cases: list[Json], label: str, key: str, show: Callable[[float], str]) -> Table:
    table = shared.make_table(label, (name.replace(" ", "\n") for name in cases[0]["contenders"]))
    for case in cases:
        values = (entry[key] for entry in case["contenders"].values())
        table.add_row(case["name"], *("FAILED" if x is None else show(x) for x in values))
    table.caption = " "  # Keeps the next table apart.
    return table


def _ratio_table(comparisons: list[Json]) -> Table:
    headings = ["each case", "geometric\nmean", "target", "met"]
    table = shared.make_table("row", headings)
    for each in comparisons:
        target = "-" if each["target"] is None else f"{each['target']:g}x"
        table.add_row(
            f"{each['row']}: {each['ours']} against {' or '.join(each['peers'])}",
            " ".join(shared.ratio_cell(value, "") for value in each["ratios"].values()),
            shared.ratio_cell(each["geometric_mean"]),
            target + (f", each {each['least']:g}x" if each["least"] else ""),
            {None: "-", True: "yes", False: "NO"}[each["met"]],
        )
    return table
