"""Tensor parallelism, DDP and FSDP2 against a model in one process."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from ranks import assert_close, on_every_rank, whole, with_four, with_two, with_two_and_four
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.nn.parallel import DistributedDataParallel

from torchkeel import rnn
from torchkeel.attention import flex_attention, mods
from torchkeel.distributed import ColwiseParallel, RowwiseParallel
from torchkeel.sparse import SparseLinear, load_, save, sparsify_

STYLES = {"columns": ColwiseParallel, "rows": RowwiseParallel}


@functools.cache
def line():
    return init_device_mesh("cpu", (dist.get_world_size(),))


@functools.cache
def square():
    return init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))


def sparse(inputs, outputs, bias=True):
    return SparseLinear.from_dense(nn.Linear(inputs, outputs, bias))


def sharded(module, plan, mesh=None):
    return parallelize_module(copy.deepcopy(module), mesh or line(), plan)


def assert_same_gradients(model, reference):
    for actual, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(whole(actual.grad), expected.grad)


def assert_same(model, reference, x):
    results = []
    for module in (model, reference):
        input = x.clone().requires_grad_()
        output = whole(module(input))
        output.backward(torch.arange(output.numel()).view_as(output).sin())
        results.append((output, input.grad))
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)
    assert_same_gradients(model, reference)


@with_two_and_four
@pytest.mark.parametrize("name", STYLES)
@pytest.mark.parametrize("sizes", [(512, 256, True), (47, 5, True), (80, 70, False)], ids=str)
@on_every_rank
def test_sharded_layer_gives_the_whole_layers_output_and_gradients(ranks, name, sizes):
    layer = sparse(*sizes)
    style = STYLES[name](input_layouts=Replicate(), output_layouts=Replicate())
    model = sharded(layer, style)
    # Columns of very different sizes would show a scale that is not the whole row's.
    assert_same(model, layer, torch.randn(2, 3, sizes[0]) * torch.linspace(0.1, 9, sizes[0]))
    assert torch.equal(model.dequantize().full_tensor(), layer.dequantize())
    assert model(torch.empty(0, sizes[0])).shape == (0, sizes[1])
    if sizes[0] == 512:
        assert model.values.numel() * ranks == layer.values.numel()


@with_two_and_four
@on_every_rank
def test_columns_feed_rows_in_a_plan_that_also_has_dense_layers(ranks):
    layers = sparse(32, 64), nn.ReLU(), sparse(64, 32), nn.Linear(32, 16), nn.Linear(16, 8)
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    plan |= {"3": ColwiseParallel(), "4": RowwiseParallel()}
    model = nn.Sequential(*layers)
    assert_same(sharded(model, plan), model, torch.randn(5, 32))


@with_two
@on_every_rank
def test_sequence_parallel_layouts_and_autocast_match_one_process(ranks):
    reference = nn.Sequential(sparse(32, 64), sparse(64, 32))
    plan = {"0": ColwiseParallel(input_layouts=Shard(1), use_local_output=False)}
    model = sharded(reference, plan | {"1": RowwiseParallel(output_layouts=Shard(1))})
    x = torch.randn(2, 6, 32)

    def own(tensor):
        return tensor.chunk(2, 1)[dist.get_rank()]

    output, expected = model(own(x)), reference(x)
    assert_close(output, own(expected))
    output.square().sum().backward()
    expected.square().sum().backward()
    assert_same_gradients(model, reference)
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(model(own(x)), own(reference(x)))


@with_two
@on_every_rank
def test_weights_come_from_the_source_rank(ranks):
    layers = [sparse(32, 8) for _ in range(2)]
    model = parallelize_module(copy.deepcopy(layers[dist.get_rank()]), line(), ColwiseParallel())
    assert torch.equal(model.dequantize().full_tensor(), layers[0].dequantize())
    assert torch.equal(model.bias.full_tensor(), layers[0].bias)


@pytest.mark.any_torch
@with_two
@on_every_rank
def test_sharded_layers_compile_as_one_graph(ranks):
    reference = nn.Sequential(sparse(32, 64), sparse(64, 32))
    model = sharded(reference, {"0": ColwiseParallel(), "1": RowwiseParallel()})
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    assert_same(compiled, reference, torch.randn(5, 32))


@with_four
@on_every_rank
def test_distributed_checkpoint_loads_into_another_sharding_built_on_meta(ranks, tmp_path):
    layer = sparse(96, 70)
    dcp.save(sharded(layer, ColwiseParallel()).state_dict(), checkpoint_id=tmp_path)
    style = RowwiseParallel(input_layouts=Replicate())
    model = parallelize_module(SparseLinear(96, 70, device="meta"), square()["tensor"], style)
    model.to_empty(device="cpu")
    model.meta.zero_()
    model.values.view(torch.uint8).fill_(1)  # As memory that was never written may be.
    state = model.state_dict()
    assert state.keys() == {"weight", "weight_scale", "bias"}
    dcp.load(state, checkpoint_id=tmp_path)
    model.load_state_dict(state)
    assert_same(model, layer, torch.randn(3, 96))

    with pytest.raises(RuntimeError, match=r'(?s)Missing .*"weight".*Unexpected .*"values"'):
        model.load_state_dict(state | layer.state_dict() | {"bias": state["bias"], "weight": None})
    with pytest.raises(RuntimeError, match=r"weight must have shape \[70, 96\], got \[1\]"):
        model.load_state_dict(state | {"weight": torch.ones(1)})
    for function in (save, load_):
        with pytest.raises(TypeError, match="must be a whole tensor, got a DTensor"):
            function(model, tmp_path)


@with_two_and_four
@on_every_rank
def test_one_ranks_wrong_layer_or_input_raises_on_every_rank(ranks):
    is_wrong = dist.get_rank() == 1
    with pytest.raises(ValueError, match="the layer must be the same on every rank"):
        sharded(sparse(32, 8 + is_wrong), ColwiseParallel())
    with pytest.raises(ValueError, match=f"groups of 4, got 36 features for {ranks} ranks"):
        sharded(sparse(36, 8), RowwiseParallel())
    for style, width in [(ColwiseParallel(), 32), (RowwiseParallel(), 32 // ranks)]:
        model, x = sharded(sparse(32, 8), style), torch.ones(3, width)
        for wrong, error, message in [
            (x[:2], ValueError, "input's shape must be the same on every rank"),
            (x[:, :4], ValueError, r"\[3, 4\]"),
            (x[0, 0], ValueError, r"got shape \[\]"),
            (x.half(), ValueError, "dtypes of input and output must be the same"),
            (x.long(), ValueError, "got torch.int64"),
            (None, TypeError, "input must be a tensor"),
        ]:
            with pytest.raises(error, match=message):
                model(wrong if is_wrong else x)
        with pytest.raises(TypeError, match="not sharded"):
            parallelize_module(model, line(), style)


class Everything(nn.Module):
    """The sparse layers come first, so that no rounding elsewhere can move an input of theirs."""

    def __init__(self):
        super().__init__()
        self.up, self.down = sparse(16, 32), sparse(32, 16)
        self.projection = nn.Linear(16, 48)
        self.table = nn.Parameter(torch.randn(2, 9))
        self.lstm = rnn.LSTM(16, 8, batch_first=True)
        self.gru = rnn.GRU(8, 4, num_layers=2, batch_first=True, bidirectional=True)

    def forward(self, x):
        resets = x[..., 0] > 1
        heads = self.projection(self.down(self.up(x))).unflatten(2, (3, 2, 8))
        bias = mods.relative_bias(self.table)
        x = flex_attention(*heads.permute(2, 0, 3, 1, 4), bias, mask_mod=mods.causal())
        x, _ = self.lstm(x.transpose(1, 2).flatten(2), resets=resets)
        return self.gru(x)[0]


def assert_trains_alike(model, reference, mesh):
    """Two steps, so that the second reads what the first wrote."""
    for _ in range(2):
        x = torch.randn(4, 12, 16)
        output, expected = model(x.chunk(mesh.size())[mesh.get_local_rank()]), reference(x)
        assert_close(output, expected.chunk(mesh.size())[mesh.get_local_rank()])
        output.square().mean().backward()
        expected.square().mean().backward()
        assert_same_gradients(model, reference)
        for module in (model, reference):
            with torch.no_grad():
                for parameter in module.parameters():
                    parameter.mul_(0.5)
            module.zero_grad()


@with_two_and_four
@on_every_rank
def test_ddp_gives_single_process_gradients_from_the_first_ranks_weights(ranks):
    reference, other = Everything(), Everything()
    model = DistributedDataParallel(other if dist.get_rank() else copy.deepcopy(reference))
    assert_trains_alike(model, reference, line())


def with_fsdp(model, mesh):
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    return model


@with_two_and_four
@on_every_rank
def test_fsdp2_gives_single_process_gradients(ranks):
    reference = Everything()
    assert_trains_alike(with_fsdp(copy.deepcopy(reference), line()), reference, line())


@with_four
@on_every_rank
def test_fsdp2_combines_with_tensor_parallelism(ranks):
    reference, mesh = Everything(), square()
    model = sharded(reference, {"up": ColwiseParallel(), "down": RowwiseParallel()}, mesh["tensor"])
    assert_trains_alike(with_fsdp(model, mesh["data"]), reference, mesh["data"])


@pytest.mark.parametrize(
    ("ranks", "kind"),
    [(2, "cpu"), pytest.param((1, "nccl", "spawn"), "cuda", marks=pytest.mark.gpu)],
    indirect=["ranks"],
)
@on_every_rank
def test_styles_dtensor_attention_and_ddp_in_bfloat16_match_one_process(ranks, kind):
    mesh = init_device_mesh(kind, (ranks,))
    layer = sparse(256, 256).to(kind, torch.bfloat16)
    x = torch.randn(1, 130, 256).to(kind, torch.bfloat16)
    expected = layer(x)
    torch.testing.assert_close(DistributedDataParallel(layer)(x), expected)
    style = RowwiseParallel(input_layouts=Replicate())
    torch.testing.assert_close(sharded(layer, style, mesh)(x), expected)

    def attend(projected):
        heads = projected.unflatten(2, (4, 64)).transpose(1, 2)
        return flex_attention(heads, heads, heads, mods.alibi(4))

    projected = sharded(layer, ColwiseParallel(use_local_output=False), mesh)(x)
    torch.testing.assert_close(projected.full_tensor(), expected)
    torch.testing.assert_close(attend(projected).full_tensor(), attend(projected.full_tensor()))


@with_two_and_four
@pytest.mark.parametrize("trainable", [False, True])
@on_every_rank
def test_fsdp2_refuses_ranks_that_calibrated_on_different_batches(ranks, trainable):
    dense = nn.Sequential(nn.Linear(40, 24, bias=False), nn.LayerNorm(24))
    batches, mesh = torch.randn(2, 16, 40), square() if ranks == 4 else line()
    own = batches[int(dist.get_rank() == ranks - 1)]
    model = sparsify_(copy.deepcopy(dense), calibration=[own], trainable=trainable)
    with pytest.raises(ValueError, match=r"different patterns in '0'\. Calibrate on the same"):
        fully_shard(model, mesh=mesh)

    model = sparsify_(dense, calibration=[batches[0]], trainable=trainable)
    expected = model(own)
    fully_shard(copy.deepcopy(model).to("meta" if dist.get_rank() else "cpu"), mesh=mesh)
    assert torch.equal(fully_shard(model, mesh=mesh)(own), expected)


@with_two
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
@on_every_rank
def test_trainable_layers_train_as_in_one_process_and_freeze(ranks, wrapper):
    dense = nn.Sequential(nn.Linear(40, 25), nn.ReLU(), nn.Linear(25, 8, bias=False))
    reference = sparsify_(dense, "magnitude", trainable=True)
    model, inputs = copy.deepcopy(reference), torch.randn(ranks, 2, 6, 40)
    if wrapper == "ddp":
        model = DistributedDataParallel(model)
    else:
        for module in (model[0], model):
            fully_shard(module, mesh=line())
    for each, batches in (model, inputs[dist.get_rank()]), (reference, inputs.flatten(0, 1)):
        torch.stack([each(batch) for batch in batches]).square().mean().backward()
    assert_same_gradients(model, reference)
    torch.optim.AdamW(model.parameters(), 0.01).step()
    expected = model(inputs)
    if wrapper == "fsdp":
        with pytest.raises(TypeError, match="sparsify_: the model must not be sharded"):
            sparsify_(model)
    options = StateDictOptions(full_state_dict=True)
    reference.load_state_dict(get_model_state_dict(model, options=options))
    assert torch.equal(sparsify_(reference)(inputs), expected)
