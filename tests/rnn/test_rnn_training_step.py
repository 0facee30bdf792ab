"""A whole step of PPO, advantages included, compiled and in a CUDA graph."""

import copy

import pytest
import torch
from nests import fill
from operator_rules import captured_after_warm_up, compiled_once
from ppo_example import cartpole, ppo


def agents_and_rollouts(device):
    torch.manual_seed(0)
    agent = ppo.Agent(24).to(device)
    collector = ppo.Collector(agent, cartpole.TensorCartPoles(17, device))
    rollouts = [collector.collect(16)[0] for _ in range(3)]
    assert all(rollout.done.any() for rollout in rollouts)
    return agent, copy.deepcopy(agent), rollouts


def objective(agent, rollout):
    return ppo.loss(agent, rollout, *ppo.advantages(agent, rollout))


def test_step_compiles_to_one_graph_and_trains_as_eager_does(device):
    eager, agent, rollouts = agents_and_rollouts(device)
    agent.core.precision = eager.core.precision = "ieee"  # TF32 would magnify a last bit.
    # Inductor takes seconds for each kernel that it builds for the CPU.
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = compiled_once(objective, backend, dynamic=None)
    for model, function in (eager, objective), (agent, compiled):
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for rollout in rollouts:
            ppo.descend(model, optimizer, function(model, rollout))
    torch.testing.assert_close(agent.state_dict(), eager.state_dict())
    assert all(parameter.grad.any() for parameter in agent.parameters())


@pytest.mark.gpu
def test_step_replays_from_a_cuda_graph_on_new_rollouts():
    eager, agent, rollouts = agents_and_rollouts("cuda")

    def stepper(model):
        optimizer = torch.optim.Adam(model.parameters(), 1e-2, capturable=True, fused=True)
        return lambda rollout: ppo.descend(model, optimizer, objective(model, rollout))

    step = stepper(eager)
    for rollout in rollouts:
        step(rollout)

    step, static = stepper(agent), ppo.Rollout(*(x.clone() for x in rollouts[0]))
    graph, _ = captured_after_warm_up(lambda: step(static))  # Adam first makes its state.
    for rollout in rollouts[1:]:
        fill(static, rollout)
        graph.replay()
    torch.testing.assert_close(agent.state_dict(), eager.state_dict())
