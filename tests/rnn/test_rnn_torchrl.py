"""torchkeel's modules beside TorchRL's own."""

import pytest
import torch

from torchkeel import rnn

pytest.importorskip("torchrl")

from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import modules
from torchrl.envs import GymEnv, InitTracker, TransformedEnv
from torchrl.objectives import DQNLoss
from torchrl.objectives.value import GAE

from torchkeel.integrations import torchrl as ours

both_modules = pytest.mark.parametrize("name", ["LSTMModule", "GRUModule"])
KEYS = {"in_key": "observation", "out_key": "features"}


def twins(name, **options):
    torch.manual_seed(0)
    pair = [getattr(library, name)(4, 6, **KEYS, **options).double() for library in (ours, modules)]
    pair[0].load_state_dict(pair[1].state_dict())
    return pair


def layer_of(module):
    (layer,) = module.children()
    return layer


def random_data(module, shape, stored=True):
    layer = layer_of(module)
    slots = layer.num_layers * (1 + layer.bidirectional)
    sizes = {"observation": (4,)}
    if stored:
        widths = layer.proj_size or 6, 6
        sizes |= {key: (slots, widths[i]) for i, key in enumerate(module.in_keys[1:-1])}
    data = {key: torch.randn(*shape, *size).double() for key, size in sizes.items()}
    return TensorDict(data | {"is_init": torch.rand(*shape, 1) < 0.3}, shape)


def results(module, data, call=None):
    data = data.clone()
    leaves = [x.requires_grad_() for x in data.values() if x.is_floating_point()]
    data = (call or module)(data)
    outputs = [data[key] for key in module.out_keys]
    total = sum((x * torch.arange(x.numel()).view(x.shape).cos()).sum() for x in outputs)
    return outputs, torch.autograd.grad(total, [*leaves, *module.parameters()])


def assert_alike(pair, shape, recurrent, stored=True):
    data = random_data(pair[0], shape, stored)
    with modules.set_recurrent_mode(recurrent):
        torch.testing.assert_close(*(results(module, data) for module in pair))


@both_modules
@pytest.mark.parametrize("recurrent", [False, True], ids=["step", "recurrent"])
@pytest.mark.parametrize("stored", [False, True], ids=["no states", "stored states"])
@pytest.mark.parametrize(
    "options", [{}, {"num_layers": 2, "bias": False}, {"num_layers": 2, "bidirectional": True}]
)
def test_results_and_gradients_are_torchrls(name, recurrent, stored, options):
    pair = twins(name, **options)
    assert isinstance(layer_of(pair[0]), (rnn.LSTM, rnn.GRU))
    assert_alike(pair, (3, 9), recurrent, stored)


@both_modules
@pytest.mark.parametrize(
    ("shape", "recurrent"), [((), False), ((9,), True), ((2, 3, 5), True), ((3, 1), True)]
)
def test_any_batch_dimensions_give_torchrls_results(name, shape, recurrent):
    assert_alike(twins(name), shape, recurrent)


def test_projection_gives_torchrls_results():
    assert_alike(twins("LSTMModule", proj_size=3, bidirectional=True), (3, 9), recurrent=True)


@both_modules
def test_recomputing_changes_no_result(name):
    plain = twins(name)[1]
    recomputing = getattr(ours, name)(
        4, 6, **KEYS, recurrent_backend="triton", recurrent_recompute="full"
    )
    recomputing.double().load_state_dict(plain.state_dict())
    assert_alike((recomputing, plain), (3, 9), recurrent=True)


@both_modules
def test_python_based_layers_run_as_in_torchrl(name):
    pair = twins(name)
    assert type(layer_of(pair[0].make_python_based().double())).__module__.startswith("torchrl")
    assert_alike(pair, (3, 9), recurrent=True)


@both_modules
def test_compiles_to_one_graph(name):
    module = twins(name, default_recurrent_mode=True)[0]
    data = random_data(module, (3, 9))
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(results(module, data, compiled), results(module, data))


def test_given_layer_shares_its_parameters_and_takes_the_precision():
    lstm = torch.nn.LSTM(4, 6, batch_first=True).eval()
    module = ours.LSTMModule(lstm=lstm, recurrent_matmul_precision="high-prec", **KEYS)
    assert list(map(id, module.parameters())) == list(map(id, lstm.parameters()))
    assert (module.lstm.precision, module.lstm.training) == ("tf32x3", False)


def test_precision_is_torchrls_where_its_back_end_is_not_cudnn():
    pytest.importorskip("triton")
    layers = [ours.GRUModule(4, 6, recurrent_backend=b, **KEYS).gru for b in ("pad", "triton")]

    @torch.compile(fullgraph=True, backend="eager")
    def precision(x):
        return x + 1, [layer._resolve_precision(layer.precision) for layer in layers]

    try:
        assert precision(torch.zeros(1))[1] == [rnn.resolve_precision(), "ieee"]
        modules.set_recurrent_matmul_precision("tf32x3")
        assert precision(torch.zeros(1))[1] == [rnn.resolve_precision(), "tf32x3"]
        rnn.set_precision("ieee")
        assert precision(torch.zeros(1))[1] == ["ieee", "ieee"]
    finally:
        modules.set_recurrent_matmul_precision(None)
        rnn.set_precision(None)


def test_wrong_input_is_explained():
    module = twins("LSTMModule")[0]
    with pytest.raises(ValueError, match=r"LSTMModule: .* both of .* or neither"):
        module(random_data(module, (3,)).exclude("recurrent_state_c"))
    with pytest.raises(KeyError, match="is_init"):
        module(random_data(module, (3,)).exclude("is_init"))
    with modules.set_recurrent_mode(), pytest.raises(ValueError, match="a time dimension"):
        module(random_data(module, ()))


@both_modules
def test_rollout_and_loss_are_torchrls(name):
    """The loss swaps a module's parameters for its own, and for a target network's."""

    def rollout_and_gradients(library):
        torch.manual_seed(0)
        core = getattr(library, name)(4, 6, **KEYS)
        env = TransformedEnv(GymEnv("CartPole-v1", max_episode_steps=8), InitTracker())
        env.append_transform(core.make_tensordict_primer())
        env.set_seed(0)
        head = TensorDictModule(torch.nn.Linear(6, 2), ["features"], ["action_value"])
        policy = TensorDictSequential(core, head, modules.QValueModule(spec=env.action_spec))
        with torch.no_grad():
            data = env.rollout(20, policy, break_when_any_done=False)
        assert data["is_init"].sum() > 1
        loss = DQNLoss(policy, action_space=env.action_spec, delay_value=False)
        loss(data.clone())["loss"].backward()
        return data["features"], [parameter.grad for parameter in policy.parameters()]

    torch.testing.assert_close(rollout_and_gradients(ours), rollout_and_gradients(modules))


def test_value_estimator_runs_without_vmap():
    pair = twins("GRUModule")
    head = TensorDictModule(torch.nn.Linear(6, 1).double(), ["features"], ["state_value"])
    data = random_data(pair[0], (3, 9))
    data["next"] = random_data(pair[0], (3, 9))
    data["next", "reward"] = torch.randn(3, 9, 1).double()
    data["next", "done"] = data["next", "terminated"] = data["is_init"].roll(-1, 1)

    def advantage(core):
        network = TensorDictSequential(core, head)
        estimator = GAE(gamma=0.9, lmbda=0.8, value_network=network, deactivate_vmap=True)
        return estimator(data.clone())["advantage"]

    torch.testing.assert_close(*map(advantage, pair))
