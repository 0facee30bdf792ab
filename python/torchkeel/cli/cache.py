"""List, clear and fill the cache of compiled GPU kernels."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from rich.console import Console

from torchkeel import cache
from torchkeel.cli import common
from torchkeel.cli.common import CommandError, Json

Action = Callable[[argparse.Namespace], list[cache.Entry]]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=partial(run, _list, "entries"))
    common.add_report_arguments(parser)
    commands = parser.add_subparsers(title="commands")

    def add(name: str, action: Action, key: str, summary: str) -> argparse.ArgumentParser:
        return common.add_subcommand(commands, name, summary, partial(run, action, key))

    add("list", _list, "entries", "Check and show every entry. This is the default.")
    add("clear", _clear, "removed", "Remove the entries.").add_argument(
        "--unusable", action="store_true", default=False, help="only those that are not ready"
    )
    fill = add("fill", _fill, "added", "Compile ahead of time: by default, the common kernels.")
    fill.add_argument(
        "--family",
        action="append",
        choices=cache.FAMILIES,
        default=None,
        help="only this family's common kernels; may be repeated",
    )
    fill.add_argument(
        "--from",
        dest="source",
        type=os.path.expanduser,
        default=None,
        metavar="FOLDER",
        help="the kernels of another cache, with this machine's NVRTC and no GPU",
    )
    fill.add_argument(
        "warm_up",
        nargs=argparse.REMAINDER,
        metavar="-- COMMAND",
        help="the kernels that this command uses",
    )
    add("share", _share, "entries", "Let every user read the entries, as in a container image.")


def run(action: Action, key: str, arguments: argparse.Namespace) -> int:
    try:
        entries = action(arguments)
    except (ValueError, FileNotFoundError, PermissionError) as error:
        raise CommandError(str(error).removeprefix("torchkeel: ")) from error
    except (RuntimeError, OSError, subprocess.CalledProcessError) as error:
        print(f"torchkeel cache: {str(error).removeprefix('torchkeel: ')}", file=sys.stderr)
        return 1
    folder = cache.folder()
    report = {
        "folder": folder and str(folder),
        "bytes": sum(entry.bytes for entry in entries),
        key: [entry._asdict() for entry in entries],
    }
    common.emit(report, arguments, partial(render, key))
    return 0


def render(key: str, report: Json, console: Console) -> None:
    if report["folder"] is None:
        console.print("There is no kernel cache: this build is for the CPU, or there is no home.")
        return
    if report[key] and key != "removed":
        headings = "kernel", "for", "state", "KiB", "last used", "file"
        table = common.make_table(headings, figures=["KiB"])
        for entry in report[key]:
            names = (entry[field] or "-" for field in ("kernel", "architecture", "state"))
            used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"]))
            table.add_row(*names, f"{entry['bytes'] / 1024:,.0f}", used, entry["file"])
        console.print(table)
    folder = os.fsencode(report["folder"]).decode(errors="replace")
    count = f"{len(report[key])} kernel(s)" + ("" if key == "entries" else f" {key}")
    console.print(f"{folder}: {count}, {report['bytes'] / 2**20:.1f} MiB", soft_wrap=True)


def _list(arguments: argparse.Namespace) -> list[cache.Entry]:
    return cache.entries()


def _clear(arguments: argparse.Namespace) -> list[cache.Entry]:
    return cache.clear(unusable=arguments.unusable)


def _fill(arguments: argparse.Namespace) -> list[cache.Entry]:
    words = getattr(arguments, "warm_up", [])
    command = words[1:] if words[:1] == ["--"] else words
    if sum(map(bool, (command, arguments.family, arguments.source))) > 1:
        raise ValueError("give only one of --family, --from and a command")
    if arguments.source is not None:
        return cache.recompile(arguments.source)
    return cache.fill(command or None, families=arguments.family)


def _share(arguments: argparse.Namespace) -> list[cache.Entry]:
    cache.share()
    return cache.entries()
