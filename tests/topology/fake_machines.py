"""Runs a function on a machine of tests/topology/machines, through the doubles of its drivers."""

import contextlib
import ctypes
import io
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
import torch

from torchkeel.cli import main

FOLDER = Path(__file__).parent
DOUBLES = Path(
    os.environ.get("TORCHKEEL_TOPOLOGY_DOUBLES", FOLDER.parents[1] / "build/dev/topology_doubles")
).absolute()
NVIDIA = ["cuda/libcuda.so.1", "nvml/libnvidia-ml.so.1"]
AMD = ["hip/libamdhip64.so.6"]


def on_machine(name, function, *arguments, changes="", **variables):
    """Answers last as long as a process, so each call has its own, forked with torch imported."""
    if has_real_driver():
        pytest.skip("torch may load this machine's own driver in place of the doubles")
    if not DOUBLES.is_dir() and "TORCHKEEL_TOPOLOGY_DOUBLES" not in os.environ:
        pytest.skip("needs the build's target topology_doubles")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torchkeel.cli"])
    with tempfile.TemporaryDirectory() as root, ProcessPoolExecutor(1, context) as pool:
        variables |= {"FAKE_MACHINE_CHANGES": changes, "TORCHKEEL_SYSTEM_ROOT": root}
        return pool.submit(_install_and_call, name, variables, function, arguments).result()


def command(*arguments):
    """The status and the output of `torchkeel ...`."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        status = main([str(argument) for argument in arguments])
    return status, out.getvalue()


def has_real_driver():
    with contextlib.suppress(OSError):
        return bool(torch.version.hip or ctypes.CDLL("libcuda.so.1"))
    return False


def _install_and_call(name, variables, function, arguments):
    for variable in list(os.environ):
        if variable.endswith(("_VISIBLE_DEVICES", "_DEVICE_ORDER")):
            del os.environ[variable]
    os.environ.update(variables, FAKE_MACHINE=str(FOLDER / "machines" / f"{name}.txt"))
    machine = ctypes.CDLL(str(DOUBLES / "machine/libfake_machine.so.1"))
    machine.write_system_files(os.fsencode(variables["TORCHKEEL_SYSTEM_ROOT"]))
    for library in AMD if name == "xgmi" else NVIDIA:
        ctypes.CDLL(str(DOUBLES / library))
    return function(*arguments)
