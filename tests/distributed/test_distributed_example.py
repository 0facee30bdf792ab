"""The example of examples/distributed, under torchrun."""

import argparse
import contextlib
import io
import re
import runpy
from pathlib import Path

import pytest
import torch
from processes import run_python
from ranks import on_every_rank

EXAMPLE = Path(__file__).parents[2] / "examples/distributed/long_context.py"
LENGTH, STEPS = 400, 4


def losses(printed):
    return [float(loss) for loss in re.findall(r"loss (\S+),", printed)]


@pytest.mark.any_torch
@pytest.mark.parametrize("ranks", [1], indirect=True)
@on_every_rank
def test_two_ranks_under_torchrun_print_the_losses_of_one(ranks):
    options = argparse.Namespace(length=LENGTH, steps=STEPS)
    with contextlib.redirect_stdout(io.StringIO()) as alone:
        runpy.run_path(str(EXAMPLE))["train"](options, torch.device("cpu"))

    command = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command += ["--run-path", "--start-method=fork"]  # The ranks need not import torch again.
    command += ["--local-addr=127.0.0.1", EXAMPLE, f"--length={LENGTH}", f"--steps={STEPS}"]
    result = run_python(*command, CUDA_VISIBLE_DEVICES="")
    assert len(set(losses(result.stdout))) == STEPS
    assert losses(result.stdout) == pytest.approx(losses(alone.getvalue()), abs=1e-3)
