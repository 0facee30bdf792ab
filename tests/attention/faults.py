"""A wrong value inside a tensor: the CPU raises at the call, and a GPU afterwards."""

import pytest
import torch

import torchkeel


def results_despite_fault(device, message, call, error=ValueError):
    """Checks the error. Returns what the call gave on a GPU, and None on the CPU."""
    if torch.device(device).type == "cpu":
        with pytest.raises(error, match=message):
            call()
        return None
    results = call()
    with pytest.raises(error, match=message):
        torchkeel.check()
    torchkeel.check()  # Raising has cleared it.
    return results


def assert_spoils_only(sequence, results, wanted):
    """Both start with an output and an LSE. `sequence` is the longest, so it has no padding."""
    for found, right in zip(results[:2], wanted[:2], strict=True):
        others = [number for number in range(len(found)) if number != sequence]
        assert found[sequence].isnan().all()
        assert torch.equal(found[others], right[others])
