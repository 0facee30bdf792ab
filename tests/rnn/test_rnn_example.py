"""The recurrent PPO of examples/rnn."""

import json
import sys
from unittest import mock

import pytest
import torch
from ppo_example import cartpole, ppo, train

from torchkeel import env

gymnasium = pytest.importorskip("gymnasium")
pytest.importorskip("matplotlib")

TINY = ["--steps=192", "--environments=4", "--rollout=16", "--epochs=2", "--hidden=8"]


def run(folder, *options):
    train.main([f"--folder={folder}", *options])
    return json.loads((folder / "result.json").read_text())


def test_learns_more_than_a_policy_without_memory_can(tmp_path, capsys):
    result = run(tmp_path, "--tensor-environment", "--steps=60000")
    assert result["mean_return"] > 100  # Without memory it stays under 50.
    assert f"Mean return {result['mean_return']:.1f}" in capsys.readouterr().out
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")
    ppo.Agent(64).load_state_dict(torch.load(tmp_path / "agent.pt"))


def test_each_part_compiles_after_its_warm_up_and_changes_nothing(tmp_path, monkeypatch):
    calls, compile_ = {}, torch.compile

    def counted(function, **options):
        calls[function.__name__] = mock.Mock(wraps=compile_(function, **options))
        return calls[function.__name__]

    monkeypatch.setattr(torch, "compile", counted)
    monkeypatch.setattr(train, "plot", mock.Mock())
    eager = run(tmp_path, *TINY, "--tensor-environment")
    assert calls == {}
    compiled = run(tmp_path, *TINY, "--warm-up=2", "--backend=eager", "--compile", *train.PARTS)
    assert {name: call.call_count + 2 for name, call in calls.items()} == {
        "advantages": 3,
        "loss": 3 * 2,
        "step_and_reset": 3 * 16 + cartpole.STEP_LIMIT,
    }
    assert (compiled["curve"], compiled["mean_return"]) == (eager["curve"], eager["mean_return"])


def test_seeded_gymnasium_run_is_saved_and_logged(tmp_path, monkeypatch):
    wandb = mock.MagicMock(__spec__=mock.Mock())
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    monkeypatch.setattr(train, "plot", mock.Mock())
    first, other = (run(tmp_path, *TINY, f"--seed={seed}")["curve"] for seed in (1, 2))
    assert run(tmp_path, *TINY, "--seed=1", "--wandb=poles")["curve"] == first != other

    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["seed"], config["hidden"]) == (1, 8)
    config["env"] = env.load(tmp_path / "env.json")
    assert config["env"]["packages"]["gymnasium"]["version"] == gymnasium.__version__
    wandb.init.assert_called_once_with(project="poles", config=config, dir=tmp_path)
    assert wandb.init().__enter__().log.call_args_list == [mock.call(point) for point in first]


@pytest.mark.parametrize("memory", [False, True])
def test_only_the_control_ignores_the_past(memory):
    agent, seen = ppo.Agent(8, memory), torch.randn(3, 2, 2)
    seen[-1, 1] = seen[-1, 0]
    log_policy, _, _ = agent(seen, None, torch.zeros(3, 2, dtype=torch.bool))
    assert log_policy[-1, 0].allclose(log_policy[-1, 1]) != memory


@pytest.mark.parametrize("balances", [False, True], ids=["falls", "runs out of time"])
def test_tensor_environment_steps_and_ends_as_gymnasiums(balances):
    theirs = gymnasium.make("CartPole-v1")
    state, age, done = torch.from_numpy(theirs.reset(seed=0)[0])[None], torch.tensor([0]), False
    starts = torch.full((1, 4), 0.01)
    while not done:
        action = (state @ torch.tensor([0.1, 0.5, 10, 2]) > 0).long() * balances
        reached, reward, terminated, truncated, _ = theirs.step(action.item())
        after, age, outcome = cartpole.step_and_reset(state, age, action, starts)
        state, done = torch.from_numpy(reached)[None], terminated or truncated
        torch.testing.assert_close(outcome.reached, cartpole.observe(state))
        torch.testing.assert_close(after, starts if done else state)
        assert (outcome.reward, outcome.terminated, outcome.done) == (reward, terminated, done)
    assert (age, truncated) == (0, balances)


def test_missing_package_is_named_before_training(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(SystemExit):
        run(tmp_path, "--wandb=poles")
    assert "pip install wandb" in capsys.readouterr().err
