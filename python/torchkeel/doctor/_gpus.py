"""Checks of the driver, and of the paths between the GPUs."""

import itertools
from collections import Counter
from collections.abc import Iterator

from torchkeel import topology
from torchkeel.doctor._finding import Finding
from torchkeel.topology import Topology
from torchkeel.topology._labels import device_label

# By a part of the driver's own message.
_DRIVER_REMEDIES = {
    "mismatch": "An update left the driver's libraries and kernel module apart. Reboot.",
    "NOT_READY": "Start nvidia-fabricmanager, in the driver's own version.",
    "INVALID_DEVICE": "Let CUDA_VISIBLE_DEVICES name each GPU at most once.",
    "lost": "Look for an Xid error in `dmesg`, then reset the GPU or reboot.",
}
_OTHER_DRIVER_REMEDY = (
    "See what `nvidia-smi` or `rocm-smi`, and `dmesg`, say. Reinstall the driver."
)
_DAMAGE_REMEDY = (
    "Turn off ACS on the PCIe switches, or boot with iommu=pt. Until then, do not copy between "
    "these GPUs directly, and set NCCL_P2P_DISABLE=1."
)


def check_driver(machine: Topology) -> Iterator[Finding]:
    for fault in machine.faults:
        remedies = (remedy for sign, remedy in _DRIVER_REMEDIES.items() if sign in fault)
        yield Finding("driver", "fault", fault, next(remedies, _OTHER_DRIVER_REMEDY))
    notes = "".join(f"; {note}" for note in machine.notes)
    if machine.devices:
        models = Counter(device.name for device in machine.devices)
        summary = ", ".join(f"{count} x {name}" for name, count in models.items())
        summary += f", driver {machine.driver_version}" if machine.driver_version else ""
        summary += f", for CUDA up to {machine.cuda_version}" if machine.cuda_version else ""
        yield Finding("driver", "ok", summary + notes)
    elif machine.hidden:
        variables = "HIP_VISIBLE_DEVICES and ROCR" if machine.vendor == "amd" else "CUDA"
        summary = f"this process sees none of the machine's {len(machine.hidden)} GPU(s){notes}"
        yield Finding("driver", "note", summary, f"Check {variables}_VISIBLE_DEVICES.")
    elif not machine.faults:
        remedy = "If the machine has a GPU, install its driver, or pass it to the container."
        yield Finding("driver", "note", f"no GPU{notes}", remedy)


def check_links(machine: Topology) -> Iterator[Finding]:
    """Links that work, but on fewer lanes than they have."""
    switched = [
        max((link.nvlinks for link in row if link.kind == "nvswitch"), default=0)
        for row in machine.links
    ]
    for device, links in zip(machine.devices, switched, strict=True):
        name, width, full = device_label(device), device.pcie_width, device.pcie_max_width
        if width and full and width < full:
            remedy = "If it stays so under load, reseat the card or move it to a wider slot."
            yield Finding("topology", "warning", f"{name} has {width} of {full} PCIe lanes", remedy)
        if 0 < links < max(switched):
            summary = f"{name} has {links} active NVLinks, and others have {max(switched)}"
            remedy = "See `nvidia-smi nvlink --status`, then reset the GPU."
            yield Finding("topology", "warning", summary, remedy)


def check_peers(machine: Topology) -> Iterator[Finding]:
    claimed = topology.peer_obstacles()
    verified = topology.peer_obstacles(verify=True)
    damage: set[str] = set()
    refusals: dict[str, list[str]] = {}
    for device, peer in itertools.product(range(len(verified)), repeat=2):
        if why := claimed[device][peer]:
            refusals.setdefault(why, []).append(f"{device}>{peer}")
        elif why := verified[device][peer]:
            damage.add(why)

    for why in sorted(damage):
        yield Finding("topology", "fault", why, _DAMAGE_REMEDY)
    for why, pairs in refusals.items():
        summary = f"copies {' '.join(pairs)} go through the host. {why}"
        remedy = "Keep a job on GPUs that `torchkeel topology` shows as peers."
        yield Finding("topology", "warning", summary, remedy)
    if not damage:
        sound = sum(why is None for row in verified for why in row)
        summary = f"a pattern arrived intact on {sound} path(s) within and between the GPUs"
        yield Finding("topology", "ok", summary if verified else "no GPU to check")

    fabric = [
        device.index for device in machine.devices if device.fabric not in ("absent", "unknown")
    ]
    for why in dict.fromkeys(
        topology.why_not_fabric(index) for index in fabric if index is not None
    ):
        if why is None:
            yield Finding("fabric", "ok", "memory was allocated, exported and imported")
        else:
            remedy = (
                "For NVLink between machines, run nvidia-fabricmanager and nvidia-imex, and give "
            )
            yield Finding("fabric", "note", why, remedy + "the job an IMEX channel.")
