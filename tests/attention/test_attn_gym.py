"""Every mask and modification of the attn-gym package runs unchanged, with PyTorch's results."""

import importlib
import inspect
import pkgutil

import pytest
import torch
from reference import Shape, assert_matches, random_inputs, run
from torch._dynamo._trace_wrapped_higher_order_op import TransformGetItemToIndex
from torch.nn.attention import flex_attention as torch_flex

from torchkeel.attention import create_block_mask, create_mask, flex_attention
from torchkeel.testing.attention.oracle import Oracle

gym = pytest.importorskip("attn_gym")
masks, mods = gym.masks, gym.mods
pytestmark = [pytest.mark.any_torch, pytest.mark.filterwarnings("ignore:flex_attention called")]

N, HEADS = 144, 2
SHAPE = Shape(N, N, batch=2, heads=HEADS, head_dim=32)


def random(device, *shape, below=None):
    generator = torch.Generator().manual_seed(sum(shape))
    if below is None:
        return torch.randn(shape, generator=generator).to(device)
    return torch.randint(below, shape, generator=generator).to(device)


def offsets(device):
    return masks.document_mask.length_to_offsets([30, 1, 100, 13], device)


def top_tiles(device):
    return random(device, 2, HEADS, 9, 9).topk(3).indices


def tile_sizes(device):
    return random(device, 9, below=9).clamp(max=4) + 12


def graph(device):
    edges = random(device, 2, N, N, below=60) == 0
    return edges | edges.mT


# Each function's arguments, on a device.
MASKS = {
    "batchify_mask_mod": lambda d: (masks.causal_mask, 50),
    "generate_block_diffusion_mask": lambda d: (N // 2, 8),
    "generate_dilated_sliding_window": lambda d: (20, 3),
    "generate_doc_mask_mod": lambda d: (masks.generate_prefix_lm_mask(5), offsets(d)),
    "generate_packed_causal_doc_mask_mod": lambda d: (offsets(d),),
    "generate_vision_cross_attention_mask_mod": lambda d: (
        torch.tensor([[3, 50], [40, 90], [100, N]], device=d),
        N // 3,
    ),
    "generate_global_sliding_window": lambda d: (9, random(d, N, below=40) == 0),
    "generate_jetspec_tree_causal_mask_mod": lambda d: (
        20,
        masks.build_tree_ancestor_matrix([(node - 1) // 2 for node in range(N)], d),
    ),
    "generate_jetspec_training_mask_mod": lambda d: (20, 7),
    "generate_natten": lambda d: (12, 12, 5, 3),
    "generate_tiled_natten": lambda d: (12, 12, 5, 3, 4, 2),
    "generate_morton_natten": lambda d: (16, 16, 5, 3),
    "generate_prefix_lm_mask": lambda d: (40,),
    "generate_shared_prefix_mask_mod": lambda d: (offsets(d), torch.tensor([0, 0, 0, 3], device=d)),
    "generate_sliding_window": lambda d: (33,),
    "generate_sta_mask_mod_2d": lambda d: ((8, 16), (4, 8), (2, 4), 10),
    "generate_sta_mask_mod_3d": lambda d: ((4, 4, 8), (2, 4, 6), (2, 2, 2), 10),
    "generate_spatial_head_mask_mod": lambda d: (4, 7, 20, 2, True, 16),
    "generate_temporal_head_mask_mod": lambda d: (4, 7, 20, 2),
    "generate_vsa_mask_mod": lambda d: (top_tiles(d), 16, tile_sizes(d)),
    "generate_vsa_padding_mask_mod": lambda d: (tile_sizes(d), 16),
}
SCORES = {
    "generate_activation_score_mod": lambda d: (),
    "generate_alibi_bias": lambda d: (HEADS,),
    "generate_graphormer_spatial_bias": lambda d: (
        random(d, HEADS, 6),
        mods.shortest_path_distances(graph(d), 4),
    ),
    "generate_graphormer_edge_bias": lambda d: (
        random(d, HEADS, 3, 5),
        *mods.shortest_path_edge_types(graph(d), random(d, 2, N, N, below=5), 3),
    ),
    "generate_mla_rope_score_mod": lambda d: (
        random(d, 2, HEADS, N, 8),
        random(d, 2, 1, N, 8),
        HEADS,
        0.3,
    ),
    "generate_sandwich_bias": lambda d: (HEADS, N, 16, d),
    "generate_tanh_softcap": lambda d: (2,),
}
FUNCTIONS = {
    name: function
    for package in (masks, mods)
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    for name, function in vars(importlib.import_module(module.name)).items()
    if inspect.isfunction(function)
    and function.__module__ == module.name
    and "_mod_signature" in inspect.getsource(function).partition(":\n")[0].rpartition("->")[2]
}


def test_no_mask_or_modification_is_left_out():
    assert {*FUNCTIONS} == {*MASKS, *SCORES}


def assert_as_torch(device, score_mod=None, mask_mod=None, **options):
    """The oracle calls the functions as torch does, on one pair at a time under vmap."""

    def mapped(function):
        def apply(*arguments):
            shape = torch.broadcast_shapes(*[argument.shape for argument in arguments])
            flat = [argument.expand(shape).flatten() for argument in arguments]
            with TransformGetItemToIndex():  # Older versions of vmap cannot index without it.
                return torch.vmap(function)(*flat).view(shape)

        # Older versions of vmap cannot mix an int with its indices. This one broadcasts as it is.
        return function if function is None or "edge_bias" in function.__name__ else apply

    inputs = random_inputs(SHAPE, device)
    oracle = Oracle(inputs, mapped(score_mod), mapped(mask_mod))
    assert_matches(oracle, run(inputs, score_mod, **options))


@pytest.mark.parametrize("name", MASKS)
def test_a_mask_gives_torchs_blocks_and_results(device, name):
    mask_mod = FUNCTIONS[name](*MASKS[name](device))
    sizes = 2, HEADS, N, N, device
    assert torch.equal(create_mask(mask_mod, *sizes), torch_flex.create_mask(mask_mod, *sizes))
    ours, theirs = (
        f(mask_mod, *sizes, 16) for f in (create_block_mask, torch_flex.create_block_mask)
    )
    assert torch.equal(ours.states, type(ours).from_torch(theirs).states)
    assert_as_torch(device, mask_mod=mask_mod, block_mask=theirs)


@pytest.mark.parametrize("name", SCORES)
def test_a_modification_gives_torchs_results(device, name):
    score_mod = FUNCTIONS[name](*SCORES[name](device))
    assert_as_torch(device, score_mod)
    torch_runs_it = "edge_bias" not in name or torch.__version__ >= "2.16"
    if device == "cpu" and torch_runs_it:
        inputs = random_inputs(SHAPE, device)[:3]
        wanted = torch_flex.flex_attention(*inputs, score_mod)
        torch.testing.assert_close(flex_attention(*inputs, score_mod), wanted, rtol=0, atol=2e-5)


def test_the_approximate_soft_cap_is_a_tanh(device):
    assert_as_torch(device, mods.generate_tanh_softcap(2, approx=True))


def test_block_masks_made_from_lists_give_the_results_of_their_masks(device):
    chosen, sizes = top_tiles(device), tile_sizes(device)
    fast = masks.causal.create_causal_block_mask_fast(None, None, N, N, device, 32)
    for block_mask, mask_mod in [
        (fast, masks.causal_mask),
        (masks.create_vsa_block_mask(chosen, 16, 9), masks.generate_vsa_mask_mod(chosen, 16)),
        (
            masks.create_vsa_flash_block_mask(chosen, 16, 9, 8, sizes),
            masks.generate_vsa_mask_mod(chosen, 16, sizes),
        ),
    ]:
        assert_as_torch(device, mask_mod=mask_mod, block_mask=block_mask)
