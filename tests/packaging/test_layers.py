"""Each layer includes only those below it, as docs/internals/architecture.md lists them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SHARED_LAYERS = ["keel", "device", "base", "runtime", "jit"]
SOURCES = [
    path
    for folder in ("include", "src")
    for path in sorted((ROOT / folder).rglob("*"))
    if path.suffix in {".h", ".cpp", ".cuh"}
]


def violations(file, text):
    """The includes that `file`, a path under include/ or src/, may not have."""
    layer = file.parts[0]
    if layer == "device":
        allowed = {"device"}
    elif layer in SHARED_LAYERS:
        allowed = set(SHARED_LAYERS[: SHARED_LAYERS.index(layer) + 1])
    else:
        allowed = {*SHARED_LAYERS, layer}

    def permitted(bracket, name):
        top = name.partition("/")[0]
        if bracket == '"':
            return top in allowed and ".." not in name
        if layer == "device" or file.suffix == ".cuh":
            return False  # NVRTC has no system headers.
        if layer == "keel":
            return re.fullmatch(r"\w+", name)  # The standard library only.
        if name in {"cuda.h", "nvrtc.h"}:
            return layer in {"runtime", "jit"}
        return top not in {"torch", "ATen", "c10"} and not (ROOT / "src" / top).is_dir()

    includes = re.findall(r'^\s*#\s*include\s*(["<])([^">]+)', text, re.MULTILINE)
    return [name for bracket, name in includes if not permitted(bracket, name)]


def test_sources_include_only_lower_layers():
    found = {
        str(path): violations(Path(*path.relative_to(ROOT).parts[1:]), path.read_text())
        for path in SOURCES
    }
    assert found
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    ("file", "include"),
    [
        ("base/a.cpp", '"runtime/launch.h"'),
        ("base/a.cpp", "<runtime/launch.h>"),
        ("jit/a.cpp", '"attention/problem.h"'),
        ("sparse/a.cpp", '"attention/problem.h"'),
        ("sparse/a.cpp", '"base/../attention/problem.h"'),
        ("attention/a.cpp", "<torch/csrc/stable/tensor.h>"),
        ("attention/a.cpp", "<cuda.h>"),
        ("attention/a.cuh", "<cstdint>"),
        ("device/a.cuh", '"base/error.h"'),
        ("keel/a.h", "<fmt/format.h>"),
    ],
)
def test_a_wrong_include_is_caught(file, include):
    assert violations(Path(file), f"#include {include}") == [include[1:-1]]
