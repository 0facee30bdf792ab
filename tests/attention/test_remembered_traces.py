"""A repeated call is not traced again, and a modification that has changed always is."""

import dataclasses
import functools
import gc
import math
import types
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from torchkeel.attention import (
    _tracer,
    and_masks,
    create_block_mask,
    decode,
    flex_attention,
    mods,
    varlen_attn,
)
from torchkeel.attention._tracer import memo

HEADS, LENGTH = 2, 12
GAIN = 1.0


@pytest.fixture
def x(device):
    generator = torch.Generator().manual_seed(0)
    return torch.randn(1, HEADS, LENGTH, 16, generator=generator).to(device)


@pytest.fixture(autouse=True)
def no_earlier_calls(monkeypatch):
    monkeypatch.setattr(memo, "_PAUSE", 0)  # A pause would hide a fingerprint that misses a change.
    for table in "_traces", "_frozen", "_pauses":
        monkeypatch.setattr(memo, table, {})


@pytest.fixture
def traces(monkeypatch):
    """Gets an item for each trace."""
    seen, run = [], _tracer._run
    monkeypatch.setattr(_tracer, "_run", lambda *arguments: seen.append(1) or run(*arguments))
    return seen


def assert_follows(x, score_mod):
    """The call gives what the function gives now, on real tensors."""
    h, q, k = [torch.arange(size, device=x.device) for size in (HEADS, LENGTH, LENGTH)]
    scores = (x @ x.mT).double() / 4
    scores = score_mod(scores, h[:1], h[:, None, None], q[:, None], k)
    for _ in range(2):
        output = flex_attention(x, x, x, score_mod)
        torch.testing.assert_close(output, scores.softmax(-1).float() @ x, atol=5e-3, rtol=0)


def ready_made(device, length):
    ids = torch.arange(length, device=device) // 5
    offset = torch.ones((), dtype=torch.int32, device=device)
    yield {"mask_mod": mods.causal()}
    yield {"mask_mod": mods.sliding_window(4) | mods.sinks(2), "score_mod": mods.soft_cap(5.0)}
    yield {"mask_mod": mods.documents(ids) & ~mods.prefix_lm(3), "score_mod": mods.alibi(HEADS)}
    yield {"mask_mod": mods.shift_mask(mods.causal(), offset)}
    yield {"mask_mod": mods.neighbourhood((4, 4), (2, 2))}
    yield {"score_mod": mods.chain(mods.relative_bias(offset.new_ones(5).float()), mods.alibi(2))}
    yield {"mask_mod": and_masks(lambda b, h, q, k: ids[q] == ids[k], mods.causal())}
    yield {"score_mod": lambda s, b, h, q, k: torch.where(k <= q, s * math.log(2), -math.inf)}


def test_new_modifications_of_the_same_form_are_not_traced_again(x, traces):
    for options in ready_made(x.device, LENGTH):
        flex_attention(x, x, x, **options)
    first = len(traces)
    for options in ready_made(x.device, LENGTH + 3):
        flex_attention(x, x, x, **options)
    assert len(traces) == first == 8


def test_every_function_remembers(x, traces):
    def mask_mod(b, h, q, k):
        return q - k < 5

    lengths = torch.tensor([0, LENGTH], device=x.device)
    packed = x[0].transpose(0, 1)
    for _ in range(3):
        block_mask = create_block_mask(mask_mod, None, None, LENGTH, LENGTH, x.device)
        flex_attention(x, x, x, block_mask=block_mask)
        varlen_attn(packed, packed, packed, lengths, mask_mod=mask_mod)
        decode(x[:, :, :1], x, x, lengths[1:], mask_mod=mask_mod)
    assert len(traces) == 1


def test_a_changed_closure_or_default_counts(x):
    def score_mod(s, b, h, q, k, shift=0.0, *, power=1):
        return s * gain + shift * k**power

    for gain in 1, 1.0, 2.0, 0.0, -0.0, True, 3, x.new_tensor(0.5):  # noqa: B007
        assert_follows(x, score_mod)
    score_mod.__defaults__ = (0.1,)
    assert_follows(x, score_mod)
    score_mod.__kwdefaults__["power"] = 2
    assert_follows(x, score_mod)


def scaled(s):
    return s * GAIN


def test_a_changed_global_helper_or_code_counts(x, monkeypatch):
    def score_mod(s, b, h, q, k):
        return sum(scaled(s) for _ in range(2))

    assert_follows(x, score_mod)
    monkeypatch.setitem(globals(), "GAIN", 0.25)
    assert_follows(x, score_mod)
    monkeypatch.setattr(scaled, "__code__", (lambda s: -s).__code__)
    assert_follows(x, score_mod)
    monkeypatch.setitem(globals(), "scaled", torch.tanh)
    assert_follows(x, score_mod)
    monkeypatch.setitem(globals(), "sum", lambda parts: next(parts) * 9)
    assert_follows(x, score_mod)


@dataclasses.dataclass(slots=True)
class Slots:
    size: float = 1.0


class Layer(nn.Module):
    size = 1.0

    def score_mod(self, s, b, h, q, k):
        return s * self.size


class Computed:
    def __init__(self):
        self.stored = {}

    size = property(lambda self: self.stored["size"], lambda self, x: self.stored.update(size=x))


OWNERS = {
    "namespace": types.SimpleNamespace,
    "slots": Slots,
    "layer": Layer,
    "property": Computed,
    "module": lambda: types.ModuleType("settings"),
    "class": lambda: type("Settings", (), {}),
    "function": lambda: lambda: None,
    "partial": lambda: functools.partial(abs),
    "mask": mods.causal,
    "tensor": lambda: torch.ones(1),
}


@pytest.mark.parametrize("kind", OWNERS)
def test_a_changed_attribute_counts_however_it_is_reached(x, kind):
    owner, other = OWNERS[kind](), None
    score_mods = [
        lambda s, b, h, q, k: s * owner.size,
        lambda s, b, h, q, k: s * (other or owner).size,
        lambda s, b, h, q, k: s * (lambda alias: alias.size)(owner),
        lambda s, b, h, q, k: s * getattr(owner, "size", 0),
        *([owner.score_mod] if kind == "layer" else []),
    ]
    for owner.size in 1.0, 0.25:
        for score_mod in score_mods:
            assert_follows(x, score_mod)


def test_a_method_that_reads_plain_attributes_is_remembered(x, traces):
    for _ in range(2):
        flex_attention(x, x, x, Layer().score_mod)
    assert len(traces) == 1


def test_a_mask_that_is_given_another_function_counts(x):
    mask = mods.causal()
    around = mods.shift_mask(mask, 0)
    for function in mods.causal().function, mods.sinks(1).function:
        mask.function = function
        wanted = flex_attention(x, x, x, mask_mod=function)
        for mask_mod in [mask, around] * 3:
            torch.testing.assert_close(flex_attention(x, x, x, mask_mod=mask_mod), wanted)


def test_a_changed_container_counts(x):
    state = {"gains": [1.0]}

    def score_mod(s, b, h, q, k):
        return s * state["gains"][-1]

    assert_follows(x, score_mod)
    state["gains"].append(0.5)
    assert_follows(x, score_mod)
    state["gains"][-1] = state
    state["gains"].append(2.0)
    assert_follows(x, score_mod)


READS = {
    "element": lambda table, k: table[k % 3],
    "float": lambda table, k: float(table.sum()),
    "branch": lambda table, k: 1 if table[0] > 1 else 0,
    "list": lambda table, k: table.tolist()[0],
    "range": lambda table, k: len(range(table[1].long())),
    "math": lambda table, k: math.sqrt(table[0]),
    "derived": lambda table, k: (table * 2)[k % 3],
    "size": lambda table, k: table.size(0),
    "len": lambda table, k: len(table),
    "stride": lambda table, k: table.stride(0),
    "dtype": lambda table, k: int(table.dtype == torch.float16),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", READS)
def test_a_changed_tensor_counts_however_it_is_read(x, kind, mode):
    read = READS[kind]

    def score_mod(s, b, h, q, k):
        return s + read(table, k) * (k % 4) / 8

    with mode():
        table = x.new_tensor([0.0, 1.0, 2.0])
        assert_follows(x, score_mod)
        table.data.add_(3)
        assert_follows(x, score_mod)
        table = torch.arange(10.0, device=x.device)[::2]
        assert_follows(x, score_mod)
        table = table.half()
        assert_follows(x, score_mod)


def test_the_length_of_a_reduced_row_counts(x):
    def score_mod(s, b, h, q, k):
        return s * rows[h].sum(-1)

    for columns in 2, 3:
        rows = x.new_ones(HEADS, columns) / 4
        assert_follows(x, score_mod)


def test_a_scalar_that_was_minus_infinity_may_change(x):
    fill = torch.tensor(-math.inf)

    def score_mod(s, b, h, q, k):
        return torch.where(k <= q, s, fill)

    assert_follows(x, score_mod)
    fill.fill_(5.0)
    assert_follows(x, score_mod)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("read", [int, float, bool, math.sqrt, lambda n: (2, 3)[n]])
def test_a_scalar_that_python_reads_may_change(x, read, mode):
    with mode():
        number = torch.tensor(0)
        for value in 0, 1:
            number.fill_(value)
            assert_follows(x, lambda s, b, h, q, k: s * (read(number) / 2))


def test_two_tensors_may_replace_one_that_was_captured_twice(x):
    def score_mod(s, b, h, q, k):
        return s * first[h] + second[h] * k

    first = second = x.new_tensor([0.5, 0.25])
    assert_follows(x, score_mod)
    second = -first
    assert_follows(x, score_mod)


def test_a_modification_with_a_side_effect_runs_on_every_call(x):
    calls, count = [], 0

    def extends(s, b, h, q, k, calls=calls):
        calls += [None]
        return s

    def counts(s, b, h, q, k):
        nonlocal count
        count += 1
        return s

    for _ in range(3):
        calls.clear()
        flex_attention(x, x, x, extends)
        flex_attention(x, x, x, counts)
        assert calls == [None]
    assert count == 3


def test_gradients_follow_the_grad_mode_and_the_capture(x):
    table = x.new_ones(HEADS)

    def score_mod(s, b, h, q, k):
        return s * table[h]

    def detached(s, b, h, q, k):
        return s * table[h].detach()

    for _ in range(2):
        for trains in False, True:
            table.requires_grad_(trains)
            with torch.no_grad():
                flex_attention(x, x, x, score_mod)
            assert flex_attention(x, x, x, score_mod).requires_grad == trains
            assert not flex_attention(x, x, x, detached).requires_grad


def test_a_remembered_trace_keeps_no_tensor_alive(x):
    slopes = x.new_ones(HEADS)
    flex_attention(x, x, x, mods.alibi(slopes))
    reference = weakref.ref(slopes)
    del slopes
    gc.collect()
    assert reference() is None


def test_a_default_device_costs_no_trace_and_another_mode_sees_every_call(x, traces):
    seen = []

    class Watcher(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **(kwargs or {}))

    wanted = flex_attention(x, x, x, mods.soft_cap(2.0))
    with torch.device("meta"):
        assert torch.equal(flex_attention(x, x, x, mods.soft_cap(2.0)), wanted)
        assert len(traces) == 1
        with Watcher():
            assert torch.equal(flex_attention(x, x, x, mods.soft_cap(2.0)), wanted)
    assert {torch.tanh, torch.ops.torchkeel.flex_attention.default} <= set(seen)


def test_a_modification_that_cannot_be_remembered_is_looked_at_again_later(x, traces, monkeypatch):
    monkeypatch.setattr(memo, "_PAUSE", 2)

    def score_mod(s, b, h, q, k):
        return s * settings.size

    for settings in Computed(), Slots():
        settings.size = 0.5
        for _ in range(4):
            flex_attention(x, x, x, score_mod)
    assert len(traces) == 4 + 2 + 1
