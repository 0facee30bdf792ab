"""Which mode a layer takes: its argument, the setter, the environment, then torch's flags."""

import contextlib
import runpy

import pytest
import torch
from operator_rules import OperatorSpy
from torch._subclasses import FakeTensorMode
from twins import INPUTS, assert_same, evaluate, make, random_arguments, with_gradients

from torchkeel.rnn import _precision, get_precision, resolve_precision, set_precision

VARIABLE = "TORCHKEEL_RNN_PRECISION"
SETTINGS = [("generic", "all"), *(("cuda", op) for op in ("all", "matmul", "conv", "rnn"))]

needs_cudnn = pytest.mark.skipif(
    not torch.backends.cudnn.is_available(), reason="needs a CUDA build of torch"
)


def settings():
    return [torch._C._get_fp32_precision_getter(*key) for key in SETTINGS]


@pytest.fixture(autouse=True)
def defaults(monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    before = settings()
    yield
    set_precision(None)
    torch.backends.cudnn.enabled = torch.backends.cudnn.allow_tf32 = True
    torch.backends.cuda.matmul.allow_tf32 = False
    for key, value in zip(SETTINGS, before, strict=True):
        torch._C._set_fp32_precision_setter(*key, value)


def test_argument_wins_over_the_setter_which_wins_over_the_environment(monkeypatch):
    assert get_precision() == "auto"
    monkeypatch.setenv(VARIABLE, "tf32x3")
    assert (get_precision(), resolve_precision()) == ("tf32x3", "tf32x3")
    set_precision("ieee")
    assert (get_precision(), resolve_precision()) == ("ieee", "ieee")
    assert resolve_precision("tf32") == "tf32"
    set_precision("auto")
    assert get_precision() == "auto"
    set_precision(None)
    assert get_precision() == "tf32x3"


def test_unknown_mode_is_refused_with_its_source(monkeypatch):
    with pytest.raises(ValueError, match=r"set_precision: mode must be .* got 'fast'"):
        set_precision("fast")
    monkeypatch.setenv(VARIABLE, "TF32")
    with pytest.raises(ValueError, match=f"{VARIABLE} must be .* got 'TF32'"):
        resolve_precision()


@needs_cudnn
@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ({}, "tf32"),
        ({"cudnn.allow_tf32": False}, "ieee"),
        ({"cudnn.allow_tf32": False, "cuda.matmul.allow_tf32": True}, "ieee"),
        ({"cudnn.rnn.fp32_precision": "ieee"}, "ieee"),
        ({"cudnn.conv.fp32_precision": "ieee"}, "tf32"),
        ({"cudnn.rnn.fp32_precision": "none", "cudnn.fp32_precision": "ieee"}, "ieee"),
        ({"cudnn.rnn.fp32_precision": "none", "cudnn.fp32_precision": "tf32"}, "tf32"),
        ({"cudnn.enabled": False}, "ieee"),
        ({"cudnn.enabled": False, "cuda.matmul.allow_tf32": True}, "tf32"),
        ({"cudnn.enabled": False, "cuda.matmul.fp32_precision": "tf32"}, "tf32"),
    ],
    ids=str,
)
def test_auto_uses_tf32_only_where_torchs_layer_would(flags, wanted):
    for path, value in flags.items():
        *owners, name = path.split(".")
        owner = torch.backends
        for part in owners:
            owner = getattr(owner, part)
        setattr(owner, name, value)
    before = settings()
    assert resolve_precision() == wanted
    assert settings() == before


def test_auto_is_exact_when_nvidias_override_forbids_tf32(monkeypatch):
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert runpy.run_path(_precision.__file__)["resolve_precision"]() == "ieee"


@needs_cudnn
def test_compiled_code_follows_later_changes(monkeypatch):
    modes = ["ieee", "tf32x3", "tf32"]

    @torch.compile(fullgraph=True, backend="eager")
    def compiled(zero):
        return zero + modes.index(resolve_precision())

    def mode():
        return modes[compiled(torch.tensor(0))]

    assert mode() == "tf32"
    torch.backends.cudnn.allow_tf32 = False
    assert mode() == "ieee"
    monkeypatch.setenv(VARIABLE, "tf32x3")
    assert mode() == "tf32x3"
    set_precision("tf32")
    assert mode() == "tf32"


def precision_of(operator, arguments, results):
    names = [argument.name for argument in operator._schema.arguments]
    return arguments[names.index("precision")]


@pytest.mark.gpu
def test_backward_pass_keeps_the_mode_of_its_forward_pass():
    layer = make("LSTM", "cuda", precision="auto", num_layers=2)
    arguments = random_arguments(layer)
    wanted = evaluate(make("LSTM", "cuda", num_layers=2), arguments)
    for observer in contextlib.nullcontext(), OperatorSpy(precision_of):
        with observer:
            set_precision("ieee")
            results = layer(**arguments)
            set_precision("tf32")
            assert_same(with_gradients(results, layer, arguments), wanted)
    assert observer.seen == ["ieee"] * 4


@needs_cudnn
@pytest.mark.parametrize(
    ("place", "dtype", "own", "wanted"),
    [
        ("cuda", torch.float32, "auto", "tf32"),
        ("cuda", torch.float32, "tf32x3", "tf32x3"),
        ("cuda", torch.bfloat16, "tf32", "ieee"),
        ("cpu", torch.float32, "tf32", "ieee"),
    ],
)
def test_only_float32_on_a_gpu_has_modes(place, dtype, own, wanted):
    layer = make("GRU", precision=own)
    with FakeTensorMode(), torch.no_grad(), OperatorSpy(precision_of) as modes:
        weights = {
            name: torch.empty(weight.shape, device=place, dtype=dtype)
            for name, weight in layer.named_parameters()
        }
        input = torch.empty(2, 3, INPUTS, device=place, dtype=dtype)
        torch.func.functional_call(layer, weights, input)
    assert modes.seen == [wanted]
