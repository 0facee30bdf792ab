"""What the extension asks of the machine and of torch, read from its ELF tables."""

import ctypes
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from torchkeel import _native

pytestmark = pytest.mark.skipif(not shutil.which("readelf"), reason="needs binutils")

SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)|ld-linux[\w-]*)\.so\.\d+")
SYSTEM_SYMBOL = re.compile(r".*@(GLIBC|GLIBCXX|CXXABI|GCC)_.*|_ITM_.*|__gmon_start__")


def readelf(option):
    command = ["readelf", "--wide", option, _native.LIBRARY_PATH]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def dynamic_symbols():
    """(section, name) pairs. The section of an imported symbol is UND."""
    return re.findall(r"(?:GLOBAL|WEAK|UNIQUE)\s+\w+\s+(\w+)\s+(\S+)", readelf("--dyn-syms"))


def stable_torch_functions():
    # A wheel keeps its headers in the package, and conda in the environment.
    folders = [Path(root, "include/torch/csrc") for root in (*torch.__path__, sys.prefix)]
    headers = next(folder for folder in folders if (folder / "stable").is_dir())
    shims = [headers / "stable/c/shim.h", *headers.glob("inductor/aoti_torch/*/*shim*.h")]
    return {name for shim in shims for name in re.findall(r"(\w+)\(", shim.read_text())}


def test_imports_no_unstable_torch_symbol():
    imported = {name for section, name in dynamic_symbols() if section == "UND"}
    from_torch = {name for name in imported if not SYSTEM_SYMBOL.fullmatch(name)}
    assert "torch_library_impl" in from_torch
    assert from_torch - stable_torch_functions() == set()


def test_exports_nothing():
    assert [name for section, name in dynamic_symbols() if section != "UND"] == []


def test_needs_only_torch_and_system_libraries():
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", readelf("--dynamic"))
    assert [name for name in needed if not SYSTEM_LIBRARY.fullmatch(name)] == ["libtorch_cpu.so"]


def test_keeps_no_search_path_of_the_build_machine():
    assert not re.search(r"\((RPATH|RUNPATH)\)", readelf("--dynamic"))


@pytest.mark.skipif(not _native.build_info().with_cuda, reason="built for the CPU only")
def test_asks_only_for_functions_that_the_cuda_of_this_torch_has():
    """With the oldest torch that is CUDA 12, whichever headers the extension was built with."""
    headers = {
        path.name: path.read_text()
        for name in ("cuda.h", "nvrtc.h", "cublasLt.h")
        for path in Path(torch.__file__).parents[1].glob(f"nvidia/*/include/{name}")
    }
    if not headers:
        pytest.skip("torch came with no CUDA headers")
    binary = _native.LIBRARY_PATH.read_bytes().decode("latin-1")
    asked = set(re.findall(r"\b((?:cu|nvrtc|cublasLt)[A-Z]\w+)\0", binary, re.ASCII))
    assert {"cuLaunchKernelEx", "nvrtcGetCUBIN", "cublasLtMatmul"} <= asked
    assert asked - set(re.findall(r"\w+", "".join(headers.values()))) == set()


def test_caught_exceptions_leave_none_in_flight():
    """Were a second C++ runtime linked in, one would count the throws and the other the catches."""
    in_flight = ctypes.CDLL("libstdc++.so.6")._ZSt19uncaught_exceptionsv
    with pytest.raises(ValueError, match="at most 8 dimensions"):
        _native.call(_native.ops._classify_blocks_into, "", [], 1, 1, 1, 1, torch.zeros([1] * 9))
    assert in_flight() == 0
