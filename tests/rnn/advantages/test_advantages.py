"""`gae` and `vtrace`: results, errors, and what holds for every operator of the library."""

import functools
import math

import pytest
import torch
from layouts import every_other_element, reversed_dimensions
from nests import assert_same, each
from operator_rules import (
    assert_refuses_transforms,
    assert_same_on_any_threads_and_after_fork,
    compiled_once,
    in_many_threads,
    on_a_busy_side_stream,
    replays,
)
from poison import poisoned_outputs
from torch.utils.checkpoint import checkpoint

from torchkeel.rnn import gae, vtrace
from torchkeel.testing.tolerance import BASELINE_FACTOR, ULPS

FLOATS = "state_value", "next_state_value", "reward"
POLICIES = "log_pi", "log_mu"

both = pytest.mark.parametrize("function", [gae, vtrace], ids=["gae", "vtrace"])


def arguments_of(function, device="cpu", shape=(5, 9, 1), dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    names = FLOATS + POLICIES if function is vtrace else FLOATS
    tensors = {name: torch.randn(shape, generator=generator).to(dtype) for name in names}
    draw = torch.rand(shape, generator=generator)
    tensors |= {"done": draw < 0.1, "terminated": draw < 0.05}
    factors = {"lmbda": 0.9} if function is gae else {"rho_thresh": 1.25, "c_thresh": 0.875}
    return {name: x.to(device) for name, x in tensors.items()} | factors | {"gamma": 0.97}


def step_loop(arguments, time_dim, dtype):
    def prepare(x):
        x = x.cpu().expand(arguments["state_value"].shape).movedim(time_dim, 0)
        return x.to(dtype) if x.is_floating_point() else x

    x = each(prepare, arguments)
    value, next_value, reward = (x[name] for name in FLOATS)
    advantage, target = torch.empty_like(value), torch.empty_like(value)
    excess = torch.zeros_like(value[0])
    for t in reversed(range(len(value))):

        def error(following, t=t):
            return reward[t] + x["gamma"] * following.masked_fill(x["terminated"][t], 0) - value[t]

        later = x["gamma"] * excess.masked_fill(x["done"][t], 0)
        if "lmbda" in x:
            advantage[t] = excess = error(next_value[t]) + x["lmbda"] * later
        else:
            ratio = (x["log_pi"][t] - x["log_mu"][t]).exp()
            rho = ratio.clamp(max=x["rho_thresh"])
            excess = rho * error(next_value[t]) + ratio.clamp(max=x["c_thresh"]) * later
            following = target[t + 1] if t + 1 < len(value) else next_value[t]
            advantage[t] = rho * error(torch.where(x["done"][t], next_value[t], following))
        target[t] = value[t] + excess
    return advantage.movedim(0, time_dim), target.movedim(0, time_dim)


def assert_matches_loop(function, arguments, time_dim=-2):
    """The baseline is a float32 loop whose results are rounded. The ulps are the arithmetic's."""
    value = arguments["state_value"]
    arithmetic = torch.promote_types(value.dtype, torch.float32)
    with poisoned_outputs(value.device):
        results = function(**arguments, time_dim=time_dim)
    exact, plain = (step_loop(arguments, time_dim, dtype) for dtype in (torch.float64, arithmetic))
    for result, wanted, baseline in zip(results, exact, plain, strict=True):
        assert (result.dtype, result.device) == (value.dtype, value.device)
        assert result.is_contiguous()
        assert wanted.isfinite().all()
        ulp = torch.finfo(arithmetic).eps * wanted.abs().max()
        tolerance = BASELINE_FACTOR * (baseline.to(value.dtype) - wanted).abs().max() + ULPS * ulp
        torch.testing.assert_close(result.cpu().double(), wanted, rtol=0, atol=float(tolerance))


@both
@pytest.mark.sanitizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("shape", "time_dim"), [((37, 70, 1), -2), ((70, 37), 0)])
def test_matches_a_step_loop_in_every_dtype(device, function, dtype, shape, time_dim):
    assert_matches_loop(function, arguments_of(function, device, shape, dtype), time_dim)


@both
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("shape", "time_dim"),
    [((1030,), 0), ((1, 1), -1), ((300, 1, 1), 1), ((3, 17, 5), 1), ((2, 3, 4, 9), -1)]
    + [((2, 3, 2, 2, 3, 2, 2, 2), dim) for dim in (0, 4)],
)
def test_any_dimension_may_be_time(device, function, shape, time_dim):
    assert_matches_loop(function, arguments_of(function, device, shape), time_dim)


LAYOUTS = {
    "reversed dimensions": reversed_dimensions,
    "time first": lambda x: x.movedim(2, 0).contiguous().movedim(0, 2),
    "offset slice": lambda x: torch.cat([x, x], 1)[:, x.size(1) :],
    "every other element": lambda x: every_other_element(x, offset=1),
}


@both
@pytest.mark.sanitizer
@pytest.mark.parametrize("first", range(len(LAYOUTS)))
def test_any_mix_of_strides_gives_the_same_bits(device, function, first):
    arguments = arguments_of(function, device, (9, 2, 67, 3))
    layouts = iter([*LAYOUTS.values()][first:] + [*LAYOUTS.values()] * 2)
    assert_same(function(**each(lambda x: next(layouts)(x), arguments)), function(**arguments))


@both
@pytest.mark.parametrize("dim", [0, 1, 2])
def test_sizes_of_one_are_broadcast(device, function, dim):
    arguments = arguments_of(function, device, (9, 20, 10))
    for name in {"done", "terminated", "reward", *POLICIES} & set(arguments):
        arguments[name] = arguments[name].narrow(dim, 1, 1)
    assert_matches_loop(function, arguments)


@both
@pytest.mark.parametrize("shape", [(0, 4, 1), (4, 0, 1), (4, 4, 0)])
def test_empty_tensors_give_empty_results(device, function, shape):
    assert [x.shape for x in function(**arguments_of(function, device, shape))] == [shape] * 2


@pytest.mark.gpu
def test_offsets_past_2_to_the_32_do_not_wrap():
    arguments = arguments_of(gae, "cuda", (3, 9, 1))
    wanted = gae(**arguments)
    storage = torch.empty(2**32 + 9, dtype=torch.bool, device="cuda")
    for strides in (2**31, 1, 1), (1, 2**29, 1):
        far_apart = storage.as_strided((3, 9, 1), strides).copy_(arguments["done"])
        assert_same(gae(**arguments | {"done": far_apart}), wanted)


@both
def test_matches_torchrl(function):
    peers = pytest.importorskip("torchrl.objectives.value.functional")
    name = "generalized_advantage_estimate" if function is gae else "vtrace_advantage_estimate"
    arguments = arguments_of(function, shape=(7, 30, 2), dtype=torch.float64)
    # Older versions let V-trace cross a truncation. All round the factors to float32.
    arguments["gamma"] = 0.875
    arguments |= {"lmbda": 0.75} if function is gae else {"terminated": None}
    torch.testing.assert_close(function(**arguments), getattr(peers, name)(**arguments))


@both
def test_terminated_defaults_to_done(device, function):
    arguments = arguments_of(function, device)
    wanted = function(**arguments | {"terminated": arguments["done"]})
    assert_same(function(**arguments | {"terminated": None}), wanted)


@both
def test_a_termination_ends_the_episode_although_done_is_not_set(device, function):
    arguments = arguments_of(function, device, (20, 20, 1))
    assert arguments["terminated"][:, :-1].any()
    truncated = arguments["done"] & ~arguments["terminated"]
    assert_same(function(**arguments | {"done": truncated}), function(**arguments))


@both
def test_a_truncation_bootstraps_and_takes_nothing_from_the_next_episode(device, function):
    arguments = arguments_of(function, device)
    arguments["done"][:, 3], arguments["terminated"][:, 3] = True, False
    alone = function(**each(lambda x: x[:, :4], arguments))
    for name in {*FLOATS, *POLICIES} & set(arguments):
        arguments[name][:, 4:] = math.nan
    assert_same([x[:, :4] for x in function(**arguments)], alone)
    assert_matches_loop(function, each(lambda x: x[:, :4], arguments))


@both
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_the_value_after_a_terminal_step_is_never_used(device, function, garbage):
    arguments = arguments_of(function, device, (20, 20, 1))
    wanted = function(**arguments)
    assert arguments["terminated"].any()
    arguments["next_state_value"].masked_fill_(arguments["terminated"], garbage)
    assert_same(function(**arguments), wanted)


def test_lambda_zero_gives_the_one_step_error_whatever_follows(device):
    value = torch.tensor([1.0, 2, 3], device=device)
    reward = torch.tensor([4, 8, math.inf], device=device)
    advantage, target = gae(0.5, 0, value, 2 * value, reward, value < 0, time_dim=0)
    assert (advantage.tolist(), target.tolist()) == ([4, 8, math.inf], [5, 10, math.inf])


@both
def test_a_nan_reaches_the_earlier_steps_of_its_episode_only(device, function):
    arguments = arguments_of(function, device, (2, 9))
    arguments["terminated"] = arguments["done"].fill_(False)
    arguments["done"][0, 2] = True
    arguments["reward" if function is gae else "log_pi"][0, 6] = math.nan
    for result in function(**arguments, time_dim=1):
        assert result.isnan().nonzero().tolist() == [[0, step] for step in range(3, 7)]


def test_ratios_of_zero_and_infinity_are_clipped(device):
    arguments = arguments_of(vtrace, device)
    arguments["log_pi"][:, 2], arguments["log_mu"][:, 4] = -math.inf, -math.inf
    arguments["log_pi"][:, 6] = 1000
    assert_matches_loop(vtrace, arguments)


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_factors_may_be_tensors_on_either_device(device, function, dtype):
    arguments = arguments_of(function, device)
    for place in {"cpu", device}:
        tensors = {
            name: torch.tensor(x, dtype=dtype, device=place)
            for name, x in arguments.items()
            if isinstance(x, float)
        }
        numbers = each(float, tensors)
        assert_same(function(**arguments | tensors), function(**arguments | numbers))


def test_mixed_dtypes_are_promoted(device):
    arguments = arguments_of(gae, device)
    mixed = {"state_value": arguments["state_value"].bfloat16(), "reward": arguments["done"].long()}
    assert_same(gae(**arguments | mixed), gae(**arguments | each(torch.Tensor.float, mixed)))


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        ({"reward": [1.0]}, TypeError, "reward must be a tensor, got list"),
        ({"gamma": "0.9"}, TypeError, "gamma must be a number or a tensor, got str"),
        ({"time_dim": 1.0}, TypeError, "time_dim must be an int, got float"),
        ({"time_dim": 3}, IndexError, r"time_dim must .* shape \[5, 9, 1\], got 3"),
        ({"time_dim": -4}, IndexError, r"time_dim must .* got -4"),
        ({"gamma": torch.ones(9)}, ValueError, r"gamma must have shape \[\], got \[9\]"),
        ({"done": torch.ones(5, 9) > 0}, ValueError, r"done must have the shape .* got \[5, 9\]"),
        ({"reward": torch.ones(5, 9, 2)}, ValueError, r"reward must .*\[5, 9, 1\].* \[5, 9, 2\]"),
        (
            dict.fromkeys(FLOATS, torch.ones(5, 9, 1).int()),
            ValueError,
            "state_value must have dtype float32, float64, bfloat16 or float16, got int32",
        ),
        (
            {"lmbda": torch.ones((), requires_grad=True)},
            NotImplementedError,
            "lmbda must not require grad",
        ),
    ],
)
def test_errors_name_the_operator_the_requirement_and_the_value(wrong, error, message):
    with pytest.raises(error, match=f"^gae: {message}"):
        gae(**arguments_of(gae) | wrong)


@pytest.mark.gpu
def test_tensors_on_the_wrong_device_are_refused():
    with pytest.raises(ValueError, match="vtrace: log_mu must be on device cuda:0, got cpu"):
        vtrace(**arguments_of(vtrace, "cuda") | {"log_mu": torch.ones(5, 9, 1)})
    with pytest.raises(ValueError, match="gae: gamma must be on device cpu, got cuda:0"):
        gae(**arguments_of(gae) | {"gamma": torch.ones((), device="cuda")})


@both
def test_results_are_constants_in_every_mode(device, function):
    arguments = arguments_of(function, device)
    wanted = function(**arguments)
    with torch.inference_mode():
        assert_same(function(**each(torch.clone, arguments)), wanted)
    with torch.autocast(device, torch.bfloat16):
        assert_same(function(**arguments), wanted)
    assert [x.shape for x in function(**each(lambda x: x.to("meta"), arguments))] == [
        x.shape for x in wanted
    ]

    def loss(value):
        advantage, target = function(**arguments | {"state_value": value})
        assert (advantage.requires_grad, target.requires_grad) == (False, False)
        return (value * target).sum()

    for run in loss, functools.partial(checkpoint, loss, use_reentrant=False):
        value = arguments["state_value"].clone().requires_grad_()
        assert torch.equal(*torch.autograd.grad(run(value), value), wanted[1])


def test_tangents_and_transforms_are_refused_instead_of_dropped():
    arguments = arguments_of(gae)
    reward = arguments.pop("reward")
    assert_refuses_transforms("gae", lambda x: gae(**arguments, reward=x), reward)


def test_compiles_whole_and_once_for_any_size_and_tensor_factor(device):
    def estimate(first, second):
        return *gae(**first), *vtrace(**second)

    compiled = compiled_once(estimate)
    for shape, gamma in ((5, 9, 1), 0.9), ((7, 12, 1), 0.8):
        first, second = (arguments_of(function, device, shape) for function in (gae, vtrace))
        first["gamma"] = torch.tensor(gamma, device=device)
        first["state_value"].requires_grad_()
        results = compiled(first, second)
        assert_same(results, estimate(first, second))
        assert not any(result.requires_grad for result in results)


def test_promotion_and_whole_numbers_compile(device):
    arguments = arguments_of(gae, device) | {"lmbda": 1, "terminated": None}
    arguments["reward"] = arguments["reward"].half()
    compiled = torch.compile(gae, fullgraph=True, backend="aot_eager")
    assert_same(compiled(**arguments), gae(**arguments))


@both
def test_passes_opcheck(device, function):
    tensors = [x for x in arguments_of(function, device).values() if torch.is_tensor(x)]
    tensors[0].requires_grad_()
    factors = [0.0, torch.tensor(0.9, device=device), 0.8, None, 0.7, None]
    operator = getattr(torch.ops.torchkeel, function.__name__).default
    torch.library.opcheck(operator, (*tensors, 1, *factors[: 4 if function is gae else 6]))


def test_many_threads_may_call_at_once(device):
    calls = [arguments_of(vtrace, device, (40, 9 + seed, 1), seed=seed) for seed in range(8)] * 4
    for arguments, results in in_many_threads(lambda call: vtrace(**call), calls):
        assert_same(results, vtrace(**arguments))


ON_THREADS_AND_AFTER_FORK = """
import torch
from torchkeel.rnn import gae

def run():
    return [x.numpy().tobytes() for x in gae(0.9, 0.8, *floats, done)]

floats, done = torch.randn(3, 700, 100, 1), torch.rand(700, 100, 1) < 0.1
"""


@pytest.mark.any_torch
def test_cpu_gives_the_same_bytes_on_any_number_of_threads_and_after_fork():
    assert_same_on_any_threads_and_after_fork(ON_THREADS_AND_AFTER_FORK)


def on_gpu(function, seed):
    gamma = torch.tensor(0.9 - seed / 10, device="cuda")
    return arguments_of(function, "cuda", (300, 130, 1), seed=seed) | {"gamma": gamma}


@pytest.mark.gpu
def test_work_is_queued_on_the_current_stream_and_nothing_waits():
    results = on_a_busy_side_stream(lambda call: gae(**call), on_gpu(gae, 1), on_gpu(gae, 0))
    assert_same(results, gae(**on_gpu(gae, 0)))


@both
@pytest.mark.gpu
def test_cuda_graph_replays_with_new_inputs_and_a_new_gamma(function):
    first, *others = (on_gpu(function, seed) for seed in range(3))
    for later, results in replays(lambda call: function(**call), first, others):
        assert_same(results, function(**later))


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8], ids=str)
def test_flags_may_be_numbers(device, function, dtype):
    arguments = arguments_of(function, device)
    numbers = {name: 2 * arguments[name].to(dtype) for name in ("done", "terminated")}
    assert_same(function(**arguments | numbers), function(**arguments))
