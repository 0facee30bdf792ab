"""The machine as SVG: NUMA nodes above PCIe switches above GPUs, and GPU links below them."""

import itertools
import textwrap
from collections.abc import Callable, Iterable
from xml.etree import ElementTree

from ._labels import cpu_ranges, device_label, link_label
from ._machine import Topology

_MARGIN = 20
_COLUMN = 170  # For each GPU, with the gap beside it.
_GAP = 14
_LINE = 16
_NAME_LETTERS = 20  # As many as fit across a GPU.
_NODE_TOP, _SWITCH_TOP, _GPU_TOP, _GPU_BOTTOM = 20, 95, 150, 250
_TRACK = 18  # Between direct links.

_INK, _HOST, _PCIE, _GPU, _FAST = "#334155", "#dbeafe", "#e2e8f0", "#dcfce7", "#c2410c"

_BEHIND_A_SWITCH = ("pcie_switch", "pcie_switches")


def draw(machine: Topology) -> str:
    drawing = _Drawing(machine)
    if machine.devices:
        drawing.add_hosts()
        drawing.add_gpu_links()
        drawing.add_gpus()
    else:
        drawing.box([0], _NODE_TOP, ["No GPU"], _HOST)
    return drawing.finish()


def _groups(members: Iterable[int], together: Callable[[int, int], bool]) -> list[list[int]]:
    groups: list[list[int]] = []
    for member in members:
        group = next((group for group in groups if together(group[0], member)), None)
        if group is None:
            groups.append([member])
        else:
            group.append(member)
    return groups


class _Drawing:
    """Devices are positions in the machine's list. Each has a column, beside its neighbours'."""

    def __init__(self, machine: Topology) -> None:
        self.machine = machine
        devices = machine.devices
        by_node = _groups(
            range(len(devices)), lambda a, b: devices[a].numa_node == devices[b].numa_node
        )
        near = ("same_gpu", *_BEHIND_A_SWITCH)
        self.nodes = [
            _groups(node, lambda a, b: machine.links[a][b].pcie in near) for node in by_node
        ]
        order = [device for node in self.nodes for group in node for device in group]
        self.column = {device: column for column, device in enumerate(order)} or {0: 0}
        self.bottom = 0
        self.svg = ElementTree.Element("svg", xmlns="http://www.w3.org/2000/svg")
        self.add("rect", width="100%", height="100%", fill="white")

    def kind(self, device: int, other: int) -> str:
        return self.machine.links[device][other].kind

    def centre(self, *devices: int) -> int:
        columns = [self.column[device] for device in devices]
        return _MARGIN + (min(columns) + max(columns) + 1) * _COLUMN // 2

    def add_hosts(self) -> None:
        for node in self.nodes:
            for group in node:
                self.add_pcie(group)
            members = list(itertools.chain(*node))
            first = self.machine.devices[members[0]]
            title = "Host" if first.numa_node is None else f"NUMA node {first.numa_node}"
            cpus = [f"CPUs {cpu_ranges(first.cpus)}"] if first.cpus else []
            self.box(members, _NODE_TOP, [title, *cpus], _HOST)
        for node in self.nodes[1:]:
            edge = self.centre(node[0][0]) - _COLUMN // 2
            self.wire(f"M{edge - _GAP // 2} {_NODE_TOP + _LINE} h{_GAP}")

    def add_pcie(self, group: list[int]) -> None:
        kinds = {self.machine.links[group[0]][device].pcie for device in group}
        switched = not kinds.isdisjoint(_BEHIND_A_SWITCH)
        for device in group:
            self.wire(
                f"M{self.centre(device)} {_GPU_TOP} V{_SWITCH_TOP if switched else _NODE_TOP}"
            )
        if switched:
            self.wire(f"M{self.centre(*group)} {_SWITCH_TOP} V{_NODE_TOP}")
            title = "PCIe switches" if "pcie_switches" in kinds else "PCIe switch"
            self.box(group, _SWITCH_TOP, [title], _PCIE)

    def add_gpus(self) -> None:
        for position, device in enumerate(self.machine.devices):
            lines = [device_label(device), *textwrap.wrap(device.name, _NAME_LETTERS, max_lines=2)]
            lines += [device.pci_address] if device.pci_address else []
            lines += [f"clique {c.id}" for c in self.machine.cliques if position in c.devices]
            self.box([position], _GPU_TOP, lines, _GPU, _GPU_BOTTOM - _GPU_TOP)

    def add_gpu_links(self) -> None:
        self.bottom = _GPU_BOTTOM
        pairs = list(itertools.combinations(self.column, 2))
        direct = [pair for pair in pairs if self.kind(*pair) in ("nvlink", "xgmi")]
        # The nearest pairs go highest, and those that do not overlap share a track.
        for distance in range(1, len(self.column)):
            spans = [(a, b) for a, b in direct if self.column[b] - self.column[a] == distance]
            tracks = sorted({self.column[a] % distance for a, _ in spans})
            for a, b in spans:
                y = self.bottom + _TRACK * (1 + tracks.index(self.column[a] % distance))
                inset = (_COLUMN // 2 - _GAP) * (len(self.column) - distance) // len(self.column)
                left, right = self.centre(a) + inset, self.centre(b) - inset
                self.wire(f"M{left} {_GPU_BOTTOM} V{y} H{right} V{_GPU_BOTTOM}", _FAST)
                self.text((left + right) // 2, y - 3, link_label(self.machine.links[a][b]), _FAST)
            self.bottom += _TRACK * len(tracks)

        for group in _groups(self.column, lambda a, b: self.kind(a, b) == "nvswitch"):
            if len(group) == 1:
                continue
            top = self.bottom + 2 * _TRACK
            for device in group:
                self.wire(f"M{self.centre(device)} {_GPU_BOTTOM} V{top}", _FAST)
            fewest = min(self.machine.links[group[0]][device].nvlinks for device in group[1:])
            self.box(group, top, [f"NVSwitch, at least {fewest} NVLinks from each GPU"], "#ffedd5")

    def box(self, over: list[int], top: int, lines: list[str], fill: str, height: int = 0) -> None:
        columns = [self.column[device] for device in over]
        width = (max(columns) - min(columns) + 1) * _COLUMN - _GAP
        height = height or (len(lines) + 1) * _LINE
        x = self.centre(*over)
        self.add(
            "rect",
            x=x - width // 2,
            y=top,
            width=width,
            height=height,
            rx=6,
            fill=fill,
            stroke=_INK,
        )
        for row, line in enumerate(lines, 1):
            self.text(x, top + row * _LINE + 4, line, weight="bold" if row == 1 else "normal")
        self.bottom = max(self.bottom, top + height)

    def wire(self, path: str, colour: str = _INK) -> None:
        self.add("path", d=path, fill="none", stroke=colour, stroke_width=1.5)

    def text(self, x: int, y: int, words: str, colour: str = _INK, weight: str = "normal") -> None:
        self.add("text", x=x, y=y, fill=colour, font_weight=weight).text = words

    def add(self, tag: str, **attributes: object) -> ElementTree.Element:
        spelled = {name.replace("_", "-"): str(value) for name, value in attributes.items()}
        return ElementTree.SubElement(self.svg, tag, spelled)

    def finish(self) -> str:
        width, height = 2 * _MARGIN + len(self.column) * _COLUMN, self.bottom + _MARGIN
        self.svg.attrib |= {
            "width": str(width),
            "height": str(height),
            "viewBox": f"0 0 {width} {height}",
            "font-family": "sans-serif",
            "font-size": "12",
            "text-anchor": "middle",
        }
        ElementTree.indent(self.svg)
        return ElementTree.tostring(self.svg, encoding="unicode") + "\n"
