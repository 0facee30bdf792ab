"""The options, the progress lines and the tables that every benchmark has."""

import argparse
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

from rich import box
from rich.console import Console
from rich.table import Table

from torchkeel.bench.report import STATISTICS
from torchkeel.bench.worker import Crew
from torchkeel.cli import common
from torchkeel.cli.common import CommandError, Json

DEFAULT_TIMEOUT = 300

_Choice = TypeVar("_Choice")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_common_arguments(parser)
    parser.add_argument("--no-peers", action="store_true", help="check and time only torchkeel")
    parser.add_argument(
        "--timeout",
        type=common.positive_int,
        default=DEFAULT_TIMEOUT,
        metavar="SECONDS",
        help=f"give up on a case that takes longer to compile or run (default: {DEFAULT_TIMEOUT})",
    )
    parser.add_argument(
        "--time-limit",
        type=common.positive_int,
        metavar="SECONDS",
        help="stop after this long in all, and report what has been measured",
    )


def add_selection(parser: argparse.ArgumentParser, option: str, names: Sequence[str]) -> None:
    parser.add_argument(
        option,
        nargs="+",
        action="extend",
        choices=names,
        metavar="NAME",
        help=f"run only these, of: {', '.join(names)}",
    )


def add_counts(parser: argparse.ArgumentParser, *options: tuple[str, int, str]) -> None:
    """Each option is its name, its default and its meaning."""
    for option, default, meaning in options:
        parser.add_argument(
            option,
            type=common.positive_int,
            default=default,
            metavar="N",
            help=f"{meaning} (default: {default})",
        )


def folder(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path}")
    return path


def chosen(given: Iterable[_Choice] | None, usual: Iterable[_Choice]) -> tuple[_Choice, ...]:
    """The values of an option, without repeats."""
    return tuple(dict.fromkeys(given or usual))


def require_on_cpu(option: str, names: Iterable[str], on_cpu: Sequence[str]) -> None:
    if others := [name for name in names if name not in on_cpu]:
        raise CommandError(
            f"{option} {' '.join(others)} needs a GPU. The CPU has {', '.join(on_cpu)}"
        )


def run_family(
    arguments: argparse.Namespace,
    measure: Callable[[argparse.Namespace, str, Crew], Json],
    render: Callable[[Json, Console], None],
    problems: Callable[[Json], list[str]],
    try_gpu: Callable[[], None] = common.try_attention,
) -> int:
    if arguments.part or arguments.pictures:
        raise CommandError(f"--part and --pictures do not go with `bench {arguments.family}`")
    device, log = start(arguments, try_gpu)
    began = time.monotonic()
    with Crew(arguments.timeout, log, arguments.time_limit) as crew:
        report = measure(arguments, device, crew)
    common.emit({**report, "seconds": time.monotonic() - began}, arguments, render)
    return 1 if problems(report) else 0


def start(
    arguments: argparse.Namespace, try_gpu: Callable[[], None] = common.try_attention
) -> tuple[str, Callable[[str], None]]:
    """The device, and a function that prints a line of progress."""
    console = common.make_console(stderr=True)
    device, _ = common.choose_device(arguments.device, try_gpu)
    began = time.monotonic()
    return device, lambda line: console.print(f"{time.monotonic() - began:4.0f} s  {line}")


def make_table(label: str, headings: Iterable[str]) -> Table:
    """A column of labels, then columns of figures."""
    table = Table(label, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    table.columns[0].no_wrap = True
    for heading in headings:
        table.add_column(heading, justify="right")
    return table


def add_summary(
    table: Table, summaries: Json, cells: Callable[[Json], list[str]], scope: str = ""
) -> None:
    for name in STATISTICS:
        table.add_row(name.replace("_", " ") + scope, *cells(summaries[name]), style="bold")


def ratio_cell(ratio: float | None, suffix: str = "x") -> str:
    return "-" if ratio is None else f"{ratio:.2f}{suffix}"


def print_problems(problems: Iterable[str], console: Console) -> None:
    for problem in problems:
        console.print(f"FAILED {problem}", style="red")
