"""Sparse linear layers beside nn.Linear, dense FP8, cuSPARSELt and torchao"""

import argparse
import itertools
import re

from torchkeel.bench.harness import Harness
from torchkeel.bench.sparse.probes import MEMORY
from torchkeel.bench.sparse.suites import REFERENCE_SETTINGS, SUITES, Settings, Shape, suites
from torchkeel.cli.bench.shared import Family, Option
from torchkeel.cli.common import Json

# The float64 reference of the largest usual weight takes about 5 GiB.
BYTES_PER_WORKER = 8 * 2**30


def _shape(text: str) -> Shape:
    if not (match := re.fullmatch(r"([1-9][0-9]*)x([1-9][0-9]*)", text)):
        raise argparse.ArgumentTypeError(f"must be OUTxIN, such as 4096x14336, got {text!r}")
    return Shape(int(match[1]), int(match[2]))


def measure(harness: Harness, s: Settings) -> Json:
    harness.pool.append(harness.hire())
    harness.measure(suites(s), s.repeats, harness.workers_that_fit(BYTES_PER_WORKER))
    if "memory" in s.suites:
        harness.probe("memory", MEMORY, harness.pool[0], s.shapes[-1], s.dtype, s.device)

    sizes = itertools.product(s.shapes, s.tokens)
    places = {f"{shape}, {n}": {**shape._asdict(), "tokens": n} for shape, n in sizes}
    groups, probes = {}, {}
    for name, result in harness.results.items():
        if name == "bandwidth":
            (entries,) = result.rows.values()
            problems = [{"problem": x["problem"]} for x in entries.values() if x["problem"]]
            probes[name] = next(iter(problems), {"size": s.bandwidth_size, "operations": entries})
            continue
        rows = [places[row] | result.row(row) for row in result.rows]
        groups[name] = {"rows": rows, **result.means()}
    return {"groups": groups, "probes": probes | harness.probes}


_OPTIONS = (
    Option("--suite", "run only these", SUITES, many=True, field="suites"),
    Option("--shape", "the weights", _shape, "OUTxIN", many=True, field="shapes"),
    Option("--tokens", "rows of the input", many=True),
    Option("--bandwidth-size", "the side of the bandwidth suite's matrix"),
    Option("--repeats", "timed rounds"),
)
FAMILY = Family(_OPTIONS, REFERENCE_SETTINGS, measure, "Activations and nn.Linear in {dtype}.")
