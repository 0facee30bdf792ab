"""What a benchmark has measured, and the ratios, means and failures that follow from it."""

import datetime
import statistics
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import NamedTuple

import torch

import torchkeel
from torchkeel.bench.case import OPTIONAL_PEERS, Comparison, Entries, Json, Suite
from torchkeel.env._host import cores, cpu_name

STATISTICS = ("geometric_mean", "minimum")


class Result(NamedTuple):
    suite: Suite
    rows: dict[str, Entries]  # By the case's name.

    @property
    def contenders(self) -> list[str]:
        return list(dict.fromkeys(name for entries in self.rows.values() for name in entries))

    @property
    def comparisons(self) -> list[Comparison]:
        """Those whose peers took part."""
        return [each for each in self.suite.comparisons if {*each.peers} & {*self.contenders}]

    def speedup(self, row: str) -> dict[str, float | None]:
        entries = self.rows[row]
        return {x.name: x.ratio(entries) for x in self.comparisons if entries.keys() & x.peers}

    def report(self) -> Json:
        facts = {case.name: case.facts or {} for case in self.suite.cases}
        rows = ({"case": name, **facts[name], "contenders": x} for name, x in self.rows.items())
        return {"rows": [x | {"speedup": self.speedup(x["case"])} for x in rows], **self.means()}

    def summary(self, comparison: Comparison) -> Json:
        """With a ratio missing there is no mean and no minimum, which might flatter us."""
        ratios = {row: comparison.ratio(entries) for row, entries in self.rows.items()}
        known = [ratio for ratio in ratios.values() if ratio is not None]
        failed = any(x.get(comparison.ours, {}).get("problem") for x in self.rows.values())
        mean = least = met = None
        if known and (len(known) == len(ratios) or (self.suite.partial_means and not failed)):
            mean, least = statistics.geometric_mean(known), min(known)
            if comparison.target is not None:
                met = mean >= comparison.target and least >= (comparison.least or 0)
        return {"ratios": ratios, "geometric_mean": mean, "minimum": least, "met": met}

    def means(self) -> Json:
        """Each of the STATISTICS, by the comparison's name."""
        found = {comparison.name: self.summary(comparison) for comparison in self.comparisons}
        return {each: {name: found[name][each] for name in found} for each in STATISTICS}


def lines(key: str, results: Mapping[str, Result], probes: Mapping[str, Json]) -> Iterator[str]:
    """Each "problem", "refused" or "remark", with the contenders that it concerns."""
    for suite, result in results.items():
        for row, entries in result.rows.items():
            for text in dict.fromkeys(x[key] for x in entries.values() if x.get(key)):
                names = (name for name, entry in entries.items() if entry.get(key) == text)
                yield f"{suite}/{row}, {', '.join(names)}: {text}"
    yield from (f"{name}: {probe[key]}" for name, probe in probes.items() if key in probe)


def environment(device: str) -> Json:
    threads = f"{torch.get_num_threads()} threads"
    names = dict.fromkeys(distribution for _, distribution in OPTIONAL_PEERS.values())
    versions = {name: x.version for name in names for x in metadata.distributions(name=name)}
    return {
        "torchkeel": torchkeel.__version__,
        "torch": str(torch.__version__),
        "hardware": torch.cuda.get_device_name() if device == "cuda" else threads,
        "device": device,
        "date": datetime.date.today().isoformat(),
        "cuda": torch.version.cuda,
        "torchvision": versions.pop("torchvision", None),
        "peer_versions": versions,
        "cpu": cpu_name(),
        "cpu_instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": cores(),
    }
