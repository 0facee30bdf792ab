"""torch's private names stand in one module, and the package works without them."""

import re
import subprocess
import sys
from pathlib import Path

import torchkeel

PACKAGE = Path(torchkeel.__file__).parent
PRIVATE_NAME = re.compile(r"(?<![\w\"])torch(\.\w+)*\._[a-zA-Z]|^\s*from torch\b\S* import _", re.M)
EXEMPT = {
    "bench",  # These two call peers, by whatever names those have.
    "testing",
    "_dynamo_closures.py",  # It runs only on versions of torch that are already released.
}

CALLS = """
import importlib.util, sys
import pytest, torch

def public_getattr(owner, name, *default):
    return getattr(owner, "gone" if name.startswith("_") else name, *default)

spec = importlib.util.spec_from_file_location("torchkeel._internals", sys.argv[1])
internals = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
internals.getattr = public_getattr
spec.loader.exec_module(internals)
assert internals.has_dispatch_modes() and internals.are_transforms_active()

from torchkeel import attention, rnn, sparse

def assert_alike(ours, theirs, x):
    results = [(y, *torch.autograd.grad(y.square().sum(), x)) for y in (ours(x), theirs(x))]
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)

torch.manual_seed(0)
x, gains = torch.randn(1, 2, 9, 32, requires_grad=True), torch.full((2,), 0.5)
attend = lambda x: attention.flex_attention(x, x, x, lambda s, b, h, q, k: s * gains[h], scale=0.2)
assert_alike(attend, lambda x: (x @ x.mT * 0.1).softmax(-1) @ x, x)
with pytest.raises(NotImplementedError, match=r"torch\\.func"):
    torch.func.vmap(attend)(x[None])
with pytest.raises(attention.TraceError, match="in place"):
    attention.flex_attention(x, x, x, lambda s, b, h, q, k: s * gains[h] * gains.mul_(2)[h])

ours, theirs = rnn.GRU(32, 4), torch.nn.GRU(32, 4)
ours.load_state_dict(theirs.state_dict())
assert_alike(lambda x: ours(x[0])[0], lambda x: theirs(x[0])[0], x)
assert rnn.resolve_precision() in ("ieee", "tf32")

layer = sparse.SparseLinear.from_dense(torch.nn.Linear(32, 4))
ones = torch.ones(3, 32)
torch.testing.assert_close(layer(ones), ones @ layer.dequantize().T + layer.bias)
"""


def test_only_one_module_names_what_is_private_to_torch():
    sources = [path.relative_to(PACKAGE) for path in PACKAGE.rglob("*.py")]
    naming = [path for path in sources if PRIVATE_NAME.search((PACKAGE / path).read_text())]
    assert [str(path) for path in naming if EXEMPT.isdisjoint(path.parts)] == ["_internals.py"]


def test_calls_are_right_when_every_private_name_is_gone():
    subprocess.run([sys.executable, "-c", CALLS, PACKAGE / "_internals.py"], check=True)
