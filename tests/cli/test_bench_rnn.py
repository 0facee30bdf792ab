import sys
from types import SimpleNamespace

import pytest
import torch

from torchkeel import rnn
from torchkeel.bench.rnn import GROUPS, PUBLISHED, ROWS, Recurrent
from torchkeel.testing.rnn import reference
from torchkeel.testing.rnn.layers import Shape

SHAPES = tuple((cell, 40, 9, 8) for cell in ("LSTM", "GRU"))


@pytest.mark.any_torch
def test_one_run_gives_tables_and_json(tables_and_json, device, monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # Other tests are using the cores.
    rows = [row for row in ROWS if row != "torchrl"] if device == "cuda" else ("cpu", "step", "gae")
    options = ["--row", *rows, "--workload", "lstm:20x9x8", "--repeats", 1]
    out, report = tables_and_json("bench", "rnn", "--device", device, *options)

    assert {each["row"] for each in report["comparisons"]} == set(rows)
    fields = {case["group"]: case["contenders"] for case in report["cases"]}
    for each in report["comparisons"]:
        field, measure = fields[each["group"]], each["measure"]
        ratio = min(field[peer][measure] for peer in each["peers"]) / field[each["ours"]][measure]
        assert each["geometric_mean"] == pytest.approx(ratio)
        assert f"{ratio:.2f}x" in out
        assert all(0 < entry["share_of_tolerance"] <= 1 for entry in field.values())


def torchrl_layer(x, *rest, input_precision):
    """TorchRL's conventions: batch-first, and a state at each step, of which the first starts."""
    *states, w_ih, w_hh, b_ih, b_hh, is_init = rest
    names = "weight_ih_l0", "weight_hh_l0", "bias_ih_l0", "bias_hh_l0"
    weights = dict(zip(names, (w_ih, w_hh, b_ih, b_hh), strict=True))
    by_step = tuple(state.transpose(0, 1).unsqueeze(2) for state in states)
    first = tuple(state[None, :, 0] for state in states)
    inputs = reference.Inputs(weights, x.transpose(0, 1), {}, first, is_init.T, by_step)
    output, last = reference.step_loop(inputs)
    return output.transpose(0, 1), *[None] * (len(states) - 1), *(part[0] for part in last)


def test_layer_contenders_are_right_and_leave_torch_flags_alone(measured, monkeypatch):
    def flags():
        return torch.backends.cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32

    kernels = SimpleNamespace(lstm_triton=torchrl_layer, gru_triton=torchrl_layer)
    monkeypatch.setitem(sys.modules, "torchrl.modules.tensordict_module._rnn_triton", kernels)
    monkeypatch.setattr("torchkeel.bench.harness.is_installed", lambda peer: True)
    before = flags()
    for entries in measured(Recurrent("cpu", shapes=SHAPES).declare()["layers"]).rows.values():
        assert [entry["problem"] for entry in entries.values()] == [None] * 9
        assert all(entry["milliseconds"] > 0 for entry in entries.values())
    assert flags() == before


def test_layer_that_ignores_resets_gets_no_time_and_its_row_no_mean(measured, monkeypatch):
    forward = rnn.GRU.forward
    monkeypatch.setattr(rnn.GRU, "forward", lambda self, x, hx, resets: forward(self, x, hx))
    result = measured(Recurrent("cpu", rows=("cudnn",), shapes=SHAPES).declare()["layers"])
    summary, wrong = result.summary(*result.comparisons), result.rows["GRU 40x9, 8"]["tf32"]
    assert [ratio is None for ratio in summary["ratios"].values()] == [False, True]
    assert summary["geometric_mean"] is summary["met"] is wrong["milliseconds"] is None
    assert wrong["problem"].startswith("wrong")


def test_published_layers_run_in_their_own_dtypes_beside_torchs(measured, monkeypatch):
    shape = Shape("LSTM", 3, 5, 8, features=4, layers=2, bidirectional=True)
    monkeypatch.setitem(PUBLISHED, shape, "bfloat16")
    monkeypatch.setitem(GROUPS, "real", GROUPS["real"]._replace(shapes=[shape]))
    result = measured(Recurrent("cpu", rows=("real",)).declare()["real"])
    entries = result.rows["LSTM 3x5, 8, bfloat16"]
    assert [1e-3 < entries[name]["relative_error"] < 0.1 for name in entries] == [True] * 2


@pytest.mark.parametrize("is_right", [True, False])
def test_packed_batch_must_have_the_gradients_of_the_padded_one(measured, monkeypatch, is_right):
    if not is_right:
        pack = torch.nn.utils.rnn.pack_padded_sequence
        short = lambda x, lengths: pack(x, lengths.clamp(max=8))  # noqa: E731
        monkeypatch.setattr("torchkeel.bench.rnn.contenders.pack_padded_sequence", short)
    result = measured(Recurrent("cpu", rows=("packed",), shapes=SHAPES).declare()["packed"])
    for entries in result.rows.values():
        assert [not each["problem"] for each in entries.values()] == [is_right, True]
