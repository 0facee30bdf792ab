"""Sparse linear layers beside nn.Linear, dense FP8 and cuSPARSELt"""

import argparse
import dataclasses
import re

from rich.console import Console
from rich.table import Table

from torchkeel.bench.sparse import driver
from torchkeel.bench.sparse.contenders import OURS
from torchkeel.bench.sparse.workloads import REFERENCE_SETTINGS, SUITES, Settings, Shape
from torchkeel.bench.worker import Crew
from torchkeel.cli.bench import shared
from torchkeel.cli.common import Json, positive_int

_HEADINGS = {
    "fast": "ours\nfast",
    "accurate": "ours\naccurate",
    "layer": "ours\nlayer",
    "fp8_fast": "FP8\nfast",
    "cusparselt": "cuSPARSE\nLt",
    "fp8_accurate": "FP8\naccurate",
    "linear": "nn.\nLinear",
}
_TITLES = {"batches": "Batches", "one_token": "One token"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    shared.add_arguments(parser)
    shared.add_selection(parser, "--suite", SUITES)
    for option, kind, metavar, usual in (
        ("--shape", _shape, "OUTxIN", "Llama-3-8B's four on a GPU, 4096x14336 on the CPU"),
        ("--tokens", positive_int, "N", "1 16 128 1024 8192 on a GPU, 1 on the CPU"),
    ):
        parser.add_argument(
            option,
            nargs="+",
            action="extend",
            type=kind,
            metavar=metavar,
            help=f"default: {usual}",
        )
    shared.add_counts(
        parser,
        ("--bandwidth-size", Settings.bandwidth_size, "the side of the bandwidth suite's matrix"),
        ("--repeats", Settings.repeats, "timed rounds"),
    )


def _shape(text: str) -> Shape:
    if not (match := re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", text)):
        raise argparse.ArgumentTypeError(f"must be OUTxIN, such as 4096x14336, got {text!r}")
    return Shape(int(match[1]), int(match[2]))


def run(arguments: argparse.Namespace) -> int:
    return shared.run_family(arguments, measure, render, driver.problems)


def measure(arguments: argparse.Namespace, device: str, crew: Crew) -> Json:
    reference = REFERENCE_SETTINGS[device]
    settings = dataclasses.replace(
        reference,
        shapes=shared.chosen(arguments.shape, reference.shapes),
        tokens=shared.chosen(arguments.tokens, reference.tokens),
        suites=shared.chosen(arguments.suite, reference.suites),
        bandwidth_size=arguments.bandwidth_size,
        repeats=arguments.repeats,
        peers=not arguments.no_peers,
    )
    return driver.run(settings, crew)


def render(report: Json, console: Console) -> None:
    console.print(
        "torchkeel {torchkeel}, torch {torch}, {hardware}".format(**report),
        "Activations and nn.Linear in {dtype}. Medians of {repeats}, in µs.".format(
            **report["settings"]
        ),
        sep="\n",
    )
    for name, group in report["groups"].items():
        console.print(f"\n{_TITLES[name]}", style="bold")
        console.print(_time_table(group))
        if group["minimum"]:
            console.print()
            console.print(_ratio_table(group))
    if report["groups"]:
        console.print(
            "\nThe error is our largest against float64, as a share of the tolerance. A ratio is "
            "the peer's time over ours:\nthe layer's for nn.Linear, the accurate mode's for "
            "accurate FP8, and otherwise the fast mode's.\n"
        )
    for name, probe in report["probes"].items():
        if "problem" not in probe:
            console.print(_bandwidth_text(probe) if name == "bandwidth" else _memory_text(probe))
    shared.print_problems(driver.problems(report), console)


def _time_table(group: Json) -> Table:
    names = list(group["rows"][0]["contenders"])
    table = shared.make_table("weight, tokens", [*(_HEADINGS[name] for name in names), "error"])
    for row in group["rows"]:
        entries = row["contenders"]
        shares = [entries[name]["share_of_tolerance"] for name in names if name in OURS]
        error = "-" if None in shares else f"{max(shares):.2f}"
        table.add_row(driver.label(row), *(_time_cell(entries[name]) for name in names), error)
    return table


def _time_cell(entry: Json) -> str:
    if entry["microseconds"] is None:
        return "FAILED"
    return "WRONG" if entry["problem"] else f"{entry['microseconds']:.1f}"


def _ratio_table(group: Json) -> Table:
    def cells(speedup: Json) -> list[str]:
        return [shared.ratio_cell(ratio) for ratio in speedup.values()]

    table = shared.make_table("ratio against", (_HEADINGS[peer] for peer in group["minimum"]))
    for row in group["rows"]:
        table.add_row(driver.label(row), *cells(row["speedup"]))
    if len(group["rows"]) > 1:
        shared.add_summary(table, group, cells)
    return table


def _bandwidth_text(probe: Json) -> str:
    return "\n".join(
        f"{name} of {probe['size']}x{probe['size']}: {rate['microseconds']:.1f} µs, "
        f"{rate['bytes_per_second'] / 1e9:,.1f} GB/s"
        + ("" if name == "copy" else f", {rate['share_of_copy']:.0%} of the copy's")
        for name, rate in probe["operations"].items()
    )


def _memory_text(probe: Json) -> str:
    return (
        "memory: a layer of {out_features}x{in_features} holds {bytes:,} bytes, which is "
        "{bytes_per_element:.4f} an element plus the scales".format(**probe)
    )
