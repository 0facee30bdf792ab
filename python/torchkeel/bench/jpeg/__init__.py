"""`torchkeel bench jpeg`: its options, and the form of its report."""

import functools
import importlib.util
from dataclasses import dataclass

from torchkeel.bench import options
from torchkeel.bench.case import Json
from torchkeel.bench.harness import Family, Harness, is_installed
from torchkeel.bench.options import UsageError, option
from torchkeel.env._host import cores

DECODING = ("photos", "444", "large", "single", "two-cores")
CASES = (*DECODING, "busy", "flat", "loader", "loader-large", "training")


@dataclass(frozen=True)
class Jpeg(Family):
    """JPEG decoding beside torchvision and nvImageCodec, and the image loader"""

    HEADING = "{pictures}, from host bytes to RGB tensors, on {threads} threads."
    folder: str | None = option("of JPEG files", kind=options.folder, flag="folder")
    cases: tuple[str, ...] = option("run only these", CASES, DECODING, CASES, "--case")
    batch: int = option("photographs in a call", 256)
    repeats: int = option("timed rounds on the CPU; a GPU gets more", 5)
    threads: int = option("threads for every contender, one for each core", cores())

    def measure(self, harness: Harness) -> Json:
        if not importlib.util.find_spec("PIL"):
            raise UsageError("bench jpeg checks pixels against Pillow: pip install pillow")
        from torchkeel.bench.jpeg import pictures, suites

        find = functools.cache(functools.partial(pictures.find, self.folder, harness.log))
        jobs = []
        if lacks_models := not is_installed("torchvision"):
            harness.log("torchvision is not installed, so its decoders and models are left out.")
        for name in (x for x in self.cases if x != "training" or not lacks_models):
            kind = ("large", suites.LARGE_BATCH) if "large" in name else ("photos", self.batch)
            if files := find(*kind):
                jobs.append(suites.Job(name, self.device, files, self.batch, self.threads))
        if not jobs:
            raise UsageError(f"{self.folder} has no JPEG file for {', '.join(self.cases)}")
        harness.measure({"jpeg": suites.suite(jobs)}, self.repeats)
        source = (self.folder or "Generated pictures").rpartition("/")[2]
        return {"pictures": source, "rows": harness.results["jpeg"].report()["rows"]}
