"""Rewrites the docs' measured figures and the README's chart from a run of `torchkeel bench`.

python tools/figures REPORT.json
python tools/figures --merge REPORT.json
"""

import argparse
import json
import re
import sys
from pathlib import Path

import headline
import runs
import tables
from markdown_text import Missing

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(<!-- figures: (\S+) -->\n)(.*?)(<!-- end -->)", re.DOTALL)
NOT_MEASURED = "No published run has this suite."


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("report", type=Path, help="what `torchkeel bench --output` wrote on a GPU")
    parser.add_argument(
        "--merge",
        action="store_true",
        help="add this run of some suites, or of one family, to the published report",
    )
    parser.add_argument("--root", type=Path, default=ROOT, help="the checkout to rewrite")
    arguments = parser.parse_args()
    stored = arguments.root / "docs/benchmarks/results.json"
    try:
        run = read_run(arguments.report, stored if arguments.merge else None)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {arguments.report}: {error}")

    # A part that did not finish keeps its figures, and the page says which those are.
    reports, kept = runs.Reports(run), []
    readme, page = arguments.root / "README.md", arguments.root / "docs/benchmarks/results.md"

    def figures(name, old):
        if name == "run":
            return old
        if name == "headline":
            return headline.table(reports, old, kept)
        try:
            return tables.BLOCKS[name](reports)
        except Missing:
            if old.strip() != NOT_MEASURED:
                kept.append(name)
            return old

    rewrite(page, figures)
    rewrite(readme, figures)
    rewrite(page, lambda name, old: tables.provenance(reports, kept) if name == "run" else old)
    stored.write_text(json.dumps(run, indent=0) + "\n")
    headline.draw(reports, arguments.root / "docs/benchmarks/speed.svg")
    for name in kept:
        print(f"Kept the earlier figures, since this run lacks some: {name}", file=sys.stderr)
    for part, name in reports.failures:
        print(f"torchkeel failed or refused a case of {part} {name}", file=sys.stderr)
    return 1 if kept or reports.failures else 0


def read_run(file, stored_file):
    """With a `stored_file`, that report with this one among its later runs."""
    run = json.loads(file.read_bytes())
    if not isinstance(run, dict) or run.get("device") != "cuda":
        raise ValueError("it is not from `torchkeel bench` on a GPU")
    if stored_file is None:
        if "parts" not in run:
            raise ValueError("it has only one family, so it needs --merge")
        return runs.without_local_details(run)
    stored = json.loads(stored_file.read_bytes())
    later = runs.without_local_details(runs.as_run(run))
    if reason := runs.why_not_comparable(stored, later):
        raise ValueError(reason)
    others = [each for each in stored.get("later_runs", ()) if each != later]
    return {**stored, "later_runs": [*others, later]}


def rewrite(file, figures):
    def block(match):
        return match[1] + figures(match[2], match[3]).strip() + "\n" + match[4]

    file.write_text(BLOCK.sub(block, file.read_text(encoding="utf-8")), encoding="utf-8")


if __name__ == "__main__":
    sys.exit(main())
