"""What the commands share: options, the choice of a device, and the forms of a report."""

import argparse
import json
import math
import os
import sys
from collections.abc import Callable, Container, Iterable
from pathlib import Path
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Column, Table

from torchkeel import _native
from torchkeel.demo import corpus
from torchkeel.doctor._backend import attention_backend

Json = dict[str, Any]

# Rich squeezes output into 80 columns when there is no terminal to measure.
LOG_WIDTH = 120


class CommandError(Exception):
    """A mistake of the user's, shown without a traceback."""


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def add_common_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        choices=["auto", "cuda", "cpu"],
        default="auto",
        help="auto, the default, is the GPU if torchkeel can use it",
    )
    add_report_arguments(parser)


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument(
        "--output", type=writable_path, metavar="FILE", help="also write the JSON to this file"
    )


def add_encoding_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--encoding",
        type=_text_encoding,
        help="of files with no byte order mark (default: UTF-8, else Windows-1252)",
    )


def read_text(path: Path, encoding: str | None) -> corpus.Corpus:
    try:
        return corpus.read(path, encoding)
    except corpus.TextError as error:
        raise CommandError(error) from error


def add_subcommand(
    commands: "argparse._SubParsersAction[argparse.ArgumentParser]",
    name: str,
    summary: str,
    run: Callable[[argparse.Namespace], int],
) -> argparse.ArgumentParser:
    # A default would overwrite an option that was given before the name.
    parser = commands.add_parser(
        name, help=summary, description=summary, argument_default=argparse.SUPPRESS
    )
    parser.set_defaults(run=run)
    add_report_arguments(parser)
    return parser


def try_attention() -> None:
    if not _native.build_info().with_cuda:
        raise RuntimeError("torchkeel was built without CUDA")
    attention_backend("cuda")


def choose_device(
    requested: str, try_gpu: Callable[[], None] = try_attention
) -> tuple[str, str | None]:
    """The device, and why it is the CPU if that was not asked for, which it also prints.

    `try_gpu` raises the reason.
    """
    if requested == "cpu":
        return "cpu", None
    reason = _why_no_gpu(try_gpu)
    if reason is None:
        return "cuda", None
    if requested == "cuda":
        raise CommandError(f"cannot use --device cuda: {reason}")
    make_console(stderr=True).print(f"Using the CPU: {reason}.")
    return "cpu", reason


def make_console(*, stderr: bool = False) -> Console:
    """It prints strings as they are, since paths and errors may look like markup."""
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else LOG_WIDTH
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def make_table(
    headings: Iterable[str], *, figures: Container[str] = (), compact: bool = False
) -> Table:
    """The columns whose headings are among `figures` are aligned on the right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=compact)
    for heading in headings:
        table.add_column(
            heading, justify="right" if heading in figures else "left", overflow="fold"
        )
    return table


def make_list(*first_columns: Column) -> Table:
    """No headings, and rows that end with a subject and its text."""
    subject, text = Column(style="bold", no_wrap=True), Column(overflow="fold")
    return Table.grid(*first_columns, subject, text, padding=(0, 2))


def emit(
    report: Json, arguments: argparse.Namespace, render: Callable[[Json, Console], None]
) -> None:
    if arguments.output is not None:
        arguments.output.write_text(to_json(report))
    if arguments.json:
        print(to_json(report), end="")
    else:
        render(report, make_console())


def to_json(report: Json) -> str:
    return json.dumps(_without_nan(report), indent=2) + "\n"


def _without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def user_path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def writable_path(text: str) -> Path:
    """Checked first, so that a long run is not lost at its end."""
    path = Path(text).expanduser()
    if not os.path.isdir(path.parent):
        raise argparse.ArgumentTypeError(f"there is no folder {path.parent}")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else path.parent, os.W_OK):
        raise argparse.ArgumentTypeError(f"cannot write a file at {path}")
    return path


def _text_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, UnicodeError):
        raise argparse.ArgumentTypeError(f"there is no text encoding {name!r}") from None
    return name


def _why_no_gpu(try_gpu: Callable[[], None]) -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    try:
        try_gpu()
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None
