"""Make a language model 2:4 sparse: prune it, recover its accuracy, and save it."""

import argparse
import contextlib
import importlib.util
import logging
import math
from collections.abc import Iterator

from rich.console import Console

from torchkeel.cli import common
from torchkeel.cli.common import CommandError, Json
from torchkeel.cli.prune.recipe import RECIPES
from torchkeel.sparse._progress import watched_console


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def defaults(field: str) -> str:
        on_gpu, on_cpu = (getattr(RECIPES[device], field) for device in ("cuda", "cpu"))
        return f"(default: {on_gpu} on a GPU, {on_cpu} on the CPU)"

    parser.set_defaults(run=run)
    add = parser.add_argument
    add("model", metavar="MODEL", help="a causal language model: a folder, or a name on the Hub")
    add("out", metavar="OUT", type=common.user_path, help="a new folder for the sparse model")
    add(
        "--text",
        type=common.user_path,
        metavar="PATH",
        help="typical text to learn from, a file or a folder (default: the model writes it all)",
    )
    add(
        "--evaluate",
        type=common.user_path,
        nargs="+",
        action="extend",
        default=[],
        metavar="PATH",
        help="further texts to measure the perplexity on",
    )
    common.add_encoding_argument(parser)
    add("--tokens", type=common.positive_int, help=f"to learn from {defaults('tokens')}")
    add("--length", type=common.positive_int, help=f"tokens in a sequence {defaults('length')}")
    add(
        "--written",
        type=_share,
        metavar="SHARE",
        help="the least share of the tokens that the model writes itself (default: 0.75)",
    )
    add(
        "--steps",
        type=_count,
        help=f"for each block, or else passes over the tokens {defaults('passes')}",
    )
    add(
        "--distill-steps",
        type=_count,
        help="for the whole model (default: one pass on a GPU, half on the CPU, at most --steps)",
    )
    add("--seed", type=_count, help="of the text that the model writes (default: 0)")
    common.add_common_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    if importlib.util.find_spec("transformers") is None:
        raise CommandError("this command needs transformers: pip install transformers")
    from torchkeel.cli.prune.job import prune

    with _progress_in_lines():
        report = prune(arguments)
    common.emit(report, arguments, render)
    return 0 if all(math.isfinite(text["recovered"]) for text in report["perplexity"]) else 1


def render(report: Json, console: Console) -> None:
    stages = ["dense", "pruned", "recovered"]
    table = common.make_table(["", *stages, "of dense"], figures=[*stages, "of dense"])
    for text in report["perplexity"]:
        cells = (f"{text[stage]:.2f}" for stage in stages)
        ratio = text["recovered"] / text["dense"]
        table.add_row(f"Perplexity on {text['text']}", *cells, f"{ratio:.2f}x")
    before, after = report["bytes"]["dense"], report["bytes"]["sparse"]
    table.add_row(
        "Size, MB", f"{before / 1e6:.1f}", "", f"{after / 1e6:.1f}", f"{after / before:.2f}x"
    )
    console.print(table)
    console.print(f"The sparse model is in {report['out']}.", soft_wrap=True)


@contextlib.contextmanager
def _progress_in_lines() -> Iterator[None]:
    """With no terminal to draw bars in, the library's log stands in for them."""
    logger, handler = logging.getLogger("torchkeel.sparse"), logging.StreamHandler()
    with contextlib.ExitStack() as undo:
        if watched_console() is None:
            undo.callback(logger.setLevel, logger.level)
            undo.callback(logger.removeHandler, handler)
            logger.setLevel(logging.INFO)
            logger.addHandler(handler)
        yield


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be an integer of 0 or more, got {text!r}")
    return int(text)


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number from 0 to 1, got {text!r}")
