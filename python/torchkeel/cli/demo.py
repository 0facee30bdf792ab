"""Train a small language model on real text, with torchkeel's attention and with PyTorch's."""

import argparse
import dataclasses
import itertools
import math
import statistics

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table

from torchkeel.cli import common
from torchkeel.cli.common import Json
from torchkeel.demo import corpus, training

CURVE_ROWS = 10
CURVE_WIDTH = 30
NOTES_SHOWN = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument(
        "--text",
        type=common.user_path,
        metavar="PATH",
        help="a text file, or a folder of them (default: Python's library and reference)",
    )
    common.add_encoding_argument(parser)
    on_gpu, on_cpu = (training.RECIPES[device].steps for device in ("cuda", "cpu"))
    parser.add_argument(
        "--steps",
        type=common.positive_int,
        metavar="N",
        help=f"default: {on_gpu} on a GPU, {on_cpu} on the CPU",
    )
    parser.add_argument("--seed", type=int, default=0, help="of the weights and the text's order")
    common.add_common_arguments(parser)


def run(arguments: argparse.Namespace) -> int:
    console = common.make_console(stderr=True)
    path = arguments.text
    text = common.read_text(path, arguments.encoding) if path else corpus.python_library()
    device, why_cpu = common.choose_device(arguments.device)
    recipe = training.RECIPES[device]
    recipe = dataclasses.replace(
        recipe, steps=arguments.steps or recipe.steps, seed=arguments.seed % 2**64
    )
    for note in text.notes[:NOTES_SHOWN]:
        console.print(note)
    if len(text.notes) > NOTES_SHOWN:
        console.print(f"The JSON report has {len(text.notes) - NOTES_SHOWN} more notes like these.")

    columns = (TextColumn("Training"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # With no terminal to redraw a bar in, progress is a line now and then.
    bar = Progress(
        *columns, TextColumn("{task.description}"), console=console, disable=not console.is_terminal
    )
    task = bar.add_task("", total=recipe.steps)

    def on_step(ours: float, plain: float) -> None:
        losses = f"loss {ours:.3f} (PyTorch {plain:.3f})"
        bar.update(task, advance=1, description=losses)
        step = int(bar.tasks[0].completed)
        if bar.disable and step % max(1, recipe.steps // 4) == 0:
            console.print(f"Step {step} of {recipe.steps}: {losses}")

    with bar:
        report = training.compare(text, recipe, on_step)
    common.emit({**report, "why_cpu": why_cpu}, arguments, render)
    return 0 if math.isfinite(report["largest_loss_difference"]) else 1


def render(report: Json, console: Console) -> None:
    recipe, ours, plain = report["recipe"], report["torchkeel"], report["pytorch"]
    console.print(_loss_table(ours["losses"], plain["losses"]))
    facts = {
        "Text": "{source}: {bytes:,} bytes in {documents:,} document(s)".format(**report["text"]),
        "Model": f"{report['parameters'] / 1e6:.1f}M parameters, {recipe['batch']} sequences of "
        f"{recipe['length']} bytes a step",
        "Attention": "document-causal with ALiBi, {heads} heads on {key_heads} key heads, "
        "dimension {head_dim}".format(**recipe["shape"]),
        "Back end": f"{report['backend']}, {recipe['dtype']}",
        "Tokens a second": f"{ours['tokens_per_second']:,.0f} "
        f"(PyTorch attention: {plain['tokens_per_second']:,.0f})",
        "Difference": f"at most {report['largest_loss_difference']:.1e} in the loss, and "
        f"{report['largest_logit_difference']:.1e} in a logit on equal weights",
    }
    table = common.make_list()
    for fact in facts.items():
        table.add_row(*fact)
    console.print(table)


def _loss_table(ours: list[float], plain: list[float]) -> Table:
    """The first step, and then means over runs of steps, since batches differ in difficulty."""
    figures = "steps", "torchkeel loss", "PyTorch loss"
    table = common.make_table([*figures, ""], figures=figures)
    highest = max(filter(math.isfinite, ours), default=1.0)
    edges = sorted({1, *(len(ours) * row // CURVE_ROWS for row in range(CURVE_ROWS + 1))})
    for start, end in itertools.pairwise(edges):
        loss, plain_loss = (statistics.fmean(losses[start:end]) for losses in (ours, plain))
        steps = f"{start + 1}-{end}" if end > start + 1 else str(end)
        curve = "#" * round(CURVE_WIDTH * loss / highest) if math.isfinite(loss) else ""
        table.add_row(steps, f"{loss:.4f}", f"{plain_loss:.4f}", curve)
    return table
