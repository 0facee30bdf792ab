"""The Python functions and the commands, on the doubles of the drivers."""

import json
import os
import re
from xml.etree import ElementTree

import numpy
import pytest
import torch
from fake_machines import command, on_machine

from torchkeel import env, topology

pytestmark = pytest.mark.any_torch


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]


def doctor_with_cpu_torch():
    """torch itself cannot run on the doubles."""
    torch.version.cuda = None
    torch.cuda.is_available = lambda: False
    status, out = command("doctor", "--json")
    return status, json.loads(out)["findings"]


def problems(findings, status):
    subjects = ("driver", "topology", "fabric")
    return [
        f"{finding['summary']} -> {finding['remedy']}"
        for finding in findings
        if finding["status"] == status and finding["subject"] in subjects
    ]


def test_discover_gives_every_fact_of_a_device():
    machine = on_machine("two_sockets", topology.discover)
    assert machine.devices[5] == topology.Device(
        index=5,
        name="NVIDIA L40S",
        uuid="GPU-a5000000-0000-0000-0000-0000000000ff",
        pci_address="0000:b1:00.0",
        architecture="sm_89",
        is_mig=False,
        memory_bytes=48 << 30,
        numa_node=1,
        cpus=list(range(64, 96)),
        pcie_generation=4,
        pcie_width=8,
        pcie_max_width=16,
        fabric="absent",
    )
    kinds = "self pcie_switch pcie_switches host_bridge host_bridges across_sockets"
    assert [link.kind for link in machine.links[0]] == kinds.split()


def count_in_child_forked_after_looking():
    assert len(topology.discover().devices) == len(env.snapshot()["gpus"]["devices"]) == 8
    if os.fork() == 0:
        os._exit(topology.device_count())
    return os.waitstatus_to_exitcode(os.wait()[1])


def test_child_can_start_cuda_after_discover_and_snapshot():
    assert on_machine("nvswitch", count_in_child_forked_after_looking) == 8


def ask_about_a_fabric():
    assert topology.can_access_peer(numpy.int64(0), torch.device("cuda", 1), verify=True) is True
    assert topology.can_access_peer("cuda:3", 3) is True
    assert topology.can_access_peer(0, 2) is False
    assert topology.fabric_supported(0) is False
    topology.enable_peer_access(0, 1)
    topology.enable_peer_access(0, 1)
    with pytest.raises(RuntimeError, match="GPU 0 cannot access GPU 2: CUDA offers no peer access"):
        topology.enable_peer_access(0, 2)
    for index in 4, -1, 2**40, 2**70:
        with pytest.raises(ValueError, match=rf"peer must be in \[0, 4\), got {index}$"):
            topology.can_access_peer(0, index)
    return topology.why_not_peer(0, 1), topology.why_not_fabric(0), topology.discover().cliques


def test_queries_take_indices_and_devices_and_explain_a_no():
    why_not_peer, why_not_fabric, cliques = on_machine("fabric", ask_about_a_fabric)
    assert why_not_peer is None
    assert "IMEX channel" in why_not_fabric
    assert [(clique.id, clique.devices) for clique in cliques] == [(7, [0, 1]), (9, [2, 3])]


def test_matrix_follows_the_visible_devices():
    status, out = on_machine(
        "two_sockets", command, "topology", changes="visible 5 1 0", CUDA_VISIBLE_DEVICES="5,1,0"
    )
    assert status == 0
    assert {
        "GPU 0 NVIDIA L40S 49152 MiB 0000:b1:00.0 gen 4 x8 of x16 1 64-95 absent",
        "GPU 1 SYS X PIX",
        "GPU 1 no (1) yes yes",
        "(1) CUDA offers no peer access: the PCIe path between them does not carry peer traffic",
        "Hidden from this process: NVIDIA L40S at 0000:1e:00.0",
    } <= set(rows(out))


def test_verify_fails_on_damaged_copies():
    status, out = on_machine(
        "bridged", command, "topology", "--verify", changes="has a_flipped_bit"
    )
    assert status == 1
    assert "Fault: a copy from GPU 2 to GPU 1 was damaged" in out


def test_measure_covers_the_host_and_marks_staged_copies(tmp_path):
    file = tmp_path / "report.json"
    status, out = on_machine("bridged", command, "topology", "--measure", "--output", file)
    assert status == 0
    transfers = json.loads(file.read_text())["transfers"]
    staged = {(row["source"], row["destination"]): row["through_host"] for row in transfers}
    assert (staged[None, 0], staged[0, None], staged[1, 2], staged[0, 1]) == (0, 0, 0, 1)
    assert sum(bool(re.fullmatch(r"GPU 1 \S+\d \S+\* \S+\d \S+\d", row)) for row in rows(out)) == 2


def test_measure_on_a_full_gpu_still_shows_the_machine():
    status, out = on_machine("bridged", command, "topology", "--measure", changes="has full_memory")
    assert status == 1
    assert "GPU 1 PHB X NV4" in rows(out)
    assert "Fault: measure: could not allocate" in out


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("nvswitch", {"PCIe switch": 4, "NVSwitch, at least 12 NVLinks from each GPU": 1}),
        ("fabric", {"clique 9": 2, "NVSwitch, at least 18 NVLinks from each GPU": 2}),
        ("xgmi", {"XGMI": 2, "NUMA node 1": 1, "CPUs 64-127": 1, "GPU 3": 1}),
        ("mig", {"0000:18:00.0": 3, "PCIe switch": 0}),
    ],
)
def test_svg_draws_the_machine(tmp_path, name, expected):
    file = tmp_path / "machine.svg"
    assert on_machine(name, command, "topology", "--svg", file)[0] == 0
    words = [element.text for element in ElementTree.parse(file).findall("{*}text")]
    assert {word: words.count(word) for word in expected} == expected


def test_doctor_finds_damaged_copies_narrow_links_and_missing_peers():
    status, findings = on_machine(
        "two_sockets", doctor_with_cpu_torch, changes="has a_flipped_bit visible 0 1 5"
    )
    assert status == 1
    [fault] = problems(findings, "fault")
    assert re.search("GPU 1 to GPU 0 was damaged.* -> Turn off ACS", fault)
    narrow, apart = problems(findings, "warning")
    assert narrow.startswith("GPU 2 has 8 of 16 PCIe lanes")
    assert apart.startswith("copies 0>2 1>2 2>0 2>1 go through the host")


@pytest.mark.parametrize(
    ("name", "changes", "status", "pattern"),
    [
        ("nvswitch", "has no_fabric_manager", "fault", "NOT_READY.* -> Start nvidia-fabricmanager"),
        ("nvswitch", "has mismatched_driver visible 0", "fault", "version mismatch -> .*Reboot"),
        ("nvswitch", "has a_link_down visible 0 1 2", "warning", "GPU 0 has 11 active NVLinks"),
        ("nvswitch", "has full_memory", "warning", "not checked.*OUT_OF_MEMORY"),
        ("fabric", "visible 0 1", "note", "needs an IMEX channel"),
        ("fabric", "has imex_channel visible 0 1", "ok", "exported and imported"),
    ],
)
def test_doctor_names_the_trouble_and_fails_only_for_a_fault(name, changes, status, pattern):
    exit_status, findings = on_machine(name, doctor_with_cpu_torch, changes=changes)
    assert re.search(pattern, "\n".join(problems(findings, status)))
    assert exit_status == (status == "fault")
