"""The published report: one whole run of `torchkeel bench`, and later runs of some suites."""

from pathlib import Path

from markdown_text import Missing, need

# The first of these keys that a family's report has tells which family it is.
_FAMILIES = {
    "suites": "attention",
    "groups": "sparse",
    "comparisons": "rnn",
    "pictures": "jpeg",
    "rows": "models",
}
_SOFTWARE = "torchkeel", "torch", "cuda", "torchvision", "peer_versions"
_MACHINE = "date", "device", "hardware", "cpu", "cpu_instructions", "cores"
# Settings in which a later run may differ, since the page's text does not state them.
_FREE_SETTINGS = {"suites", "cases", "repeats", "workers", "folder", "threads"}


def as_run(report):
    """A family's report becomes a run of that one part."""
    for key, part in _FAMILIES.items():
        if key in report:
            machine = {name: report[name] for name in _SOFTWARE + _MACHINE}
            return {**machine, "parts": {part: {"report": report}}}
    return report


def why_not_comparable(stored, later):
    """A later run must have the sizes, the workloads and the peers that the page describes."""
    for name, part in later["parts"].items():
        earlier = (stored["parts"].get(name, {}).get("report") or {}).get("settings", {})
        for key, value in (part["report"] or {}).get("settings", {}).items():
            usual = earlier.get(key, [] if key in ("workloads", "lengths") else value)
            covers = value == usual
            if key == "rows":  # The table of layers needs all of its rows or none.
                layers = set(usual) - {"step", "gae", "cpu", "real", "packed"}
                covers = layers <= set(value) or layers.isdisjoint(value)
            if not covers and key not in _FREE_SETTINGS:
                return f"its {name} has {key} {value}, where the published run has {usual}"
    return None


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


class Failed(Missing):
    """torchkeel ran, but gave no right result."""


class Reports:
    """Gives each result from the newest run in which torchkeel was right, or raises Missing."""

    def __init__(self, run):
        self.runs = [run, *run.get("later_runs", ())]
        self.sources = {}  # For each result that was asked for, the number of its run.
        self.failures = {}  # The same, for a newer run in which it failed.

    def part(self, name):
        return self._newest(name, "", lambda report: report)

    def suite(self, name, part="attention"):
        def find(report):
            suite = need(report["suites"].get(name))
            if name in ("paged", "scaling"):  # Both sides are ours.
                _require_right(row[side] for row in suite["rows"] for side in ("ours", "peer"))
            if any(row["ours"]["problem"] for row in suite["rows"]):  # A refusal has its cell.
                raise Failed
            return suite

        return self._newest(part, name, find)

    def probe(self, name, part="attention"):
        def find(report):
            if need(report["probes"].get(name)).keys() & {"problem", "refused"}:
                raise Failed
            return report["probes"][name]

        return self._newest(part, name, find)

    def sparse_group(self, name, part="sparse"):
        def find(report):
            group = need(report["groups"].get(name))
            _require_right(_entries(group["rows"], {"fast", "accurate", "layer", "default layer"}))
            return group

        return self._newest(part, name if name == "published" else "linear", find)

    def jpeg_row(self, case):
        def find(report):
            row = need(next((row for row in report["rows"] if row["case"] == case), None))
            _require_right(_entries([row], {"gpu", "cpu"}))
            return row

        return self._newest("jpeg", case, find)

    def rows(self, part, name, is_wanted):
        """Those of a family whose report is one list of rows."""

        def find(report):
            rows = need([*filter(is_wanted, report["rows"])] or None)
            _require_right(_entries(rows, {"ours", "sparse"}))
            return rows

        return self._newest(part, name, find)

    def rnn_group(self, group):
        """Its cases and its comparisons."""

        def find(report):
            cases, comparisons = (
                [each for each in report[key] if each["group"] == group]
                for key in ("cases", "comparisons")
            )
            _require_right(_entries(cases, {each["ours"] for each in need(comparisons or None)}))
            return cases, comparisons

        return self._newest("rnn", group, find)

    def _newest(self, part, name, find):
        for number, run in reversed(list(enumerate(self.runs))):
            try:
                found = find(need(run["parts"].get(part, {}).get("report")))
            except Failed:
                self.failures.setdefault((part, name), number)
            except Missing:
                continue
            else:
                self.sources[part, name] = number
                return found
        raise Missing


def _entries(rows, names):
    return (entry for row in rows for name, entry in row["contenders"].items() if name in names)


def _require_right(entries):
    if any(entry["problem"] or entry.get("refused") for entry in entries):
        raise Failed
