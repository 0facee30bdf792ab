"""Prints what any family has measured."""

from collections.abc import Iterable, Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from torchkeel.bench.case import Comparison, Json
from torchkeel.bench.harness import Harness
from torchkeel.bench.report import STATISTICS, Result, lines

_Columns = dict[str, list[str]]  # The cells under each heading.
_LEGEND = """
A ratio is the fastest peer's figure over torchkeel's. An error is the largest against float64, as a
share of the tolerance."""


def render(heading: str, harness: Harness, report: Json, console: Console) -> None:
    console.print("torchkeel {torchkeel}, torch {torch}, {hardware}".format(**report))
    console.print(f"{heading} Medians of {{repeats}}.".format_map(report | report["settings"]))
    for name, result in harness.results.items():
        console.print(f"\n{name}: {result.suite.title}", style="bold")
        groups = [_figures(result, *column) for column in result.suite.columns.items()]
        for columns in _side_by_side(groups, console.width - max(map(len, result.rows))):
            console.print(make_table("case", result.rows, columns))
        if result.comparisons:
            console.print(_ratios(result))
    console.print(_LEGEND if harness.results else "")
    for key, label in ("remark", ""), ("text", ""), ("refused", "REFUSED "):
        for line in lines(key, harness.results, harness.probes):
            console.print(label + line, style="yellow" if label else None)
    print_problems(report["problems"], console)


def print_problems(problems: Iterable[str], console: Console) -> None:
    for problem in problems:
        console.print(f"FAILED {problem}", style="red")


def make_table(label: str, rows: Iterable[str], columns: _Columns) -> Table:
    table = Table(label, box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), show_edge=False)
    table.columns[0].no_wrap = True
    for heading in columns:
        table.add_column(heading, justify="right")
    for cells in zip(rows, *columns.values(), strict=True):
        table.add_row(*cells)
    return table


def _figures(result: Result, heading: str, form: str) -> _Columns:
    def cell(entry: Json | None) -> str:
        if entry is None or entry["refused"]:
            return "refused" if entry else ""
        try:
            text = form.format_map({key: x for key, x in entry.items() if x is not None})
        except KeyError:
            return "FAILED" if entry["problem"] else "-"
        return f"WRONG {text}" if entry["problem"] else text

    return {
        "\n".join([*name.split(), heading]): [cell(row.get(name)) for row in result.rows.values()]
        for name in result.contenders
    }


def _side_by_side(groups: list[_Columns], room: int) -> Iterator[_Columns]:
    """Joins neighbouring groups of columns while they fit."""

    def width(columns: _Columns) -> int:
        return sum(2 + max(map(len, [*x.split("\n"), *cells])) for x, cells in columns.items())

    joined: _Columns = {}
    for group in groups:
        if joined and width(joined | group) >= room:
            yield joined
            joined = {}
        joined |= group
    yield joined


def _ratios(result: Result) -> Table:
    sides = ["ours", "against"] if any(each.ours != "ours" for each in result.comparisons) else []
    means = STATISTICS if len(result.rows) > 1 else ()
    targets = ["target", "met"] if any(each.target for each in result.comparisons) else []

    def cells(comparison: Comparison) -> list[str]:
        summary = result.summary(comparison)
        ratios = [*summary["ratios"].values(), *(summary[name] for name in means)]
        texts = ["-" if ratio is None else f"{ratio:.2f}x" for ratio in ratios]
        compared = sum(ratio is not None for ratio in summary["ratios"].values())
        if means and summary["minimum"] and compared < len(result.rows):
            texts[-2] += f" of {compared}"
        target = f"{comparison.target:g}x" if comparison.target else "-"
        target += f", each {comparison.least:g}x" if comparison.least else ""
        verdict = [target, {None: "-", True: "yes", False: "NO"}[summary["met"]]]
        rivals = [comparison.ours, " or ".join(comparison.peers)]
        return rivals[: len(sides)] + texts + verdict[: len(targets)]

    labels = [*sides, *result.rows, *(name.replace("_", " ") for name in means), *targets]
    return make_table("ratio", labels, {each.name: cells(each) for each in result.comparisons})
