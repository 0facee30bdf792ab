"""`discover` and what it returns."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from torchkeel import _native

# Each in the order of its enumeration in include/keel/topology.h.
_VENDORS = ("nvidia", "amd")
_FABRIC_STATES = ("unknown", "absent", "not started", "starting", "failed", "ready")
_LINK_KINDS = (
    "self",
    "same_gpu",
    "nvlink",
    "nvswitch",
    "xgmi",
    "pcie_switch",
    "pcie_switches",
    "host_bridge",
    "host_bridges",
    "across_sockets",
    "unknown",
)


@dataclass(frozen=True)
class Device:
    """A GPU or a MIG instance. What the driver does not tell is None."""

    index: int | None
    name: str
    uuid: str | None
    pci_address: str | None
    architecture: str | None
    is_mig: bool
    memory_bytes: int | None
    numa_node: int | None
    cpus: list[int]  # Those nearest to it, as `os.sched_setaffinity` takes them.
    pcie_generation: int | None
    pcie_width: int | None
    pcie_max_width: int | None
    fabric: str  # Its state. Only `fabric_supported` says whether this process can use it.


@dataclass(frozen=True)
class Link:
    """What lies between two devices."""

    kind: str  # Of the fastest path.
    nvlinks: int
    pcie: str  # The kind of the path over PCIe, whether or not there is a faster.


@dataclass(frozen=True)
class Clique:
    """GPUs that can share fabric memory, with each other and with their clique elsewhere."""

    cluster: str
    id: int
    devices: list[int]


@dataclass(frozen=True)
class Topology:
    """The machine as this process sees it. `links` and `cliques` count positions in `devices`."""

    vendor: str | None
    driver_version: str | None
    cuda_version: str | None  # The newest that the driver runs.
    devices: list[Device]
    links: list[list[Link]]
    cliques: list[Clique]
    hidden: list[Device]  # Left out by CUDA_VISIBLE_DEVICES or a similar variable.
    notes: list[str]  # Why something is missing above.
    faults: list[str]  # What is installed but broken.

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for `json.dump`."""
        return dataclasses.asdict(self)


def discover(*, start_driver: bool = False) -> Topology:
    """The GPUs that this process can use, and the link between each pair.

    `devices[i]` is `cuda:i`. If only a running driver could tell which that is, every GPU is listed
    with no index, and a note says why.

    Args:
        start_driver: Start CUDA or HIP and ask it for the indices. Otherwise neither is started,
            and a later fork is safe.
    """
    text = _native.call(_native.ops._discover, bool(start_driver))
    fields = _native.load_json(text)
    for group in "devices", "hidden":
        fields[group] = [_device_of(device) for device in fields[group]]
    has_gpus = fields["devices"] or fields["hidden"]
    fields["vendor"] = _VENDORS[fields["vendor"]] if has_gpus else None
    fields["links"] = [[_link_of(*link) for link in row] for row in fields["links"]]
    fields["cliques"] = [Clique(*clique) for clique in fields["cliques"]]
    return Topology(**fields)


def _device_of(fields: dict[str, Any]) -> Device:
    state = fields.pop("fabric")
    return Device(**fields, fabric=_FABRIC_STATES[state])


def _link_of(kind: int, nvlinks: int, pcie: int) -> Link:
    return Link(_LINK_KINDS[kind], nvlinks, _LINK_KINDS[pcie])
