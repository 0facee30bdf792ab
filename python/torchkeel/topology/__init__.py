"""Which GPUs can reach each other, and by what. See docs/reference/topology.md."""

from ._machine import Clique, Device, Link, Topology, discover
from ._queries import (
    Transfer,
    can_access_peer,
    device_count,
    enable_peer_access,
    fabric_supported,
    measure,
    peer_obstacles,
    why_not_fabric,
    why_not_peer,
)

__all__ = [
    "Clique",
    "Device",
    "Link",
    "Topology",
    "Transfer",
    "can_access_peer",
    "device_count",
    "discover",
    "enable_peer_access",
    "fabric_supported",
    "measure",
    "peer_obstacles",
    "why_not_fabric",
    "why_not_peer",
]
