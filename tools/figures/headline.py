"""The README's table of ratios, and its chart of the cases behind them."""

import statistics
from typing import NamedTuple

import markdown_text
import peers
from markdown_text import TIMES, Missing, listed, need

# Mid tones on no background, which read on a white page and on a dark one.
INK, ACCENT = "#768390", "#1f8fdc"


# They join in only where they are installed, so the table says which did not.
OPTIONAL_PEERS = "FA4", "flex FLASH", "torchao", "nvimagecodec", "TorchRL tf32"


class Contest(NamedTuple):
    ratios: list  # Of each case, against the fastest peer that ran it.
    peers: list


def _contest(cases, measure):
    """Each case is our entry and the peers'. A wrong peer counts only if none was right."""

    def ratio(ours, field):
        ran = [(bool(x["problem"]), x[measure]) for x in field.values() if x.get(measure)]
        return need(min(ran, default=None))[1] / need(ours.get(measure))

    fields = [field for _, field in cases]
    return Contest([ratio(*case) for case in cases], peers.that_ran(fields, measure))


def _attention(name, measure="milliseconds"):
    def summed(entry):
        parts = entry.get("forward_ms"), entry.get("backward_ms")
        return {**entry, "milliseconds": sum(parts) if all(parts) else None}

    def contest(reports):
        suite = reports.suite(name)
        fields = [(row["ours"], peers.of_attention_row(suite, row)) for row in suite["rows"]]
        cases = [(summed(ours), {k: summed(x) for k, x in field.items()}) for ours, field in fields]
        return _contest([case for case in cases if case[1]], measure)

    return contest


def _among(find_rows, measure, ours, *names):
    def contest(reports):
        fields = [row["contenders"] for row in find_rows(reports)]
        cases = [(x[ours], {name: x[name] for name in names if name in x}) for x in fields]
        return _contest(cases, measure)

    return contest


def _batches(reports):
    return reports.sparse_group("batches")["rows"]


def _published(reports):
    return reports.sparse_group("published")["rows"]


def _programs(reports):
    return reports.rnn_group("real")[0]


def _photos(reports):
    return [reports.jpeg_row("photos")]


def _layers(reports):
    return reports.rnn_group("layers")[0]


LINES = {
    "Plain and causal attention, forward": _attention("head-dims", "forward_ms"),
    "Plain and causal attention, backward": _attention("head-dims", "backward_ms"),
    "Head dimensions 72 to 192, forward": _attention("widths", "forward_ms"),
    "Head dimensions 72 to 192, backward": _attention("widths", "backward_ms"),
    "Attention layers of published models": _attention("real"),
    "Packed sequences, forward": _attention("packed", "forward_ms"),
    "Packed sequences, backward": _attention("packed", "backward_ms"),
    "16 modifications with block masks": _attention("flex"),
    "8 masks written as a score_mod": _attention("score-form"),
    "Sparse FP8 products": _among(
        _batches, "microseconds", "fast", "cusparselt", "torchao", "fp8_fast"
    ),
    "SparseLinear, fast accumulation": _among(_batches, "microseconds", "layer", "linear"),
    "SparseLinear on other models' layers": _among(
        _published, "microseconds", "default layer", "linear"
    ),
    "256 JPEG photographs": _among(
        _photos, "milliseconds", "gpu", "torchvision_gpu", "nvimagecodec"
    ),
    "LSTM and GRU with resets": _among(
        _layers, "milliseconds", "tf32", "cuDNN tf32", "TorchRL tf32", "loop tf32"
    ),
    "LSTM and GRU of other programs": _among(_programs, "milliseconds", "default", "torch.nn"),
}


def measured(reports):
    """The contest of each line that the runs have in full."""
    found = {}
    for line, contest in LINES.items():
        try:
            found[line] = contest(reports)
        except Missing:
            continue
    return {line: contest for line, contest in found.items() if contest.ratios}


def table(reports, old, kept):
    """A line that the runs lack stays as it is in `old`, and is added to `kept`."""
    found = measured(reports)
    rows = [markdown_text.table(["", "against", "ratio", "torchkeel is slower"], [])]
    for line in LINES:
        if contest := found.get(line):
            against = peers.the_fastest_of(contest.peers)
            cells = line, against, _mean_text(contest.ratios), _losses(contest.ratios)
            rows.append(markdown_text.row(cells))
        elif earlier := [row for row in old.splitlines() if row.startswith(f"| {line} |")]:
            rows += earlier
            kept.append(f'the README\'s line "{line}"')
    text = "\n".join(rows)
    if absent := [name for name in map(peers.name_of, OPTIONAL_PEERS) if name not in text]:
        note = f"These figures do not include {listed(absent)}, which may be faster."
        return markdown_text.join(text, markdown_text.paragraph(note))
    return text


def _losses(ratios):
    lost = [ratio for ratio in ratios if round(ratio, 2) < 1]
    if not lost:
        return "in no case"
    text = f"in {len(lost)} of {len(ratios)} cases, down to {markdown_text.ratio(min(lost))}"
    if round(statistics.geometric_mean(ratios), 2) < 1:
        return f"{markdown_text.bold('overall')}, and {text}"
    return text


def _mean_text(ratios):
    mean = statistics.geometric_mean(ratios)
    return markdown_text.ratio(mean, 2 if mean < 10 else 1)


def draw(reports, file):
    import matplotlib
    from matplotlib.figure import Figure

    found = {line: contest.ratios for line, contest in measured(reports).items()}
    cards = " or ".join(dict.fromkeys(run["hardware"] for run in reports.runs))
    style = {
        "svg.fonttype": "none",
        "svg.hashsalt": "torchkeel",  # The same figures then give the same file.
        "font.sans-serif": ["DejaVu Sans", "Verdana", "Helvetica", "Arial"],
        "font.size": 9.5,
        **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
    }
    with matplotlib.rc_context(style):
        figure = Figure(figsize=(8, 0.7 + 0.3 * len(found)), layout="constrained")
        axes = figure.add_subplot(xscale="log", frame_on=False)
        for y, ratios in enumerate(found.values()):
            axes.barh(y, statistics.geometric_mean(ratios) - 1, 0.6, 1, color=ACCENT, alpha=0.45)
            axes.plot(ratios, [y] * len(ratios), "o", markersize=3, markeredgewidth=0, color=ACCENT)
            beside = axes.get_yaxis_transform()
            axes.text(1.01, y, _mean_text(ratios), transform=beside, va="center", weight="bold")
        every = [1, *(ratio for ratios in found.values() for ratio in ratios)]
        ticks = [2.0**power for power in range(-3, 9)]
        axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
        axes.set_yticks(range(len(found)), list(found))
        axes.set(xlim=(min(every) / 1.1, max(every) * 1.1), ylim=(len(found) - 0.5, -0.6))
        axes.set_xlabel(
            f"Speed-up over the fastest peer that ran, on one {cards}\n"
            "A dot is a case, and a bar their geometric mean"
        )
        axes.minorticks_off()
        axes.tick_params(length=0)
        axes.grid(axis="x", color=INK, alpha=0.25)
        axes.axvline(1, color=INK, linewidth=1)
        no_metadata = dict.fromkeys(["Date", "Creator", "Format", "Type"])
        figure.savefig(file, transparent=True, metadata=no_metadata)
