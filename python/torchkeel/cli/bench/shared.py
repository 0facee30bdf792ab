"""The options and the course that every benchmark's command has."""

import argparse
import dataclasses
import functools
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from torchkeel.bench import report
from torchkeel.bench.case import OPTIONAL_PEERS
from torchkeel.bench.harness import Harness
from torchkeel.cli import common
from torchkeel.cli.bench import tables
from torchkeel.cli.common import CommandError, Json

TIMEOUT = 300


class Option(NamedTuple):
    flag: str
    meaning: str
    kind: Callable[[str], object] | Sequence[str] = common.positive_int  # Or its choices.
    form: str = "N"
    many: bool = False
    field: str | None = None  # Of the family's settings, if it is not named as the flag is.


class Family(NamedTuple):
    options: Sequence[Option]
    references: Mapping[str, Any]  # By device, the settings that the options change.
    measure: Callable[[Harness, Any], Json]  # Gives the family's own part of the report.
    heading: str  # A format for the report and its settings.
    try_gpu: Callable[[], None] = common.try_attention


_OPTIONS = (
    Option("--no-peers", "check and time only torchkeel", bool),
    Option("--without", "leave out these installed peers", list(OPTIONAL_PEERS), many=True),
    Option("--timeout", f"give up on a case after this long (default: {TIMEOUT})", form="SECONDS"),
    Option("--time-limit", "stop after this long, and report what is measured", form="SECONDS"),
)


def add_arguments(
    parser: argparse.ArgumentParser, options: Iterable[Option], references: Mapping[str, Any]
) -> None:
    common.add_common_arguments(parser)
    for flag, text, kind, form, many, field in (*_OPTIONS, *options):
        field = field or flag.lstrip("-").replace("-", "_")
        keywords: Json = {"dest": field} if flag.startswith("-") else {"nargs": "?"}
        keywords |= {"nargs": "+", "action": "extend"} if many else {}
        if kind is bool:
            keywords["action"] = "store_true"
        elif callable(kind):
            keywords |= {"type": kind, "metavar": form}
            text += _defaults([getattr(each, field, None) for each in references.values()])
        else:
            keywords |= {"choices": kind, "metavar": "NAME"}
            text += f", of: {', '.join(kind)}"
        parser.add_argument(flag, help=text, **keywords)


def _defaults(values: list[Any]) -> str:
    texts = [" ".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in values if x]
    if len(set(texts)) > 1:
        return f" (default: {texts[0]} on a GPU, {texts[1]} on the CPU)"
    return f" (default: {texts[0]})" if texts else ""


def folder(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {path}")
    return path


def require_on_cpu(option: str, names: Iterable[str], on_cpu: Sequence[str]) -> None:
    if others := " ".join(name for name in names if name not in on_cpu):
        raise CommandError(f"{option} {others} needs a GPU. The CPU has {', '.join(on_cpu)}")


def run_family(family: Family, arguments: argparse.Namespace) -> int:
    if arguments.part or arguments.pictures:
        raise CommandError(f"--part and --pictures do not go with `bench {arguments.family}`")
    with start(arguments, family.try_gpu) as harness:
        began, reference = time.monotonic(), family.references[harness.device]
        given = {k: x for k, x in vars(arguments).items() if x and hasattr(reference, k)}
        given = {k: tuple(dict.fromkeys(x)) if isinstance(x, list) else x for k, x in given.items()}
        given |= {"device": harness.device, "peers": harness.peers}
        settings = dataclasses.replace(reference, **given)
        measured = {
            **report.environment(harness.device),
            "settings": {name: _plain(value) for name, value in vars(settings).items()},
            **family.measure(harness, settings),
            "problems": list(report.lines("problem", harness.results, harness.probes)),
        }
    render = functools.partial(tables.render, family.heading, harness)
    common.emit({**measured, "seconds": time.monotonic() - began}, arguments, render)
    return 1 if measured["problems"] else 0


def start(
    arguments: argparse.Namespace, try_gpu: Callable[[], None] = common.try_attention
) -> Harness:
    device, _ = common.choose_device(arguments.device, try_gpu)
    console, began = common.make_console(stderr=True), time.monotonic()

    def log(line: str) -> None:
        console.print(f"{time.monotonic() - began:4.0f} s  {line}")

    limits = arguments.timeout or TIMEOUT, began + (arguments.time_limit or math.inf)
    return Harness(device, log, *limits, not arguments.no_peers, arguments.without or ())


def _plain(value: object) -> object:
    if isinstance(value, tuple | int | str | None):
        return value
    return str(value) if isinstance(value, Path) else str(value).removeprefix("torch.")
