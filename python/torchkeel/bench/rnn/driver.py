"""Runs the recurrent benchmark and gathers its report."""

from torchkeel.bench import report
from torchkeel.bench.contest import Contest
from torchkeel.bench.report import Json
from torchkeel.bench.rnn import race
from torchkeel.bench.rnn.race import Entry
from torchkeel.bench.rnn.workloads import CPU_THREADS, Case, Comparison, Settings
from torchkeel.bench.worker import Crew
from torchkeel.env._host import cores

MAX_WORKERS = 8  # Each holds a float64 reference of up to 8 GB on the GPU.

Entries = dict[str, Entry]


def run(settings: Settings, crew: Crew) -> Json:
    def failed(case: Case, problem: str) -> Entries:
        return {name: Entry(problem=problem) for name in settings.contenders(case)}

    groups = dict.fromkeys(comparison.group for comparison in settings.comparisons())
    cases = [case for group in groups for case in settings.cases(group)]
    count = min(len(cases), MAX_WORKERS, max(1, cores() // CPU_THREADS))
    pool = [crew.hire() for _ in range(count)]
    contest = Contest(crew, pool, settings, failed, "{0.milliseconds:.3g}".format)
    checked = contest.prepare(race.check, cases)
    entries = {case: contest.race(race.race, case, checked[case]) for case in cases}
    return make_report(settings, entries)


def make_report(settings: Settings, entries: dict[Case, Entries]) -> Json:
    return {
        **report.environment(settings.device),
        **({"hardware": f"{CPU_THREADS} threads"} if settings.device == "cpu" else {}),
        "settings": {
            **report.settings_as_json(settings),
            "shapes": [str(shape) for shape in settings.shapes],
        },
        "cases": [
            {"name": str(case), "group": case.group, "contenders": report.as_json(field)}
            for case, field in entries.items()
        ],
        "comparisons": [
            _compare(comparison, entries) for comparison in settings.comparisons() if settings.peers
        ],
    }


def _compare(comparison: Comparison, entries: dict[Case, Entries]) -> Json:
    def ratio(field: Entries) -> float | None:
        names = comparison.ours, *comparison.peers
        ours, *peers = (getattr(field[name], comparison.measure) for name in names)
        return None if None in peers else report.ratio(min(peers), ours)

    ratios = {str(case): ratio(entries[case]) for case in entries if case.group == comparison.group}
    summary = report.summary(ratios.values())
    mean, least, met = summary["geometric_mean"], summary["minimum"], None
    if mean is not None and least is not None and comparison.target is not None:
        met = mean >= comparison.target and least >= (comparison.least or 0)
    return {**comparison._asdict(), "ratios": ratios, **summary, "met": met}


def problems(results: Json) -> list[str]:
    """Everything that failed or gave a wrong result."""
    return report.failures((case["name"], case["contenders"]) for case in results["cases"])
