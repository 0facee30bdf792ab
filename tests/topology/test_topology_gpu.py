"""Every command on real GPUs, against nvidia-smi and torch. A failure shows what was printed."""

import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
import torch
from fake_machines import command
from processes import run_python

from torchkeel import topology
from torchkeel.topology._labels import cpu_ranges, link_label

pytestmark = pytest.mark.gpu

# One import of torch. Each child predicts the devices, and then starts CUDA to see.
FORK_AFTER_DISCOVER = """
import os, sys, torch, torchkeel
from torchkeel.topology import discover

uuid = discover().devices[0].uuid
torchkeel.env.snapshot()
assert not torch.cuda.is_initialized()
failures = 0
for visible in "0", uuid, uuid[:12], "", "-1", "0,-1,1", "99", "GPU-z", "NoDevFiles":
    if os.fork() == 0:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible
        predicted, real = discover(), discover(start_driver=True)
        print(repr(visible), len(predicted.devices), len(real.devices), real.faults, flush=True)
        works = visible != uuid or torch.ones(2, device="cuda").sum().item() == 2
        os._exit(0 if works and predicted == real else 1)
    failures += os.wait()[1] != 0
sys.exit(failures)
"""


def nvidia_smi(*arguments):
    out = subprocess.run(["nvidia-smi", *arguments], capture_output=True, text=True).stdout
    print(out)
    return re.sub(r"\x1b\[\d*m", "", out)


def shown(*arguments):
    status, out = command(*arguments)
    print(out)
    assert status == 0
    return out


@pytest.fixture
def machine():
    found = topology.discover(start_driver=True)
    print(found)
    return found


def test_devices_agree_with_nvidia_smi(machine):
    fields = "uuid,name,pci.bus_id,memory.total,compute_cap,driver_version,pcie.link.gen.max"
    fields += ",pcie.link.width.current,pcie.link.width.max"
    listed = nvidia_smi(f"--query-gpu={fields}", "--format=csv,noheader,nounits").splitlines()
    theirs = {line.split(", ")[0]: line.split(", ")[1:] for line in listed}
    assert len(machine.devices) + len(machine.hidden) == len(theirs)
    assert (machine.vendor, machine.faults) == ("nvidia", [])
    assert re.search(rf"CUDA.* Version: {machine.cuda_version}", nvidia_smi())
    for device in machine.devices:
        name, address, memory, capability, driver, *pcie = theirs[device.uuid]
        assert (device.name, machine.driver_version) == (name, driver)
        assert address.lower().endswith(device.pci_address)
        assert abs(device.memory_bytes / 2**20 - int(memory)) < 1
        assert device.architecture == "sm_" + capability.replace(".", "")
        ours = [device.pcie_generation, device.pcie_width, device.pcie_max_width]
        assert all(
            not text.isdecimal() or int(text) == n for text, n in zip(pcie, ours, strict=True)
        )


def test_indices_agree_with_torch(machine):
    assert len(machine.devices) == topology.device_count() == torch.cuda.device_count()
    for index, device in enumerate(machine.devices):
        assert device.index == index
        assert device.uuid[4:] == str(torch.cuda.get_device_properties(index).uuid)


def test_links_and_affinity_agree_with_nvidia_smi(machine):
    uuids = nvidia_smi("--query-gpu=uuid", "--format=csv,noheader").split()
    table = [line.split() for line in nvidia_smi("topo", "-m").splitlines()]
    rows = {row[0]: row[1:] for row in table[1:] if row}
    if "GPU0" not in rows:
        pytest.skip("nvidia-smi cannot show this machine's topology")
    columns = sum(bool(re.fullmatch(r"(GPU|NIC)\d+", word)) for word in table[0])
    for device, links in zip(machine.devices, machine.links, strict=True):
        row = rows[f"GPU{uuids.index(device.uuid)}"]
        for peer, link in zip(machine.devices, links, strict=True):
            assert link_label(link).replace("NVS", "NV") == row[uuids.index(peer.uuid)]
        cpus, node, *_ = [*row[columns:], "N/A", "N/A"]
        assert not cpus[0].isdecimal() or cpu_ranges(device.cpus) == cpus
        assert not node.isdecimal() or device.numa_node == int(node)


def test_fabric_agrees_with_nvidia_smi(machine):
    why_not = topology.why_not_fabric(0)
    print(why_not)
    report = nvidia_smi("-q", "-i", machine.devices[0].uuid)
    state = re.search(r"^ +Fabric\n +State +: (.*)", report, re.M)[1].strip()
    ours = {"N/A": "absent", "Not Supported": "absent", "Not Started": "not started"}
    ours |= {"In Progress": "starting", "Completed": "ready"}
    if re.search(r"^ +Cluster ?UUID +: [-0]+$", report, re.M):
        ours["Completed"] = "absent"
    assert machine.devices[0].fabric == ours[state]
    assert why_not or state == "Completed"


def test_peers_agree_with_torch_and_leave_it_working(machine):
    before = torch.ones(4, device="cuda")
    for peer in range(len(machine.devices)):
        expected = peer == 0 or torch.cuda.can_device_access_peer(0, peer)
        assert topology.can_access_peer(0, peer, verify=True) is expected
    topology.enable_peer_access(0, 0)
    count = len(machine.devices)
    with pytest.raises(ValueError, match=rf"peer must be in \[0, {count}\), got {count}"):
        topology.can_access_peer(0, count)
    assert (before + 1).sum().item() == 8


def torch_bytes_per_second(source):
    destination = torch.empty_like(source, device="cuda").copy_(source)
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    for _ in range(8):
        destination.copy_(source, non_blocking=True)
    end.record()
    end.synchronize()
    return 8 * source.nbytes / start.elapsed_time(end) * 1e3


def measured_by_command(folder):
    svg, file = folder / "machine.svg", folder / "report.json"
    shown("topology", "--verify", "--measure", "--svg", svg, "--output", file)
    assert "GPU 0" in [text.text for text in ElementTree.parse(svg).findall("{*}text")]
    rows = json.loads(file.read_text())["transfers"]
    return {(row["source"], row["destination"]): row for row in rows}


@pytest.mark.alone
def test_topology_command_measures_what_torch_does(tmp_path):
    # The host's other work can only slow a copy, so each side's best counts.
    runs = [measured_by_command(tmp_path) for _ in range(5)]
    data = torch.zeros(128 << 20, dtype=torch.uint8)
    for source, tensor in (None, data.pin_memory()), (0, data.cuda()):
        theirs = max(torch_bytes_per_second(tensor) for _ in runs)
        print(f"torch, from {source}: {theirs / 1e9:.1f} GB/s")
        assert 0.5 < max(run[source, 0]["bytes_per_second"] for run in runs) / theirs < 2
        assert 1e-6 < min(run[source, 0]["latency_seconds"] for run in runs) < 1e-3


def test_doctor_runs_every_family_on_the_gpu(tmp_path):
    shown("doctor", "--output", tmp_path / "report.json")
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    right = {row["subject"] for row in findings if "on cuda:0 is right (" in row["summary"]}
    assert right == {"attention", "sparse", "image", "rnn"}


def test_env_records_the_gpus(machine, tmp_path):
    file = tmp_path / "env.json"
    assert command("env", "--output", file)[0] == 0
    gpus = json.loads(file.read_text())["gpus"]
    assert gpus["driver"] == machine.driver_version
    assert [gpu["uuid"] for gpu in gpus["devices"]] == [gpu.uuid for gpu in machine.devices]
    assert shown("env", "diff", file, file) == "Nothing changed.\n"


def test_children_forked_after_discover_see_the_predicted_devices():
    run_python("-c", FORK_AFTER_DISCOVER, CUDA_DEVICE_ORDER="PCI_BUS_ID")
