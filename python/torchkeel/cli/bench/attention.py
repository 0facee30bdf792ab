"""flex_attention beside cuDNN, flex and SDPA"""

import argparse
import dataclasses

import torch
from rich.console import Console
from rich.table import Table

from torchkeel.bench.attention import driver
from torchkeel.bench.attention.driver import PHASES
from torchkeel.bench.attention.suites import (
    DEFAULT_SUITES,
    PROBES,
    REFERENCE_SETTINGS,
    SUITES,
    Case,
    Settings,
    Shape,
)
from torchkeel.bench.worker import Crew
from torchkeel.cli.bench import shared
from torchkeel.cli.common import CommandError, Json, positive_int

_SIZES = ("batch", "heads", "length", "head_dim", "repeats")
_HEAD_DIMS = (64, 128, 256)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    shared.add_arguments(parser)
    workloads = dict.fromkeys(w.name for suite in SUITES.values() for w in suite.workloads)
    shared.add_selection(parser, "--suite", [*SUITES, *PROBES])
    shared.add_selection(parser, "--workload", list(workloads))
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"])
    for name in _SIZES:
        on_gpu, on_cpu = (getattr(REFERENCE_SETTINGS[device], name) for device in ("cuda", "cpu"))
        parser.add_argument(
            f"--{name.replace('_', '-')}",
            type=positive_int,
            metavar="N",
            help=f"default: {on_gpu} on a GPU, {on_cpu} on the CPU",
        )
    for name, default in (
        ("head-dims", " ".join(map(str, _HEAD_DIMS))),
        ("lengths", "a quarter of the length, the length and twice it"),
    ):
        parser.add_argument(
            f"--{name}",
            type=positive_int,
            nargs="+",
            metavar="N",
            help=f"for cudnn-shapes (default: {default})",
        )
    parser.add_argument(
        "--autotune", action="store_true", help="compile flex with max-autotune, which is slow"
    )
    parser.add_argument(
        "--workers", type=positive_int, metavar="N", help="processes that compile at once"
    )


def run(arguments: argparse.Namespace) -> int:
    return shared.run_family(arguments, measure, render, driver.problems)


def measure(arguments: argparse.Namespace, device: str, crew: Crew) -> Json:
    settings = _settings(arguments, device)
    cases, probes = _selection(arguments, settings)
    try:
        return driver.run(settings, cases, probes, crew, arguments.workers)
    except (TypeError, ValueError) as error:  # The back end declined these settings.
        raise CommandError(error) from error


def _settings(arguments: argparse.Namespace, device: str) -> Settings:
    given = {name: getattr(arguments, name) for name in _SIZES if getattr(arguments, name)}
    if arguments.dtype:
        given["dtype"] = getattr(torch, arguments.dtype)
    return dataclasses.replace(
        REFERENCE_SETTINGS[device],
        peers=not arguments.no_peers,
        autotune=arguments.autotune,
        **given,
    )


def _selection(arguments: argparse.Namespace, settings: Settings) -> tuple[list[Case], list[str]]:
    names = shared.chosen(arguments.suite, DEFAULT_SUITES[settings.device])
    lengths = arguments.lengths or [-(-settings.length // 4), settings.length, 2 * settings.length]
    grid = dict.fromkeys(Shape(d, n) for d in arguments.head_dims or _HEAD_DIMS for n in lengths)
    cases = [
        Case(name, workload.name, shape)
        for name in names
        if name in SUITES
        for workload in SUITES[name].workloads
        if not arguments.workload or workload.name in arguments.workload
        for shape in (list(grid) if SUITES[name].sweeps_shapes else [None])
    ]
    for wanted in arguments.workload or ():
        if not any(case.workload_name == wanted for case in cases):
            homes = [n for n, s in SUITES.items() if any(w.name == wanted for w in s.workloads)]
            raise CommandError(f"the workload {wanted} needs --suite {' or '.join(homes)}")
    for case in cases:
        if settings.peers and case.suite.peer_needs_gpu and settings.device != "cuda":
            raise CommandError(
                f"{case.suite.peer}, the peer of the suite {case.suite_name}, has no backward "
                "pass on the CPU. Add --no-peers"
            )
    # Someone who names workloads and no suites wants just those.
    with_probes = arguments.suite or not arguments.workload
    return cases, [name for name in names if name in PROBES and with_probes]


def render(report: Json, console: Console) -> None:
    console.print(
        "torchkeel {torchkeel} ({backend}), torch {torch}, {hardware}".format(**report),
        "Batch {batch}, {heads} heads, length {length}, head dimension {head_dim}, {dtype}. "
        "Medians of {repeats}, in ms.".format(**report["settings"]),
        sep="\n",
    )
    for name, suite in report["suites"].items():
        console.print(f"\n{name}: {SUITES[name].title}", style="bold")
        console.print(_suite_table(suite, report["settings"]["peers"]))
        for row in suite["rows"]:
            if row["speedup"] and "peer_trials" in row:
                console.print(_tuning_text(row, suite["peer"]), markup=False)
    if report["suites"]:
        console.print("An error is the largest against float64, as a share of the tolerance.\n")
    for name, probe in report["probes"].items():
        if not probe.keys() & {"problem", "refused"}:
            console.print(f"{name}: {_probe_text(name, probe)}")
    for refusal in driver.refusals(report):
        console.print(f"REFUSED {refusal}", style="yellow")
    shared.print_problems(driver.problems(report), console)


def _suite_table(suite: Json, with_peer: bool) -> Table:
    sides = {"ours": "ours", **({"peer": suite["peer"]} if with_peer else {})}
    headings = [f"{label}\n{part}" for label in sides.values() for part in ("fwd", "bwd", "error")]
    if with_peer:
        headings += [f"ratio\n{part}" for part in ("fwd", "bwd", "both")]
    table = shared.make_table("workload", headings)

    def ratios(speedup: Json | None) -> list[str]:
        return [shared.ratio_cell(speedup[phase]) for phase in PHASES] if speedup else []

    for row in suite["rows"]:
        cells = [cell for side in sides for cell in _entry_cells(row[side])]
        table.add_row(row["workload"], *cells, *ratios(row["speedup"]))
    compared, rows = suite["rows_compared"], len(suite["rows"])
    if compared > 1 and suite["minimum"]:
        scope = "" if compared == rows else f", {compared} of {rows} rows"
        no_times = [""] * 3 * len(sides)
        shared.add_summary(table, suite, lambda speedup: no_times + ratios(speedup), scope)
    return table


def _tuning_text(row: Json, peer: str) -> str:
    trials, options = row["peer_trials"], row["peer_kernel_options"]
    working = sum(not trial["problem"] for trial in trials)
    chosen = f"kernel_options={options}" if options else "its defaults"
    text = f"{row['workload']}: {peer} has {chosen}, the fastest of {working} working settings"
    default_fails = any(trial["problem"] for trial in trials if not trial["kernel_options"])
    return f"{text}. Its defaults fail." if default_fails else f"{text}."


def _entry_cells(entry: Json | None) -> list[str]:
    if entry is None:
        return ["-", "-", "-"]
    if entry["forward_ms"] is None:
        return ["-", "-", "refused" if entry["refused"] else "FAILED"]
    error = "WRONG" if entry["problem"] else f"{entry['share_of_tolerance']:.2f}"
    return [f"{entry['forward_ms']:.2f}", f"{entry['backward_ms']:.2f}", error]


def _probe_text(name: str, probe: Json) -> str:
    if name in ("cold-start", "disk-start"):
        return (
            "forward + backward take {seconds:.2f} s for a process's first modification and "
            "{next_seconds:.2f} s for its next ({compiles} compiled, {disk_hits} from the cache)"
        ).format(**probe)
    if name == "decoding":
        return _decoding_text(probe)
    if name == "block-mask":
        peaks = " and ".join(f"{size / 1e6:,.1f}" for size in probe["peak_bytes"].values())
        times = _beside_flex(probe["milliseconds"], "ms")
        return f"causal documents of {probe['length']:,} tokens take {times}, in {peaks} MB"
    if name == "host-time":
        return f"a small call takes {_beside_flex(probe['microseconds'], 'us')}"
    if name == "compiles":
        return (
            "{first_call} for the first call, then {new_lengths} for new lengths and "
            "{new_captured_values} for new captured values".format(**probe)
        )
    extra = " and ".join(
        f"{size / 2**20:,.1f} MiB at length {length}"
        for length, size in zip(probe["lengths"], probe["extra_bytes"], strict=True)
    )
    scores = " and ".join(f"{size / 2**20:,.0f}" for size in probe["score_matrix_bytes"])
    return f"an extra {extra} (the scores would take {scores})"


def _decoding_text(probe: Json) -> str:
    lines = ["batch {batch}, {heads} query and {key_heads} key heads, {keys} keys".format(**probe)]
    for name, cache in probe["caches"].items():
        line = (
            f"  {name}: {cache['microseconds']:,.0f} us, {cache['bytes_per_second'] / 1e9:,.0f} "
            f"GB/s, {cache['share_of_copy']:.0%} of a copy's bandwidth"
        )
        rated = cache["share_of_rated"]
        lines.append(f"{line} and {rated:.0%} of the rated one" if rated else line)
    return "\n".join(lines)


def _beside_flex(times: Json, unit: str) -> str:
    text = f"{times['ours']:.2f} {unit}"
    if "peer" in times:
        text += f", and flex {times['peer']:.2f} {unit} ({times['peer'] / times['ours']:.2f}x)"
    return text
