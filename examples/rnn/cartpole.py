"""Many CartPoles with both velocities hidden, from Gymnasium or as tensors.

A finished episode restarts within the same step, so no step of a rollout is wasted.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

OBSERVATION_SCALE = 0.5, 0.05  # Typical of the cart's position and the pole's angle.

# CartPole-v1's constants, in SI units.
GRAVITY, CART_MASS, POLE_MASS, HALF_LENGTH, PUSH, INTERVAL = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
POSITION_LIMIT, ANGLE_LIMIT, STEP_LIMIT, START_RANGE = 2.4, math.radians(12), 500, 0.05


class Outcome(NamedTuple):
    reached: Tensor  # What the step led to, even if that ended the episode.
    observation: Tensor  # The same, or a new episode's first.
    reward: Tensor
    terminated: Tensor
    done: Tensor  # Terminated, or out of time.


def observe(state):
    position, _, angle, _ = state.unbind(-1)
    return torch.stack([position / OBSERVATION_SCALE[0], angle / OBSERVATION_SCALE[1]], -1)


class GymnasiumCartPoles:
    def __init__(self, count, device):
        import gymnasium  # The tensor version runs without it.

        self._device = device
        same_step = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP}
        self._environments = gymnasium.make_vec("CartPole-v1", count, "sync", same_step)

    def reset(self):
        state, _ = self._environments.reset(seed=int(torch.randint(2**31, ())))
        return observe(torch.from_numpy(state)).to(self._device)

    def step(self, action):
        state, reward, terminated, truncated, info = self._environments.step(action.cpu().numpy())
        done, reached = terminated | truncated, state.copy()
        for index in done.nonzero()[0]:
            reached[index] = info["final_obs"][index]
        reached, state, reward, terminated, done = (
            torch.from_numpy(array).to(self._device)
            for array in (reached, state, reward, terminated, done)
        )
        return Outcome(observe(reached), observe(state), reward.float(), terminated, done)


class TensorCartPoles:
    """`wrap` is applied to `step_and_reset`, to compile it."""

    def __init__(self, count, device, wrap=lambda function: function):
        self._state = torch.zeros(count, 4, device=device)
        self._age = torch.zeros(count, dtype=torch.long, device=device)
        self._step_and_reset = wrap(step_and_reset)

    def reset(self):
        self._state, self._age = self._random_starts(), torch.zeros_like(self._age)
        return observe(self._state)

    def step(self, action):
        # Drawn out here, since compiled code has random numbers of its own.
        starts = self._random_starts()
        self._state, self._age, outcome = self._step_and_reset(
            self._state, self._age, action, starts
        )
        return outcome

    def _random_starts(self):
        return torch.empty_like(self._state).uniform_(-START_RANGE, START_RANGE)


def step_and_reset(state, age, action, starts):
    """One Euler step. It has no branch on the data, so it compiles to a single graph."""
    _, velocity, angle, spin = state.unbind(-1)
    sin, cos = angle.sin(), angle.cos()
    mass = CART_MASS + POLE_MASS
    lever = POLE_MASS * HALF_LENGTH / mass
    drive = (2 * action - 1) * (PUSH / mass) + lever * spin**2 * sin
    spin_rate = (GRAVITY * sin - drive * cos) / (4 / 3 * HALF_LENGTH - lever * cos**2)
    acceleration = drive - lever * spin_rate * cos
    reached = state + INTERVAL * torch.stack([velocity, acceleration, spin, spin_rate], -1)

    terminated = (reached[:, 0].abs() > POSITION_LIMIT) | (reached[:, 2].abs() > ANGLE_LIMIT)
    done = terminated | (age + 1 >= STEP_LIMIT)
    state = torch.where(done[:, None], starts, reached)
    outcome = Outcome(observe(reached), observe(state), torch.ones_like(angle), terminated, done)
    return state, torch.where(done, 0, age + 1), outcome
