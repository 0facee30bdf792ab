"""Under torch.use_deterministic_algorithms, every result has the same bits on every run."""

import pytest
import torch
from autograd_reference import assert_matches, differentiate, fused
from reference import Shape, random_inputs

from torchkeel.bench.workloads import causal, window

# On the GPU, more work items than multiprocessors, with several key tiles for each query.
SHAPES = {"cpu": Shape(130, 140, 1, 2, 1, head_dim=16), "cuda": Shape(777, 900, 4, 18, 6)}
REPEATS = {"cpu": 30, "cuda": 1000}


@pytest.fixture(autouse=True)
def _deterministic_on_several_threads():
    threads = torch.get_num_threads()
    torch.set_num_threads(3)
    yield
    torch.use_deterministic_algorithms(False)
    torch.set_num_threads(threads)


def assert_repeats(device, make_score_mod=None, parameters=(), mask_mod=None, shape=None):
    inputs = random_inputs(shape or SHAPES[device], device, grad_lse=True)
    attend = fused(make_score_mod, mask_mod=mask_mod)
    torch.use_deterministic_algorithms(True)
    first = differentiate(attend, inputs, parameters)
    # Gathered on the device, since each wait for a GPU is slow while other workers share it.
    differing = torch.zeros(len(first), dtype=torch.int64, device=device)
    for _ in range(REPEATS[device]):
        again = differentiate(attend, inputs, parameters)
        differing += torch.stack([(a != b).any() for a, b in zip(first, again, strict=True)])
    torch.use_deterministic_algorithms(False)
    assert differing.tolist() == [0] * len(first)
    assert_matches(first, inputs, make_score_mod, parameters, mask_mod)


@pytest.mark.parametrize("mask_mod", [None, causal, window], ids=["plain", "causal", "window"])
def test_gradients_repeat(device, mask_mod):
    assert_repeats(device, mask_mod=mask_mod)


def bias(table):
    return lambda s, b, h, q, k: s + table[(q - k) % 7]


def test_gradient_of_a_learned_bias_repeats_on_the_cpu():
    assert_repeats("cpu", bias, [torch.linspace(-1, 1, 7)])


@pytest.mark.gpu
def test_gradient_of_a_learned_bias_is_refused_or_warned_of_on_the_gpu():
    inputs = random_inputs(SHAPES["cpu"], "cuda", grad_lse=True)
    parameters = [torch.linspace(-1, 1, 7, device="cuda")]
    torch.use_deterministic_algorithms(True)
    with pytest.raises(RuntimeError, match="does not have a deterministic implementation"):
        differentiate(fused(bias), inputs, parameters)
    torch.use_deterministic_algorithms(True, warn_only=True)
    with pytest.warns(UserWarning, match="does not have a deterministic implementation"):
        results = differentiate(fused(bias), inputs, parameters)
    torch.use_deterministic_algorithms(False)
    assert_matches(results, inputs, bias, parameters, None)


@pytest.mark.gpu
def test_gradients_of_wide_heads_repeat():
    assert_repeats("cuda", mask_mod=causal, shape=Shape(300, 333, 4, 12, 6, head_dim=256))
