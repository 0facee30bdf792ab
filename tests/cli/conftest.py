import json
import os
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from torchkeel.bench import harness, worker
from torchkeel.cli import common, main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def torchkeel(capsys):
    """Runs the command in this process, which saves importing torch again."""

    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def tables_and_json(torchkeel, tmp_path):
    """What a command that must succeed prints, and the report that it saves."""

    def run(*arguments):
        saved = tmp_path / "report.json"
        status, out, _ = torchkeel(*arguments, "--output", saved)
        assert status == 0, out
        return out, json.loads(saved.read_text())

    return run


@pytest.fixture
def shown(capsys):
    """What a command's `render` prints of a report."""

    def show(render, report):
        render(report, common.make_console())
        return capsys.readouterr().out

    return show


class SameProcess(worker.Worker):
    """In a worker's place, so that it sees what a test has patched and imports nothing."""

    def __init__(self, *arguments):
        self.threads, self.process = torch.get_num_threads(), mock.Mock()
        self.cores = os.sched_getaffinity(0)

    def call(self, function, *arguments):
        try:
            return function(*arguments)
        except Exception as error:
            raise worker.WorkerError(worker.describe(error)) from error
        finally:
            torch.set_num_threads(self.threads)
            os.sched_setaffinity(0, self.cores)

    def close(self):
        pass


@pytest.fixture
def same_process(monkeypatch):
    monkeypatch.setattr(harness, "Worker", SameProcess)


@pytest.fixture
def measured(same_process):
    """The result of a benchmark's suite on the CPU."""

    def measure(suite, workers=1, **options):
        with harness.Harness("cpu", lambda line: None, **options) as bench:
            bench.measure({"suite": suite}, 1, workers)
        return bench.results["suite"]

    return measure
