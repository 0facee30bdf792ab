"""Prints what any family has measured."""

from collections.abc import Iterator, Sequence

from rich.console import Console

from torchkeel.bench.case import Comparison, Json
from torchkeel.bench.harness import Harness
from torchkeel.bench.report import STATISTICS, Result, lines
from torchkeel.cli import common

# A suite's table has those for which its entries have the figures.
_COLUMNS = {
    "ms": "{milliseconds:.4g}",
    "forward / backward": "{forward_ms:.3f} / {backward_ms:.3f}",
    "their TFLOP/s": "{forward_tflops:.0f} / {backward_tflops:.0f}",
    "TFLOP/s": "{tflops:.0f}",
    "GB/s": "{gb_per_s:,.0f}",
    "of copy": "{share_of_copy:.0%}",
    "of rated": "{share_of_rated:.0%}",
    "ms a step": "{step_ms:.2f}",
    "images a second": "{images_per_second:,.0f}",
    "equal (worst)": "{equal_images} ({worst_difference})",
    "peak bytes": "{peak_bytes:,}",
    "bytes kept": "{kept_bytes:,}",
    "error": "{share_of_tolerance:.2f}",
    "relative error": "{relative_error:.1e}",
}
_LEGEND = """A ratio is the fastest peer's figure over torchkeel's.
An error is the largest against float64, as a share of the tolerance."""
_NOTES = {"remark": ("", ""), "refused": ("REFUSED ", "yellow"), "problem": ("FAILED ", "red")}


def render(heading: str, harness: Harness, report: Json, console: Console) -> None:
    console.print("torchkeel {torchkeel}, torch {torch}, {hardware}".format(**report))
    console.print(f"{heading} Medians of {{repeats}}.".format_map(report | report["settings"]))
    for name, result in harness.results.items():
        console.print(f"\n{name}: {result.suite.title}", style="bold")
        print_table([*_figures(result)], console)
        if result.comparisons:
            print_table(_ratios(result), console)
    console.print(_LEGEND if harness.results else "")
    for key, (label, style) in _NOTES.items():
        for line in lines(key, harness.results, harness.probes):
            console.print(label + line, style=style)


def print_table(rows: Sequence[dict[str, str]], console: Console) -> None:
    """A row has its cells by their headings. A column with only empty cells is left out."""
    headings = [x for x in rows[0] if any(row.get(x) for row in rows)]
    table = common.make_table(headings, figures=headings[1:], compact=True)
    for row in rows:
        table.add_row(*(row.get(heading) for heading in headings))
    console.print(table)


def _figures(result: Result) -> Iterator[dict[str, str]]:
    for case, entries in result.rows.items():
        for index, (name, entry) in enumerate(entries.items()):
            cells = {heading: _cell(form, entry) for heading, form in _COLUMNS.items()}
            outcome = "FAILED" if entry["problem"] else "refused" if entry["refused"] else ""
            yield {"case": "" if index else case, "contender": name, **cells, "": outcome}


def _cell(form: str, entry: Json) -> str:
    try:
        return form.format_map({key: x for key, x in entry.items() if x is not None})
    except KeyError:
        return ""


def _ratios(result: Result) -> list[dict[str, str]]:
    def cells(comparison: Comparison) -> dict[str, str]:
        summary = result.summary(comparison)
        means = {x.replace("_", " "): summary[x] for x in STATISTICS if len(result.rows) > 1}
        ratios = summary["ratios"] | means
        texts = {label: "-" if x is None else f"{x:.2f}x" for label, x in ratios.items()}
        if means and summary["minimum"] and None in summary["ratios"].values():
            texts["geometric mean"] += f" of {sum(map(bool, summary['ratios'].values()))}"
        if comparison.target:
            each = f", each {comparison.least:g}x" if comparison.least else ""
            texts["target"] = f"{comparison.target:g}x{each}"
            texts["met"] = {None: "-", True: "yes", False: "NO"}[summary["met"]]
        sides = {"ours": comparison.ours, "against": " or ".join(comparison.peers)}
        return sides | texts if comparison.ours != "ours" else texts

    columns = {comparison.name: cells(comparison) for comparison in result.comparisons}
    labels = dict.fromkeys(label for column in columns.values() for label in column)
    return [{"ratio": x, **{name: columns[name].get(x, "") for name in columns}} for x in labels]
