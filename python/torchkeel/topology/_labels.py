"""Short names for the tables and the drawing."""

import itertools

from ._machine import Device, Link

# The PCIe labels are those of `nvidia-smi topo -m`.
_LINKS = {
    "self": ("X", "itself"),
    "same_gpu": ("GPU", "another part of the same GPU"),
    "nvlink": ("NV", "that many NVLinks"),
    "nvswitch": ("NVS", "that many NVLinks, through NVSwitch"),
    "xgmi": ("XGMI", "an XGMI link"),
    "pcie_switch": ("PIX", "one PCIe switch"),
    "pcie_switches": ("PXB", "several PCIe switches"),
    "host_bridge": ("PHB", "a PCIe host bridge"),
    "host_bridges": ("NODE", "two host bridges of one NUMA node"),
    "across_sockets": ("SYS", "across sockets or NUMA nodes"),
    "unknown": ("?", "the system does not say"),
}


def link_label(link: Link) -> str:
    return f"{_LINKS[link.kind][0]}{link.nvlinks or ''}"


def link_meaning(link: Link) -> str:
    label, meaning = _LINKS[link.kind]
    return f"{label}{'#' if link.nvlinks else ''}: {meaning}"


def device_label(device: Device) -> str:
    return (device.pci_address or "GPU") if device.index is None else f"GPU {device.index}"


def cpu_ranges(cpus: list[int]) -> str:
    """As Linux writes them: 0-23,48-71."""
    runs = itertools.groupby(enumerate(cpus), lambda pair: pair[1] - pair[0])
    spans = [[cpu for _, cpu in run] for _, run in runs]
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
