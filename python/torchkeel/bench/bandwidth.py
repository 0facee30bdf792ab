"""The bytes that calls move in a second, beside those of a copy."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from torchkeel.bench import timing
from torchkeel.bench.report import Json

LAPS = 4  # Of a job's calls in one graph, which hide the cost of launching it.


class Job(NamedTuple):
    calls: Sequence[timing.Call]
    bytes_moved: int  # Read and written by each call.


def beside_a_copy(
    jobs: Mapping[str, Job], copies: Mapping[str, Job], device: str, repeats: int
) -> dict[str, Json]:
    """The time and the rate of each job, and as "copy" those of the fastest of `copies`.

    In a graph, a plain copy may go to a copy engine, which is slower than a kernel. So `copies`
    should have an elementwise kernel too.
    """
    field = {**jobs, **copies}
    heat = timing.Heat(device)
    for name, job in field.items():
        heat.enter(name, list(job.calls) * LAPS)
    rates = {
        name: {"microseconds": time, "bytes_per_second": field[name].bytes_moved / time * 1e6}
        for name, time in heat.microseconds(repeats).items()
    }
    copy = max((rates[name] for name in copies), key=lambda rate: rate["bytes_per_second"])
    return {
        name: {**rate, "share_of_copy": rate["bytes_per_second"] / copy["bytes_per_second"]}
        for name, rate in ({name: rates[name] for name in jobs} | {"copy": copy}).items()
    }
