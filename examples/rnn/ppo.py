"""Recurrent PPO. Tensors are [steps, environments, ...], and each column holds several episodes."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchkeel import rnn

GAMMA, LAMBDA = 0.98, 0.8
REWARD_SCALE = 0.1  # Keeps the values near 1.
CLIP, VALUE_WEIGHT, MAX_GRADIENT_NORM = 0.2, 0.5, 0.5


class Agent(nn.Module):
    """Without `memory` the same network is reset at every step."""

    def __init__(self, hidden, memory=True):
        super().__init__()
        self.memory = memory
        self.core = rnn.GRU(2, hidden)
        self.policy = nn.Linear(hidden, 2)
        self.value = nn.Linear(hidden, 1)

    def forward(self, observation, state, resets, all_states=False):
        resets = resets if self.memory else torch.ones_like(resets)
        features, state = self.core(observation, state, resets=resets, all_states=all_states)
        return self.policy(features).log_softmax(-1), self.value(features).squeeze(-1), state


class Rollout(NamedTuple):
    first_state: Tensor  # [1, environments, hidden]
    observation: Tensor
    resets: Tensor  # The observation is an episode's first.
    action: Tensor
    log_probability: Tensor
    reached: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor


class Collector:
    """Plays the agent, and carries its state and the episodes on from one rollout to the next."""

    def __init__(self, agent, environments):
        self._agent, self._environments = agent, environments
        self._observation = environments.reset()
        count = len(self._observation)
        self._state = self._observation.new_zeros(1, count, agent.core.hidden_size)
        self._resets = self._observation.new_ones(count, dtype=torch.bool)
        self._earned = self._observation.new_zeros(count)

    @torch.no_grad()
    def collect(self, steps):
        """A rollout, and what each episode had earned after each of its steps."""
        first_state, rows, earned = self._state, [], []
        for _ in range(steps):
            observation, resets = self._observation, self._resets
            log_policy, _, self._state = self._agent(observation[None], self._state, resets[None])
            action = log_policy[0].exp().multinomial(1).squeeze(-1)
            reached, self._observation, reward, terminated, done = self._environments.step(action)
            chosen = log_probability(log_policy[0], action)
            rows.append((observation, resets, action, chosen, reached, reward, terminated, done))
            self._resets, self._earned = done, self._earned.masked_fill(resets, 0) + reward
            earned.append(self._earned)
        return Rollout(first_state, *map(torch.stack, zip(*rows, strict=True))), torch.stack(earned)


def log_probability(log_policy, action):
    return log_policy.gather(-1, action[..., None]).squeeze(-1)


@torch.no_grad()
def advantages(agent, rollout):
    """The normalised advantages and the value targets."""
    _, value, states = agent(
        rollout.observation, rollout.first_state, rollout.resets, all_states=True
    )
    # An episode that ran out of time is worth the value of the observation that it reached, which
    # the agent never saw. So every state takes one more step, all in one batch.
    reached, states = rollout.reached.flatten(0, 1)[None], states.flatten(0, 2)[None]
    _, next_value, _ = agent(reached, states, torch.zeros_like(rollout.done).view(1, -1))
    advantage, target = rnn.gae(
        GAMMA,
        LAMBDA,
        value,
        next_value.view_as(value),
        rollout.reward * REWARD_SCALE,
        rollout.done,
        rollout.terminated,
        time_dim=0,
    )
    return (advantage - advantage.mean()) / (advantage.std() + 1e-8), target


def loss(agent, rollout, advantage, target):
    log_policy, value, _ = agent(rollout.observation, rollout.first_state, rollout.resets)
    ratio = (log_probability(log_policy, rollout.action) - rollout.log_probability).exp()
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return VALUE_WEIGHT * (value - target).square().mean() - gain.mean()


def descend(agent, optimizer, objective):
    optimizer.zero_grad()
    objective.backward()
    nn.utils.clip_grad_norm_(agent.parameters(), MAX_GRADIENT_NORM)
    optimizer.step()
