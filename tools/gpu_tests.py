"""Runs the GPU tests and records the result, or says whether the record is of today's kernels.

CI has no GPU, so the committed record is the only evidence that these sources have run on one.
"""

import argparse
import datetime
import hashlib
import json
import os
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
OUTCOMES = ("passed", "failed", "error", "skipped")

Run = dict[str, Any]


def kernel_sources() -> list[Path]:
    """The kernels, and the code that writes, plans and launches them."""
    files = (path for path in ROOT.glob("src/**/*") if path.suffix in (".cuh", ".h", ".cpp"))
    return sorted(path for path in files if "cpu" not in path.relative_to(ROOT).parts)


def digest() -> str:
    total = hashlib.sha256()
    for path in kernel_sources():
        total.update(b"%s\0%s\0" % (bytes(path.relative_to(ROOT)), path.read_bytes()))
    return total.hexdigest()


def current_runs(record: Path) -> list[Run]:
    if not record.exists():
        return []
    stored = json.loads(record.read_text())
    return stored["runs"] if stored["digest"] == digest() else []


def status(record: Path) -> str:
    if runs := current_runs(record):
        return f"GPU tests: the record is current: {'; '.join(map(describe, runs))}."
    state = "the kernel sources have changed since the record" if record.exists() else "no record"
    return f"GPU tests: NOT CURRENT, {state}. Run `make test-gpu` on a machine with a GPU."


def describe(run: Run) -> str:
    counts = ", ".join(f"{run[outcome]} {outcome}" for outcome in OUTCOMES if run[outcome])
    verdict = {0: "", 1: "FAILED, "}.get(run["exit_status"], "UNFINISHED, ")
    backend = f" as {run['backend']}" if run["backend"] != "auto" else ""
    part = " (a selection)" if run["selection"] else ""
    return f"{verdict}{counts or 'none ran'}{part} on {run['gpu']}{backend}"


def machine() -> Run:
    """Exits unless there is a GPU, and a binary that was built from these kernels."""
    import torch

    from torchkeel import _native

    if not torch.cuda.is_available():
        sys.exit("The GPU tests need a GPU, and torch sees none.")
    require_built_in(_native.LIBRARY_PATH)
    return {"gpu": torch.cuda.get_device_name(), "torch": str(torch.__version__)}


def require_built_in(library: Path) -> None:
    binary = library.read_bytes()  # It holds the text of each kernel.
    for path in kernel_sources():
        if path.suffix == ".cuh" and path.read_bytes() not in binary:
            sys.exit(f"{library} was not built from this {path.relative_to(ROOT)}. Build it again.")


class Tally:
    """A pytest plugin that notes what ran."""

    def __init__(self) -> None:
        self.run: Run = {}

    def pytest_terminal_summary(self, terminalreporter: Any, config: Any) -> None:
        options = config.option
        markers = options.markexpr if options.markexpr != "gpu" else None
        filters = options.ignore, options.ignore_glob, options.deselect
        chosen = [*options.file_or_dir, options.keyword, markers]
        chosen += [f"not {name}" for names in filters for name in names or ()]
        self.run["selection"] = [part for part in chosen if part]
        self.run |= {each: len(terminalreporter.stats.get(each, ())) for each in OUTCOMES}


def run_tests(record: Path, pytest_arguments: list[str]) -> int:
    import pytest

    def subject(run: Run) -> list[object]:
        return [run[key] for key in ("gpu", "backend", "selection")]

    record.parent.mkdir(parents=True, exist_ok=True)
    tested, tally = digest(), Tally()
    run = machine() | {"backend": os.environ.get("TORCHKEEL_BACKEND") or "auto"}
    os.environ.setdefault("TORCHKEEL_REQUIRE_GPU", "1")
    exit_status = int(pytest.main(["-m", "gpu", *pytest_arguments], [tally]))
    if not any(tally.run.get(outcome) for outcome in OUTCOMES):
        return exit_status or 1
    run |= {"date": datetime.date.today().isoformat(), "exit_status": exit_status, **tally.run}
    others = [each for each in current_runs(record) if subject(each) != subject(run)]
    record.write_text(json.dumps({"digest": tested, "runs": [*others, run]}, indent=2) + "\n")
    print(status(record))
    return exit_status


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("action", choices=["run", "status"], help="run passes the rest to pytest")
    parser.add_argument("--record", type=Path, default=ROOT / "tests/gpu_record.json")
    arguments, rest = parser.parse_known_args(argv)
    if arguments.action == "run":
        return run_tests(arguments.record, rest)
    print(status(arguments.record))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
