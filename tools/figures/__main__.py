"""Rewrites the docs' measured figures and the README's chart from one run of `torchkeel bench`.

python tools/figures REPORT.json
"""

import argparse
import json
import re
import sys
from pathlib import Path

import headline
import tables
from markdown_text import Missing

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(<!-- figures: (\S+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("report", type=Path, help="what `torchkeel bench --output` wrote on a GPU")
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout to rewrite")
    arguments = parser.parse_args()
    try:
        run = json.loads(arguments.report.read_bytes())
    except (OSError, ValueError) as error:
        parser.error(f"cannot read {arguments.report}: {error}")
    if not isinstance(run, dict) or "parts" not in run or run.get("device") != "cuda":
        parser.error(f"{arguments.report} is not from `torchkeel bench`, with no family, on a GPU")

    # A part that did not finish keeps its figures, and the page says which those are.
    reports = tables.Reports(without_local_details(run))
    kept = []
    readme, page = arguments.root / "README.md", arguments.root / "docs/benchmarks.md"

    def figures(name, old):
        if name == "run":
            return old
        if name == "headline":
            return headline.table(reports, old, kept)
        try:
            return tables.BLOCKS[name](reports)
        except Missing:
            kept.append(name)
            return old

    rewrite(page, figures)
    rewrite(readme, figures)
    rewrite(page, lambda name, old: tables.provenance(run, kept) if name == "run" else old)
    (arguments.root / "docs/benchmarks.json").write_text(json.dumps(run, indent=0) + "\n")
    headline.draw(headline.measured(reports), run["hardware"], arguments.root / "docs/speed.svg")
    for name in kept:
        print(f"Kept the earlier figures, since this run lacks some: {name}", file=sys.stderr)
    return 1 if kept else 0


def rewrite(file, figures):
    def block(match):
        return match[1] + figures(match[2], match[3]).strip() + "\n" + match[4]

    file.write_text(BLOCK.sub(block, file.read_text(encoding="utf-8")), encoding="utf-8")


def without_local_details(run):
    """Drops the paths and the GPU's serial numbers, since the report is published."""
    reports = {name: part["report"] for name, part in run["parts"].items() if part["report"]}
    if "jpeg" in reports and (folder := reports["jpeg"]["settings"]["folder"]):
        reports["jpeg"]["settings"]["folder"] = Path(folder).name
    if "topology" in reports:
        run["parts"]["topology"]["report"] = {"transfers": reports["topology"].get("transfers")}
    if "demo" in reports:
        reports["demo"].pop("text", None)
    return run


if __name__ == "__main__":
    sys.exit(main())
