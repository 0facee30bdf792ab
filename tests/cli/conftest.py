import json
from typing import NamedTuple

import pytest
import torch

from torchkeel.bench import worker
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
        self.threads = torch.get_num_threads()

    def submit(self, function, *arguments):
        self.job = function, arguments

    def result(self):
        function, arguments = self.job
        try:
            return function(*arguments)
        except Exception as error:
            raise worker.WorkerError(worker.describe(error)) from error
        finally:
            torch.set_num_threads(self.threads)

    def kill(self):
        pass

    close = kill

    @staticmethod
    def first_finished(workers):
        return next(iter(workers))


@pytest.fixture
def same_process(monkeypatch):
    monkeypatch.setattr(worker, "Worker", SameProcess)
