"""Head dimensions above 128, for the keys, the values or both."""

import pytest
from reference import Shape, assert_accurate, random_inputs

from torchkeel.bench.attention.workloads import alibi, causal


@pytest.mark.parametrize(("head_dim", "value_dim"), [(192, 128), (256, 256), (64, 256), (136, 200)])
def test_head_dimensions_up_to_256_are_accurate(device, head_dim, value_dim):
    for queries, keys in (1, 70), (150, 203):
        shape = Shape(queries, keys, heads=4, key_heads=2, head_dim=head_dim, value_dim=value_dim)
        inputs = random_inputs(shape, device, grad_lse=True)
        assert_accurate(inputs)
        assert_accurate(inputs, alibi, mask_mod=causal)
