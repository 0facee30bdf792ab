"""The README's table of ratios, and its chart of the cases behind them."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

import markdown_text
from markdown_text import TIMES, Missing, need

# Mid tones on no background, which read on a white page and on a dark one.
INK, ACCENT = "#768390", "#1f8fdc"


class Line(NamedTuple):
    workload: str
    peer: str
    ratios: Callable  # Of each case, from the reports.


def _attention(suite, phase="total"):
    return lambda reports: [need(row["speedup"])[phase] for row in reports.suite(suite)["rows"]]


def _sparse(peer):
    return lambda reports: [row["speedup"][peer] for row in reports.sparse_group("batches")["rows"]]


def _jpeg(reports):
    return [reports.jpeg_row("photos")["speedup"].get("torchvision_gpu")]


def _rnn(row):
    return lambda reports: reports.rnn_comparisons(row)[0]["ratios"].values()


LINES = (
    Line("Plain and causal attention, forward", "cuDNN", _attention("cudnn-shapes", "forward")),
    Line("Plain and causal attention, backward", "cuDNN", _attention("cudnn-shapes", "backward")),
    Line("16 modifications with block masks", "compiled FlexAttention", _attention("flex")),
    Line("8 masks written as a score_mod", "compiled FlexAttention", _attention("score-form")),
    Line("Sparse FP8 products", "cuSPARSELt", _sparse("cusparselt")),
    Line("Sparse FP8 products", "dense FP8", _sparse("fp8_fast")),
    Line("SparseLinear, fast accumulation", "bfloat16 nn.Linear", _sparse("linear")),
    Line("256 JPEG photographs", "torchvision on the GPU", _jpeg),
    Line("LSTM and GRU with resets", "cuDNN without resets", _rnn("cudnn")),
    Line("LSTM and GRU with resets", "a loop over steps", _rnn("loop")),
)


def measured(reports):
    """The ratios of each line that the run has in full."""
    found = {}
    for line in LINES:
        try:
            found[line] = [need(ratio) for ratio in line.ratios(reports)]
        except Missing:
            continue
    return found


def table(reports, old, kept):
    """A line that the run lacks stays as it is in `old`, and is added to `kept`."""
    found, rows = measured(reports), [markdown_text.table(["", "against", "ratio"], [])]
    for line in LINES:
        start = markdown_text.row(line[:2])
        if line in found:
            rows.append(f"{start} {_mean_text(found[line])} |")
        elif earlier := [row for row in old.splitlines() if row.startswith(start)]:
            rows += earlier
            kept.append(f"the README's ratio against {line.peer} ({line.workload})")
    return "\n".join(rows)


def _mean_text(ratios):
    mean = statistics.geometric_mean(ratios)
    return markdown_text.ratio(mean, 2 if mean < 10 else 1)


def draw(found, hardware, file):
    import matplotlib
    from matplotlib.figure import Figure

    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": "torchkeel",  # The same figures then give the same file.
        "font.sans-serif": ["DejaVu Sans", "Verdana", "Helvetica", "Arial"],
        "font.size": 9.5,
        **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    }
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(8, 0.7 + 0.38 * len(found)), layout="constrained")
        axes = figure.add_subplot(xscale="log", frame_on=False)
        for y, ratios in enumerate(found.values()):
            axes.barh(y, statistics.geometric_mean(ratios) - 1, 0.6, 1, color=ACCENT, alpha=0.45)
            axes.plot(ratios, [y] * len(ratios), "o", markersize=3, markeredgewidth=0, color=ACCENT)
            beside = axes.get_yaxis_transform()
            axes.text(1.01, y, _mean_text(ratios), transform=beside, va="center", weight="bold")
        every = [1, *(ratio for ratios in found.values() for ratio in ratios)]
        ticks = [2.0**power for power in range(-3, 9)]
        axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
        axes.set_yticks(range(len(found)), [f"{x.workload}\nagainst {x.peer}" for x in found])
        axes.set(xlim=(min(every) / 1.1, max(every) * 1.1), ylim=(len(found) - 0.5, -0.6))
        axes.set_xlabel(
            f"Speed-up on one {hardware}\nA dot is a case, and a bar their geometric mean"
        )
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.grid(axis="x", color=INK, alpha=0.25)
        axes.axvline(1, color=INK, linewidth=1)
        no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(file, transparent=True, metadata=no_metadata)
