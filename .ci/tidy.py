"""Runs clang-tidy on every source file of a configured build, and on the device headers."""

import argparse
import json
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from batches import Source, joined_text, make_batches

ROOT = Path(__file__).resolve().parents[1]

# The file's own name, and the precompiled header, which only the compiler that made it can read.
UNWANTED_FLAGS = re.compile(r" -[oc] .*| (-Xclang )?-include(-pch)? (-Xclang )?\S*cmake_pch\S*")


def files_of(unit):
    """The file itself, or those that CMake joined into it."""
    if unit.parent.name != "Unity":
        return [unit.resolve()]
    return [Path(name).resolve() for name in re.findall(r'#include "(.*)"', unit.read_text())]


def host_sources(build):
    sources = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        for path in files_of(Path(entry["file"])):
            if path.is_relative_to(ROOT) and not path.is_relative_to(build):
                _compiler, *flags = shlex.split(UNWANTED_FLAGS.sub("", entry["command"]))
                sources.setdefault(path, Source(path, tuple(flags), path.read_text()))
    return [sources[path] for path in sorted(sources)]


def device_sources():
    """Clang parses the headers that NVRTC compiles, given the toolkit's built-in declarations."""
    if not shutil.which("nvcc"):
        print("clang-tidy: skipping the device headers, since there is no nvcc")
        return []
    flags = ("-xcuda", "--cuda-device-only", "--cuda-gpu-arch=sm_90a", "-nocudalib", "-std=c++20")
    flags += ("-Wno-unknown-cuda-version", f"-I{ROOT / 'src'}")
    return [Source(path, flags, path.read_text()) for path in sorted(ROOT.glob("src/**/*.cuh"))]


def findings(path, flags):
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", path, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True)
    return "" if result.returncode == 0 else result.stdout or result.stderr or f"{path}: crashed"


def count_clean(batch):
    """A batch can only pass its files. If it fails it is halved, until each is judged alone."""
    if len(batch) == 1:
        found = findings(batch[0].path, batch[0].flags)
        print(found, end="", flush=True)
        return 0 if found else 1

    with tempfile.TemporaryDirectory() as folder:
        joined = Path(folder, "batch.cpp")
        joined.write_text(joined_text(batch))
        folders = sorted({f"-iquote{source.path.parent}" for source in batch})
        found = findings(joined, (*batch[0].flags, *folders))
    if not found:
        return len(batch)
    reason = found.splitlines()[0].rpartition("error: ")[2]
    print(f"clang-tidy: halving {len(batch)} files from {batch[0].path} on: {reason}", flush=True)
    half = len(batch) // 2
    return count_clean(batch[:half]) + count_clean(batch[half:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder with compile_commands.json")
    parser.add_argument("paths", type=Path, nargs="*", help="only these files and folders")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()

    roots = [path.resolve() for path in arguments.paths] or [ROOT]
    sources = host_sources(arguments.build.resolve()) + device_sources()
    sources = [source for source in sources if any(map(source.path.is_relative_to, roots))]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        clean = sum(pool.map(count_clean, sorted(make_batches(sources), key=len, reverse=True)))
    print(f"clang-tidy: {clean} of {len(sources)} files are clean")
    return 0 if sources and clean == len(sources) else 1


if __name__ == "__main__":
    sys.exit(main())
