"""Check the installation and the GPUs, and say how to mend what is wrong."""

import argparse

from rich.console import Console
from rich.table import Column
from rich.text import Text

from torchkeel import doctor
from torchkeel.cli import common
from torchkeel.cli.common import Json

_COLOURS = {"ok": "green", "note": "cyan", "warning": "yellow", "fault": "bold red"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    common.add_report_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    findings = doctor.examine()
    statuses = [finding.status for finding in findings]
    report = {
        "faults": statuses.count("fault"),
        "warnings": statuses.count("warning"),
        "findings": [finding._asdict() for finding in findings],
    }
    common.emit(report, arguments, render)
    return 1 if report["faults"] else 0


def render(report: Json, console: Console) -> None:
    table = common.make_list(Column(no_wrap=True))
    for finding in report["findings"]:
        status = Text(finding["status"], _COLOURS[finding["status"]])
        table.add_row(status, finding["subject"], finding["summary"])
        if finding["remedy"]:
            table.add_row("", "", f"-> {finding['remedy']}")
    console.print(table)
    console.print("\n{faults} fault(s), {warnings} warning(s)".format(**report))
