"""`save` and `load_`: round trips, other libraries' files, and damaged ones."""

import json
import os

import pytest
import torch
from tiny_models import (
    assert_rounds_to,
    keep_top_two,
    language_model,
    snapshot,
    sparse_model,
    sparse_names,
    token_batches,
)
from torch import nn

from torchkeel.sparse import CheckpointError, SparseLinear, load_, save, sparsify_

safetensors = pytest.importorskip("safetensors")
files = pytest.importorskip("safetensors.torch")

FILE = "sparse_model.safetensors"
FP8 = torch.float8_e4m3fn
LAYERS = [f"blocks.{block}.{name}" for block in range(3) for name in ("up", "down")]
LAST = LAYERS[-1]  # A fault here is found after everything else has been read.


def assert_refused(model, folder, message):
    before, modules = snapshot(model), list(model.modules())
    with pytest.raises(CheckpointError, match=message):
        load_(model, folder)
    assert snapshot(model) == before
    assert list(model.modules()) == modules


def rewrite(path, change=lambda tensors: None, **new_metadata):
    with safetensors.safe_open(path, "pt") as file:
        metadata = file.metadata()
    tensors = files.load(path.read_bytes())
    change(tensors)
    files.save_file(tensors, path, (metadata or {}) | new_metadata)


@pytest.fixture
def saved(tmp_path):
    save(sparse_model("cpu", seed=1), tmp_path)
    return tmp_path / FILE


@pytest.mark.parametrize("already_sparse", [False, True])
def test_round_trip_is_exact(device, tmp_path, already_sparse):
    source = sparse_model(device, 1, weight_dtype=torch.float8_e5m2, fast_accum=True)
    save(source, str(folder := tmp_path / "new" / "folder"))
    model = sparse_model(device) if already_sparse else language_model(device)
    with torch.inference_mode():
        assert load_(model, folder) is model
    (folder / FILE).write_bytes(b"")  # The model must not depend on the file any more.
    assert snapshot(model) == snapshot(source)
    assert model.head.weight is model.embedding.weight
    assert model.blocks[0].up.fast_accum
    (tokens,) = token_batches(device, 1)
    assert torch.equal(model(tokens), source(tokens))
    model(tokens).sum().backward()
    assert model.blocks[0].up.bias.grad.any()


def test_model_keeps_its_dtype_and_may_choose_the_accumulation(saved):
    model = load_(language_model("cpu").bfloat16(), saved, fast_accum=True)
    layer = model.blocks[0].up
    assert (layer.bias.dtype, layer.weight_scale.dtype) == (torch.bfloat16, torch.float32)
    assert layer.fast_accum


def test_shared_layers_overlapping_buffers_and_a_lone_layer_round_trip(tmp_path):
    def shared(seed):
        torch.manual_seed(seed)
        model, whole = nn.Sequential(*[nn.Linear(8, 8)] * 2), torch.randn(4, 4)
        for name, view in {"whole": whole, "part": whole[1:], "turned": whole.T}.items():
            model.register_buffer(name, view)
        return model

    lone = SparseLinear.from_dense(nn.Linear(8, 4))
    for source, model in [
        (sparsify_(shared(0), "magnitude"), shared(1)),
        (lone, SparseLinear(8, 4)),
    ]:
        save(source, tmp_path)
        assert snapshot(load_(model, tmp_path)) == snapshot(source)


def test_save_stores_tied_tensors_once_and_spares_the_dense_checkpoint(tmp_path):
    (dense := tmp_path / "model.safetensors").write_bytes(b"dense")
    save(sparse_model("cpu"), tmp_path)
    assert dense.read_bytes() == b"dense"
    assert (tmp_path / FILE).stat().st_mode == dense.stat().st_mode
    assert "head.weight" not in files.load_file(tmp_path / FILE)
    assert sparse_names(load_(language_model("cpu"), tmp_path)) == LAYERS


def test_failed_save_keeps_the_old_checkpoint(saved, monkeypatch):
    def fill_the_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(files, "save_file", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save(sparse_model("cpu"), saved.parent)
    assert saved.read_bytes() == before
    assert os.listdir(saved.parent) == [FILE]


def test_cut_off_file_names_the_tensor(saved, device):
    whole, model = saved.read_bytes(), language_model(device)
    start = 8 + int.from_bytes(whole[:8], "little")
    end = json.loads(whole[8:start])[f"{LAST}.values"]["data_offsets"][1]
    saved.write_bytes(whole[: start + end - 1])
    assert_refused(model, saved.parent, f"cut off in the tensor {LAST}.values")
    for length in (0, 5, start - 10):
        saved.write_bytes(whole[:length])
        assert_refused(model, saved.parent, f"{FILE} is cut off in its header")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (f"{LAST}.meta", None, "lacks {}"),
        ("blocks.2.norm.bias", None, "lacks {}"),
        ("embedding.weight", None, "lacks {}"),
        ("extra", lambda _: torch.ones(1), "no place for {}"),
        (f"{LAST}.values", lambda tensor: tensor[1:], "{} must have shape"),
        ("blocks.2.up.bias", lambda tensor: tensor[:1], r"{} must have shape \[48\], got \[1\]"),
        (f"{LAST}.values", lambda tensor: tensor.half(), "{} must be .* got torch.float16"),
        ("blocks.2.norm.bias", lambda tensor: tensor.int(), "{} must be .* got torch.int32"),
        (f"{LAST}.meta", lambda tensor: tensor.fill_(0x14), "{} is damaged"),
        (f"{LAST}.weight_scale", lambda tensor: tensor / 0, "{} must be finite, got inf"),
    ],
)
def test_mismatched_tensor_is_named(saved, device, name, change, message):
    def apply(tensors):
        tensor = tensors.pop(name, None)
        tensors.update({name: change(tensor)} if change else {})

    rewrite(saved, apply)
    assert_refused(language_model(device), saved, message.format(name))


def test_mismatched_model_is_refused(saved):
    # Both widths pad to the same packed width.
    assert_refused(language_model("cpu", width=28), saved, r"0\.up\.values must have 28 input")
    assert_refused(language_model("cpu", depth=2), saved, r"no place for blocks\.2\.")
    assert_refused(language_model("cpu", depth=4), saved, r"lacks blocks\.3\.")
    model = language_model("cpu")
    model.blocks[1].up.weight = model.blocks[2].up.weight
    assert_refused(model, saved, r"blocks\.1\.up\.values needs a sparse layer.* tied")


def test_unknown_version_and_damaged_metadata_are_refused(saved):
    rewrite(saved, **{"torchkeel.sparse.layers": "[1]"})
    assert_refused(language_model("cpu"), saved, "metadata is damaged")
    rewrite(saved, **{"torchkeel.sparse.version": "3"})
    assert_refused(language_model("cpu"), saved, "version must be 1 or 2, got 3")


def test_a_flipped_bit_anywhere_in_the_file_is_found(tmp_path):
    save(sparsify_(nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2)), "magnitude"), tmp_path)
    whole, model = (tmp_path / FILE).read_bytes(), nn.Sequential(nn.Linear(4, 2), nn.LayerNorm(2))
    for index, byte in enumerate(whole):
        flipped = bytes([byte ^ 1 << index % 8])
        (tmp_path / FILE).write_bytes(whole[:index] + flipped + whole[index + 1 :])
        assert_refused(model, tmp_path, "^load_: ")


@pytest.mark.parametrize("half", [0, 1])
def test_a_zeroed_half_is_found(saved, device, half):
    data = bytearray(saved.read_bytes())
    size = len(data) // 2
    data[half * size : (half + 1) * size] = bytes(size)
    saved.write_bytes(data)
    assert_refused(language_model(device), saved, "damaged")


def test_changed_value_names_its_tensor(saved):
    rewrite(saved, lambda tensors: tensors["blocks.1.norm.bias"].add_(1))
    assert_refused(language_model("cpu"), saved, r"blocks\.1\.norm\.bias is damaged")


@pytest.mark.parametrize("already_sparse", [False, True])
def test_model_on_the_meta_device_is_loaded_to_the_cpu(saved, already_sparse):
    model = (sparse_model if already_sparse else language_model)("cpu")
    model.to("meta")
    model.head.weight = model.embedding.weight
    assert snapshot(load_(model, saved)) == snapshot(sparse_model("cpu", seed=1))
    assert model.head.weight is model.embedding.weight
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_meta_buffer_that_nothing_can_fill_is_refused(saved):
    model = language_model("meta")
    model.blocks[2].register_buffer("table", torch.ones(2, device="meta"), persistent=False)
    with pytest.raises(ValueError, match=r"blocks\.2\.table must have memory"):
        load_(model, saved)
    assert all(tensor.is_meta for tensor in model.state_dict().values())


def test_pickles_are_never_read(tmp_path):
    model = language_model("cpu")
    torch.save(model.state_dict(), path := tmp_path / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match="no safetensors file"):
        load_(model, tmp_path)
    assert_refused(model, path, "not a safetensors file")


def foreign_checkpoint(kind, scale_shape=(-1, 1)):
    """Another library's tensors, and the weights that they stand for."""
    tensors, weights = language_model("cpu", seed=1).state_dict(), {}
    del tensors["head.weight"]
    for name in LAYERS:
        weight = tensors.pop(f"{name}.weight")
        kept = keep_top_two(torch.ones_like(weight), torch.rand_like(weight)).bool()
        weight[0, :6] = 0  # A bitmask marks two columns even where they hold zeros.
        weights[name] = stored = (weight * kept).bfloat16()  # With negative zeros.
        if "fp8" in kind:
            scale = (1 + torch.rand(len(weight) if scale_shape else 1, 1)) / 1000
            stored = (stored / scale).to(FP8)
            weights[name] = stored.float() * scale
            tensors[f"{name}.weight_scale"] = scale.reshape(scale_shape)
            tensors[f"{name}.input_scale"] = torch.ones(1)
            tensors[f"{name}.k_scale"] = torch.ones(1)
        if "bitmask" in kind:
            bits = kept.unflatten(1, (-1, 8)) * 2 ** torch.arange(8)
            tensors[f"{name}.bitmask"] = bits.sum(-1).to(torch.uint8)
            tensors[f"{name}.compressed"] = stored[kept].reshape(len(weight), -1)
            tensors[f"{name}.shape"] = torch.tensor(weight.shape)[:, None]
        else:
            tensors[f"{name}.weight"] = stored
    return tensors, weights


def write_shards(tensors, folder):
    """Every other tensor in each, so that no layer is whole in either."""
    weight_map = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        shard = {name: tensors[name] for name in tensors if weight_map[name] == file}
        files.save_file(shard, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("kind", "scale_shape"),
    [("fp8 bitmask", (-1, 1)), ("fp8 bitmask", ()), ("fp8", (-1,)), ("bitmask", ()), ("dense", ())],
)
def test_reads_other_libraries_checkpoints(device, tmp_path, kind, scale_shape):
    tensors, weights = foreign_checkpoint(kind, scale_shape)
    write_shards(tensors, tmp_path)
    model = load_(language_model(device), tmp_path)
    for name, weight in weights.items():
        layer = model.get_submodule(name)
        if "fp8" in kind:
            assert torch.equal(layer.dequantize().cpu(), weight)
        assert_rounds_to(layer, weight.to(device).float())
    assert torch.equal(model.head.weight.cpu(), tensors["embedding.weight"])
    assert torch.equal(model.blocks[0].up.bias.cpu(), tensors["blocks.0.up.bias"])


def test_foreign_layers_that_are_not_pruned_stay_dense(tmp_path):
    tensors, _ = foreign_checkpoint("fp8")
    tensors[f"{LAST}.weight"] = torch.ones(24, 48).to(FP8)
    tensors["blocks.2.up.weight"] = torch.zeros(48, 24)
    del tensors["blocks.2.up.weight_scale"], tensors["blocks.2.up.input_scale"]
    files.save_file(tensors, tmp_path / "any.safetensors")
    model = load_(language_model("cpu"), tmp_path)
    assert sparse_names(model) == LAYERS[:-2]
    assert (model.get_submodule(LAST).weight == tensors[f"{LAST}.weight_scale"]).all()
    assert_refused(
        sparsify_(model, "magnitude"), tmp_path, r"2\.up\.weight must fit a sparse layer"
    )


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (f"{LAST}.bitmask", torch.full((24, 6), 0x17, dtype=torch.uint8), "must mark two"),
        (f"{LAST}.shape", torch.tensor([48, 24]), r"must hold \[24, 48\]"),
        (f"{LAST}.weight_scale", torch.ones(12, 2), "must have one scale"),
        (f"{LAST}.weight_zero_point", torch.ones(24, 1), "must be zero"),
        ("head.weight", torch.ones(50, 24), "must equal embedding.weight"),
    ],
)
def test_foreign_tensor_that_would_give_wrong_results_is_named(tmp_path, name, tensor, message):
    write_shards(foreign_checkpoint("fp8 bitmask")[0] | {name: tensor}, tmp_path)
    assert_refused(language_model("cpu"), tmp_path, f"{name} {message}")


def test_missing_shard_and_damaged_index_are_refused(tmp_path):
    write_shards(foreign_checkpoint("dense")[0], tmp_path)
    (tmp_path / "part-0.safetensors").unlink()
    assert_refused(language_model("cpu"), tmp_path, r"embedding\.weight .*part-0.* is missing")
    index = tmp_path / "model.safetensors.index.json"
    for text in ('{"weight_map": {"a', '{"weight_map": {"a": "../a.safetensors"}}'):
        index.write_text(text)
        assert_refused(language_model("cpu"), tmp_path, "files in its own folder")
    index.unlink()
    (tmp_path / "part-2.safetensors").touch()
    assert_refused(language_model("cpu"), tmp_path, "must hold one checkpoint")


def test_checkpoint_that_was_never_pruned_is_refused(tmp_path):
    files.save_model(language_model("cpu", seed=1), tmp_path / "model.safetensors")
    assert_refused(language_model("cpu"), tmp_path, r"0\.up\.weight .* not 2:4; sparsify_ prunes")
