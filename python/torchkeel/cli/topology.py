"""Show the GPUs, the link between each pair, and which can reach each other."""

import argparse
import functools
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table

from torchkeel import topology
from torchkeel.cli import common
from torchkeel.cli.common import Json
from torchkeel.topology import Device, Topology
from torchkeel.topology._drawing import draw
from torchkeel.topology._labels import cpu_ranges, device_label, link_label, link_meaning


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument(
        "--verify", action="store_true", help="prove peer access and the fabric by using them"
    )
    parser.add_argument("--measure", action="store_true", help="add bandwidth and latency")
    parser.add_argument(
        "--svg", type=common.writable_path, metavar="FILE", help="draw the machine in this file"
    )
    common.add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    machine = topology.discover(start_driver=True)
    report = machine.to_dict()
    try:
        _add_answers(report, arguments.verify, arguments.measure)
    except RuntimeError as error:
        report["faults"].append(str(error))
    if arguments.svg is not None:
        arguments.svg.write_text(draw(machine), encoding="utf-8")
    common.emit(report, arguments, functools.partial(render, machine))
    return 1 if report["faults"] else 0


def _add_answers(report: Json, verify: bool, measure: bool) -> None:
    report["why_not_peer"] = claimed = topology.peer_obstacles()
    if verify:
        report["why_not_peer"] = verified = topology.peer_obstacles(verify=True)
        report["faults"] += sorted(_reasons(verified) - _reasons(claimed))
        report["why_not_fabric"] = list(map(topology.why_not_fabric, range(len(verified))))
    if measure:
        report["transfers"] = [transfer._asdict() for transfer in topology.measure()]


def _reasons(matrix: list[list[str | None]]) -> set[str]:
    return {reason for row in matrix for reason in row if reason}


def render(machine: Topology, report: Json, console: Console) -> None:
    labels = [device_label(device) for device in machine.devices]
    if machine.driver_version:
        cuda = f", for CUDA up to {machine.cuda_version}" if machine.cuda_version else ""
        console.print(f"Driver {machine.driver_version}{cuda}")
    if machine.devices:
        console.print(_device_table(machine.devices))
        cells = [map(link_label, row) for row in machine.links]
        console.print(_matrix("Links", labels, cells))
        for meaning in dict.fromkeys(link_meaning(link) for row in machine.links for link in row):
            console.print(f"  {meaning}")
    else:
        console.print("There is no GPU that this process can use.")
    for clique in machine.cliques:
        members = ", ".join(labels[position] for position in clique.devices)
        console.print(f"Fabric clique {clique.id} of cluster {clique.cluster}: {members}")
    if report.get("why_not_peer"):
        _render_answers(report, labels, console)
    if report.get("transfers"):
        _render_transfers(report["transfers"], labels, console)
    for device in machine.hidden:
        console.print(f"Hidden from this process: {device.name} at {device.pci_address}")
    for heading, lines in ("Note", report["notes"]), ("Fault", report["faults"]):
        for line in lines:
            console.print(f"{heading}: {line}")


def _device_table(devices: list[Device]) -> Table:
    headings = "", "name", "memory", "PCI address", "PCIe", "NUMA", "CPUs", "fabric"
    table = common.make_table(headings, compact=True)
    for device in devices:
        facts = (
            device_label(device),
            device.name,
            device.memory_bytes and f"{device.memory_bytes >> 20} MiB",
            device.pci_address,
            _pcie(device) or None,
            device.numa_node,
            cpu_ranges(device.cpus) or None,
            device.fabric,
        )
        table.add_row(*("-" if fact is None else str(fact) for fact in facts))
    return table


def _pcie(device: Device) -> str:
    words = [f"gen {device.pcie_generation}"] if device.pcie_generation else []
    if device.pcie_width:
        words.append(f"x{device.pcie_width}")
        if device.pcie_width < (device.pcie_max_width or 0):
            words.append(f"of x{device.pcie_max_width}")
    return " ".join(words)


def _render_answers(report: Json, labels: list[str], console: Console) -> None:
    matrix = report["why_not_peer"]
    reasons = sorted(_reasons(matrix))
    cells = [[f"no ({reasons.index(why) + 1})" if why else "yes" for why in row] for row in matrix]
    how = "verified" if "why_not_fabric" in report else "claimed"
    console.print(_matrix(f"Peer access, {how}", labels, cells))
    for number, reason in enumerate(reasons, 1):
        console.print(f"  ({number}) {reason}")
    fabric = report.get("why_not_fabric", [])
    for reason in dict.fromkeys(fabric):
        members = ", ".join(labels[index] for index, why in enumerate(fabric) if why == reason)
        console.print(f"Fabric memory on {members}: {f'no, {reason}' if reason else 'yes'}")


def _render_transfers(transfers: list[Json], labels: list[str], console: Console) -> None:
    ends = [None, *range(len(labels))]
    for title, figure, scale in (
        ("GB/s, row to column", "bytes_per_second", 1e-9),
        ("Latency in us", "latency_seconds", 1e6),
    ):
        text = {
            (row["source"], row["destination"]): f"{row[figure] * scale:.1f}"
            + "*" * row["through_host"]
            for row in transfers
        }
        cells = [[text.get((source, end), "") for end in ends] for source in ends]
        console.print(_matrix(title, ["host", *labels], cells))
    if any(row["through_host"] for row in transfers):
        console.print("  *: through the host's memory, for want of peer access")


def _matrix(title: str, labels: list[str], cells: Sequence[Iterable[str]]) -> Table:
    table = common.make_table([title, *labels], figures=labels, compact=True)
    for label, row in zip(labels, cells, strict=True):
        table.add_row(label, *row)
    return table
