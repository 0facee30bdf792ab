"""What holds on any machine, and on one with no driver."""

import json
from xml.etree import ElementTree

import pytest
import torch
from fake_machines import command

from torchkeel import topology
from torchkeel.topology._labels import cpu_ranges


@pytest.fixture
def no_gpu():
    machine = topology.discover(start_driver=True)
    if machine.devices or machine.hidden or machine.faults:
        pytest.skip("this machine has a GPU")


def test_without_a_driver_there_are_no_devices_and_a_reason(no_gpu):
    machine = topology.discover()
    assert (machine.vendor, machine.devices, machine.links) == (None, [], [])
    assert machine.notes
    assert (topology.device_count(), topology.peer_obstacles(), topology.measure()) == (0, [], [])
    with pytest.raises(
        ValueError, match=r"fabric_supported: device must be in \[0, 0\), got 0: \w"
    ):
        topology.fabric_supported(0)


def test_without_a_driver_every_option_works(no_gpu, tmp_path):
    svg, report = tmp_path / "machine.svg", tmp_path / "report.json"
    status, out = command("topology", "--verify", "--measure", "--svg", svg, "--output", report)
    assert status == 0
    assert out.startswith("There is no GPU")
    assert ElementTree.parse(svg).findtext("{*}text") == "No GPU"
    assert json.loads(report.read_text())["devices"] == []


@pytest.mark.parametrize(
    ("device", "error", "message"),
    [
        (1000, ValueError, r"be in \[0, \d+\), got 1000"),
        ("cuda:256", ValueError, r"be in \[0, \d+\), got 256"),
        ("cuda", ValueError, "be a GPU such as 'cuda:0', got 'cuda'"),
        (torch.device("cpu"), ValueError, "be a GPU such as 'cuda:0', got 'cpu'"),
        (0.0, TypeError, "be an index or a device, got 0.0"),
        (True, TypeError, "be an index or a device, got True"),
        (None, TypeError, "be an index or a device, got None"),
    ],
)
def test_wrong_device_is_explained(device, error, message):
    with pytest.raises(error, match=f"enable_peer_access: device must {message}"):
        topology.enable_peer_access(device, 0)


def test_cpus_are_written_as_ranges():
    assert cpu_ranges([0, 1, 2, 5, 48, 49]) == "0-2,5,48-49"
