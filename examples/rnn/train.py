"""Trains recurrent PPO on CartPole with both velocities hidden, which takes a memory to solve.

pip install gymnasium matplotlib
python examples/rnn/train.py
"""

import argparse
import contextlib
import itertools
import json
import math
import time
from importlib.util import find_spec
from pathlib import Path

import ppo
import torch
from cartpole import STEP_LIMIT, GymnasiumCartPoles, TensorCartPoles
from rich.console import Console
from rich.progress import Progress

from torchkeel import env
from torchkeel.cli.common import positive_int

PARTS = ["update", "advantages", "environment"]


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--steps", type=positive_int, default=300_000, help="over all the environments")
    add("--environments", type=positive_int, default=64)
    add("--rollout", type=positive_int, default=32, help="steps of each environment in a rollout")
    add("--epochs", type=positive_int, default=8, help="updates on each rollout")
    add("--hidden", type=positive_int, default=64)
    add("--learning-rate", type=float, default=3e-3, help="at the start; it falls to zero")
    add("--memoryless", action="store_true", help="the control: reset the state at every step")
    add("--tensor-environment", action="store_true", help="CartPole in torch, not Gymnasium's")
    add("--compile", nargs="+", choices=PARTS, default=[], help="environment is the tensor one")
    add("--warm-up", type=int, default=2, metavar="N", help="eager calls before each compiles")
    add("--backend", default="inductor", help="of torch.compile")
    add("--device", type=torch.device, default="cpu")
    add("--folder", type=Path, help="for the run's files (default: runs/cartpole-TIME)")
    add("--wandb", metavar="PROJECT", help="also log to this project of Weights & Biases")
    arguments = parser.parse_args(argv)
    arguments.tensor_environment |= "environment" in arguments.compile
    arguments.folder = arguments.folder or Path("runs", time.strftime("cartpole-%Y%m%d-%H%M%S"))

    if arguments.warm_up < 0:
        parser.error(f"--warm-up must not be negative, got {arguments.warm_up}")
    if arguments.environments * arguments.rollout < 2:
        parser.error("a rollout must have two steps in all, to normalise the advantages")
    needs = {"matplotlib": True, "gymnasium": not arguments.tensor_environment}
    needs["wandb"] = arguments.wandb is not None
    if missing := [name for name, needed in needs.items() if needed and not find_spec(name)]:
        parser.error(f"this run needs `pip install {' '.join(missing)}`")
    return arguments


def save_config(arguments):
    """Writes config.json and env.json to the run's folder, and returns what they hold."""
    text = json.dumps(vars(arguments), indent=2, default=str)
    (arguments.folder / "config.json").write_text(text + "\n")
    record = env.snapshot()
    (arguments.folder / "env.json").write_text(json.dumps(record, indent=2) + "\n")
    return json.loads(text) | {"env": record}


def maybe_compiled(function, part, arguments):
    """The first calls are eager, so that a mistake shows at once, with a plain traceback."""
    if part not in arguments.compile:
        return function
    compiled = torch.compile(function, fullgraph=True, dynamic=False, backend=arguments.backend)
    calls = itertools.count()
    return lambda *inputs: (function if next(calls) < arguments.warm_up else compiled)(*inputs)


def make_environments(arguments):
    if not arguments.tensor_environment:
        return GymnasiumCartPoles(arguments.environments, arguments.device)
    return TensorCartPoles(
        arguments.environments,
        arguments.device,
        lambda function: maybe_compiled(function, "environment", arguments),
    )


def train(agent, environments, arguments):
    """After each rollout, yields the steps so far and the returns of the episodes that ended."""
    advantages = maybe_compiled(ppo.advantages, "advantages", arguments)
    loss = maybe_compiled(ppo.loss, "update", arguments)  # Its backward pass is compiled with it.
    size = arguments.environments * arguments.rollout
    rollouts = math.ceil(arguments.steps / size)
    optimizer = torch.optim.Adam(agent.parameters(), arguments.learning_rate, eps=1e-5, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, rollouts)
    collector = ppo.Collector(agent, environments)
    for index in range(rollouts):
        rollout, earned = collector.collect(arguments.rollout)
        advantage, target = advantages(agent, rollout)
        for _ in range(arguments.epochs):
            ppo.descend(agent, optimizer, loss(agent, rollout, advantage, target))
        schedule.step()
        yield (index + 1) * size, earned[rollout.done]


def evaluate(agent, environments):
    """The mean return of one new episode in each environment, with actions still sampled."""
    rollout, earned = ppo.Collector(agent, environments).collect(STEP_LIMIT)
    first_ends = rollout.done.byte().argmax(0, keepdim=True)
    return earned.gather(0, first_ends).mean().item()


def plot(curve, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    axes.plot([point["steps"] for point in curve], [point["mean_return"] for point in curve])
    axes.set(xlabel="environment steps", ylabel="mean return", ylim=(0, STEP_LIMIT * 1.02))
    figure.savefig(path, dpi=150)


def main(argv=None):
    arguments = parse_arguments(argv)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    config = save_config(arguments)
    torch.manual_seed(arguments.seed)
    agent = ppo.Agent(arguments.hidden, not arguments.memoryless).to(arguments.device)
    environments = make_environments(arguments)

    curve, recent = [], torch.empty(0)
    with contextlib.ExitStack() as stack:
        log = None
        if arguments.wandb is not None:
            import wandb

            run = wandb.init(project=arguments.wandb, config=config, dir=arguments.folder)
            log = stack.enter_context(run).log
        progress = stack.enter_context(Progress(console=Console(stderr=True)))
        task = progress.add_task("starting", total=arguments.steps)
        for steps, returns in train(agent, environments, arguments):
            progress.update(task, completed=steps)
            if len(returns) == 0:
                continue
            # As many episodes as there are environments, or a few early failures would dominate.
            recent = torch.cat([recent, returns.cpu()])[
                -max(arguments.environments, len(returns)) :
            ]
            curve.append({"steps": steps, "mean_return": recent.mean().item()})
            progress.update(task, description=f"mean return {recent.mean():3.0f}")
            if log:
                log(curve[-1])

    result = {"mean_return": evaluate(agent, environments), "cpu_seconds": time.process_time()}
    (arguments.folder / "result.json").write_text(json.dumps(result | {"curve": curve}) + "\n")
    torch.save(agent.state_dict(), arguments.folder / "agent.pt")
    plot(curve, arguments.folder / "curve.png")
    print(
        f"Mean return {result['mean_return']:.1f} over {arguments.environments} new episodes, "
        f"after {result['cpu_seconds']:.0f} CPU seconds. The files are in {arguments.folder}."
    )


if __name__ == "__main__":
    main()
