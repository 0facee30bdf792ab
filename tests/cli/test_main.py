import subprocess
import sys

import pytest
import torch

import torchkeel as package

COMMANDS = [["demo"], ["bench", "attention"], ["bench", "sparse"]]
REPORTS = [["doctor"], ["topology"], ["env"], ["env", "diff"], ["cache"], ["cache", "fill"]]


def test_module_runs_as_the_command():
    command = [sys.executable, "-m", "torchkeel", "--version"]
    assert subprocess.check_output(command, text=True).strip() == package.__version__


@pytest.mark.parametrize("command", [[], ["bench"], ["prune"], *COMMANDS, *REPORTS], ids=str)
def test_every_command_has_help(torchkeel, command):
    status, out, _ = torchkeel(*command, "--help")
    assert status == 0
    assert out.startswith(" ".join(["usage: torchkeel", *command]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "required: command"),
        ("demo --steps 0", "must be a positive integer, got '0'"),
        ("demo --encoding base64", "there is no text encoding 'base64'"),
        ("demo --output no/such/report.json", "there is no folder no/such"),
        ("demo --output .", "cannot write a file at ."),
        ("bench attention --length -3", "must be a positive integer, got '-3'"),
        ("bench attention --workload casual", "invalid choice: 'casual'"),
        ("bench attention --suite cudnn --workload sine", "the workload sine needs --suite flex"),
        ("bench attention --device cpu --suite flex", "Add --no-peers"),
        ("bench sparse --shape 4096", "must be OUTxIN, such as 4096x14336, got '4096'"),
        ("bench sparse --shape 0x64", "must be OUTxIN, such as 4096x14336, got '0x64'"),
        ("bench sparse --tokens 0", "must be a positive integer, got '0'"),
        ("bench rnn --device cpu --workload rnn:1x2x3", "must be CELL:BATCHxSTEPSxHIDDEN"),
        ("bench rnn --device cpu --workload gru:1x0x3", "got 'gru:1x0x3'"),
        ("bench rnn --device cpu --row cpu memory", "--row memory needs a GPU"),
        ("bench rnn --device cpu --graphs", "--graphs needs a GPU"),
        ("bench --device cpu --part topology", "--part topology needs a GPU"),
        ("bench --pictures . jpeg", "--part and --pictures do not go with `bench jpeg`"),
        ("bench --pictures no/such", "there is no folder no/such"),
    ],
)
def test_wrong_arguments_are_explained(torchkeel, arguments, message):
    status, out, err = torchkeel(*arguments.split())
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("command", COMMANDS, ids=str)
def test_asking_for_a_missing_gpu_is_an_error(torchkeel, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    status, _, err = torchkeel(*command, "--device", "cuda")
    assert status == 2
    assert "cannot use --device cuda: PyTorch sees no GPU" in err
