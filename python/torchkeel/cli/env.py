"""Print a JSON record of this environment, or compare two such records."""

import argparse
import json
import os
import re
from typing import Any

from rich.console import Console

from torchkeel import env
from torchkeel.cli import common
from torchkeel.cli.common import CommandError, Json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    common.add_report_arguments(parser)
    summary = "Show what changed between two saved records."
    diff = common.add_subcommand(parser.add_subparsers(title="commands"), "diff", summary, run_diff)
    diff.add_argument("before", type=os.path.expanduser, metavar="A")
    diff.add_argument("after", type=os.path.expanduser, metavar="B")


def run(arguments: argparse.Namespace) -> int:
    common.emit(env.snapshot(), arguments, lambda record, _: print(json.dumps(record, indent=2)))
    return 0


def run_diff(arguments: argparse.Namespace) -> int:
    try:
        changes = env.diff(env.load(arguments.before), env.load(arguments.after))
    except env.SnapshotError as error:
        raise CommandError(error) from error
    common.emit({"changes": [change._asdict() for change in changes]}, arguments, render_diff)
    return 0


def render_diff(report: Json, console: Console) -> None:
    if not report["changes"]:
        console.print("Nothing changed.")
        return
    table = common.make_table(["", "A", "B"])
    for change in report["changes"]:
        table.add_row(change["key"], _shown(change["before"]), _shown(change["after"]))
    console.print(table)


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{key} {_shown(item)}" for key, item in value.items())
    # Other text is quoted, so that a stray space shows and any terminal can print it.
    if isinstance(value, str) and re.fullmatch(r"[!-~]+( [!-~]+)*", value):
        return value
    return "-" if value is None else json.dumps(value)
