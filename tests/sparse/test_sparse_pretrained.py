"""Folders of transformers: `save_pretrained`, `from_pretrained`, and `load_` of renamed keys."""

import copy
import json
from unittest import mock

import pytest
import torch
from processes import run_python
from safetensors.torch import load_file, save_file
from tiny_models import keep_top_two, pretrained_model, snapshot, sparse_names, token_batches
from torch.utils._python_dispatch import TorchDispatchMode

from torchkeel.sparse import CheckpointError, SparseLinear, load_, quantize_rows, save, sparsify_

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:sparsify_.*stayed dense")

AutoModel = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def _register():
    from torchkeel.integrations.transformers import register

    register()


def sparse(kind, **options):
    return sparsify_(pretrained_model(kind), "magnitude", **options)


def on_meta_device(model):
    with torch.device("meta"):
        return AutoModel.from_config(model.config).eval()


def assert_same(loaded, model):
    assert snapshot(loaded) == snapshot(model)
    (tokens,) = token_batches(model.device, 1)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("shard_size", ["1GB", "8KB"])
@pytest.mark.parametrize("kind", ["gpt2", "gpt_neox", "llama", "mixtral", "gpt_oss"])
def test_round_trip_gives_the_same_model(device, tmp_path, kind, shard_size):
    model = sparsify_(pretrained_model(kind).to(device), "magnitude")
    model.save_pretrained(tmp_path, max_shard_size=shard_size)
    loaded, problems = AutoModel.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(problems.values())
    assert_same(loaded.to(device), model)
    assert_same(load_(on_meta_device(model), tmp_path).to(device), model)


def test_a_folder_whose_only_sparse_layers_are_experts_is_refused_without_torchkeel(tmp_path):
    sparse("mixtral", filter_fn=lambda _, name: "experts" in name).save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    path.write_text(json.dumps(config | {"quantization_config": {"quant_method": "unknown"}}))
    report = transformers.modeling_utils.log_state_dict_report.args[0]
    with (
        mock.patch.object(transformers.modeling_utils, "log_state_dict_report", report),
        pytest.raises(RuntimeError, match="mismatched_sizes"),
    ):
        AutoModel.from_pretrained(tmp_path)


def test_device_map_places_the_sparse_layers(device, tmp_path):
    pytest.importorskip("accelerate")
    (model := sparse("llama")).save_pretrained(tmp_path)
    assert_same(AutoModel.from_pretrained(tmp_path, device_map=device), model.to(device))


def test_settings_survive_two_round_trips_and_only_dense_tensors_are_cast(tmp_path):
    model = sparse("gpt2", weight_dtype=torch.float8_e5m2, fast_accum=True)
    model.save_pretrained(tmp_path / "first")
    loaded = AutoModel.from_pretrained(tmp_path / "first", dtype=torch.bfloat16)
    loaded.save_pretrained(tmp_path / "second")
    loaded = AutoModel.from_pretrained(tmp_path / "second")
    assert_same(loaded, model.bfloat16())
    assert all(loaded.get_submodule(name).fast_accum for name in sparse_names(model))


def test_model_that_initialises_its_layers_from_outside_loads(tmp_path):
    model = sparsify_(pretrained_model("t5", auto="AutoModelForSeq2SeqLM"), "magnitude")
    model.save_pretrained(tmp_path)
    assert snapshot(type(model).from_pretrained(tmp_path)) == snapshot(model)


def test_base_model_loads_from_a_folder_with_a_head(tmp_path):
    (model := sparse("llama")).save_pretrained(tmp_path)
    assert snapshot(transformers.AutoModel.from_pretrained(tmp_path)) == snapshot(model.model)


def test_no_dense_weight_is_built(tmp_path):
    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and not result.is_meta and result.ndim == 2:
                sizes.append(result.numel())
            return result

    model, sizes = sparsify_(pretrained_model("llama", intermediate_size=512), "magnitude"), []
    model.save_pretrained(tmp_path)
    with Sizes():
        AutoModel.from_pretrained(tmp_path)
        load_(on_meta_device(model), tmp_path)
    assert max(sizes) == 512 * 32 // 2


def test_saving_leaves_the_model_and_dense_models_as_they_were(tmp_path):
    model = sparse("llama")
    keys = model.state_dict().keys()
    model.save_pretrained(tmp_path / "sparse")
    assert model.state_dict().keys() == keys
    AutoModel.from_config(model.config).save_pretrained(tmp_path / "dense")
    assert "quantization_config" not in json.loads((tmp_path / "dense/config.json").read_text())


WITHOUT_REGISTER = """
import sys, pytest, torch
from torchkeel.sparse import SparseLinear

layer = SparseLinear.from_dense(torch.nn.Linear(16, 16, bias=False))
assert "transformers" not in sys.modules
from transformers import LlamaConfig, LlamaForCausalLM

sizes = dict(vocab_size=8, hidden_size=16, intermediate_size=16, num_attention_heads=2)
model = LlamaForCausalLM(LlamaConfig(**sizes, num_hidden_layers=1))
model.model.layers[0].mlp.up_proj = layer
model.save_pretrained(sys.argv[1])
with pytest.raises(RuntimeError, match="mismatched_sizes"):
    LlamaForCausalLM.from_pretrained(sys.argv[1])
"""


@pytest.mark.any_torch
def test_without_register_the_folder_is_sound_but_is_refused(tmp_path):
    run_python("-c", WITHOUT_REGISTER, tmp_path)
    assert sparse_names(AutoModel.from_pretrained(tmp_path)) == ["model.layers.0.mlp.up_proj"]


@pytest.mark.parametrize("damage", ["flipped bit", "forgotten shard", "shard of another save"])
def test_damaged_folder_is_refused(tmp_path, damage):
    (model := sparse("llama")).save_pretrained(tmp_path, max_shard_size="8KB")
    shard, index = max(tmp_path.glob("*.safetensors")), tmp_path / "model.safetensors.index.json"
    if damage == "flipped bit":
        data = shard.read_bytes()
        shard.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    elif damage == "forgotten shard":
        listing = json.loads(index.read_text())
        kept = {name: file for name, file in listing["weight_map"].items() if file != shard.name}
        index.write_text(json.dumps(listing | {"weight_map": kept}))
    else:
        other = sparsify_(pretrained_model("llama", seed=1), "magnitude")
        other.save_pretrained(tmp_path / "other", max_shard_size="8KB")
        (tmp_path / "other" / shard.name).replace(shard)
    with pytest.raises(CheckpointError, match=r"^from_pretrained: "):
        AutoModel.from_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=r"^load_: "):
        load_(on_meta_device(model), tmp_path)


def test_original_format_is_refused(tmp_path):
    with pytest.raises(ValueError, match="save_original_format must be False"):
        sparse("llama").save_pretrained(tmp_path, save_original_format=True)


def test_load_computes_the_buffers_of_a_model_on_the_meta_device(tmp_path):
    save(model := sparse("llama"), tmp_path)
    assert_same(load_(on_meta_device(model), tmp_path), model)


def pruned_dense_model(kind):
    """Its experts are 2:4 too."""
    model = pretrained_model(kind)
    for name, weight in model.base_model.layers.named_parameters():
        if weight.ndim > 1 and not name.endswith("gate.weight"):
            rows = weight.data.flatten(0, -2)
            rows.copy_(keep_top_two(rows, rows.abs()))
    return model


@pytest.mark.parametrize("kind", ["gpt_neox", "mixtral", "qwen3_moe"])
def test_load_follows_renamed_and_fused_keys(tmp_path, kind):
    (dense := pruned_dense_model(kind)).save_pretrained(tmp_path)
    assert load_file(tmp_path / "model.safetensors").keys() != dense.state_dict().keys()
    assert_same(load_(pretrained_model(kind, seed=1), tmp_path), sparsify_(dense))


def test_load_keeps_other_experts_dense(tmp_path):
    for kind in "mixtral", "gpt_oss":
        dense = pretrained_model(kind)
        query = dense.model.layers[0].self_attn.q_proj.weight.data
        query.copy_(keep_top_two(query, query.abs()))
        dense.save_pretrained(tmp_path / kind)
        loaded = load_(on_meta_device(dense), tmp_path / kind)
        assert_same(loaded, sparsify_(dense, filter_fn=lambda _, x: "0.self_attn.q_proj" in x))


def test_load_fuses_fp8_experts_without_rounding_them(tmp_path):
    (dense := pruned_dense_model("mixtral")).save_pretrained(tmp_path)
    tensors = load_file(path := tmp_path / "model.safetensors")
    for name in [name for name in tensors if "experts" in name or "_proj" in name]:
        tensors[name], tensors[f"{name}_scale"] = quantize_rows(tensors[name])
    tensors["model.layers.0.self_attn.k_scale"] = torch.ones(1)
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(tensors, path)

    expected = sparsify_(copy.deepcopy(dense))
    loaded = load_(on_meta_device(dense), tmp_path)
    assert isinstance(loaded.model.layers[0].self_attn.q_proj, SparseLinear)
    assert_same(loaded, expected)

    del tensors["model.layers.1.block_sparse_moe.experts.3.w3.weight"]
    save_file(tensors, path := tmp_path / "incomplete.safetensors")
    with pytest.raises(CheckpointError, match=r"layers\.1\..*experts"):
        load_(on_meta_device(dense), path)


def test_a_folder_that_does_not_name_the_method_is_refused_with_advice_that_works(tmp_path):
    model = sparse("llama")
    transformers.PreTrainedModel.save_pretrained.__wrapped__(model, tmp_path)
    with pytest.raises(CheckpointError, match=r"is sparse, but .*load_state_dict"):
        AutoModel.from_pretrained(tmp_path)
    loaded = sparsify_(pretrained_model("llama", seed=1), "magnitude")
    loaded.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    assert_same(loaded, model)
