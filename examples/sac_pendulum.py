"""Soft actor-critic on Pendulum, from prioritised 3-step returns, on the CPU: python sac_pendulum.py [SEED]"""

import copy
import sys

import gymnasium
import numpy as np
import torch
from torch import nn

import episodepipes as ep

N, GAMMA, WARM_UP = 3, 0.98, 500


def network(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def act(actor, obs):
    """Actions in [-1, 1], and their log-probabilities."""
    mean, log_std = actor(obs).chunk(2, -1)
    normal = torch.distributions.Normal(mean, log_std.clamp(-5, 2).exp())
    action = (raw := normal.rsample()).tanh()
    return action, (normal.log_prob(raw) - (1 - action**2 + 1e-6).log()).sum(-1)


def values(critics, obs, action):
    return torch.stack([critic(torch.cat([obs, action], -1))[:, 0] for critic in critics])


def descend(optimiser, loss):
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def train(steps=10_000, seed=0, temperature=0.1):
    """Yields each episode's return."""
    torch.manual_seed(seed)
    actor, critics = network(3, 2), nn.ModuleList([network(4, 1), network(4, 1)])
    targets = copy.deepcopy(critics).requires_grad_(False)
    for_actor, for_critics = (torch.optim.Adam(part.parameters(), 2e-3) for part in (actor, critics))

    env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(-1), np.float32(1))
    buffer = ep.ReplayBuffer(100_000)
    acting = ep.collect(env, lambda obs: act(actor, torch.as_tensor(obs))[0].detach().numpy(), buffer, seed=seed)
    priorities = buffer.priorities(alpha=0.6)
    fields = {"obs": "observation", "next": ep.Field("observation", N, pad="edge"), "action": "action"}
    batches = iter(
        buffer
        | ep.n_step(N, GAMMA, offset=0, terminal="is_terminal", observation="observation")
        | ep.sample(None, priorities, seed=seed)
        | ep.batch(256)
        | ep.collate({**fields, "return": "n_step/return", "discount": "n_step/discount"})
    )

    for step in range(steps):
        yield from next(acting)
        if step < WARM_UP:
            continue
        batch = next(batches)
        with torch.no_grad():
            action, log_chance = act(actor, batch["next"])
            later = values(targets, batch["next"], action).amin(0) - temperature * log_chance
        errors = values(critics, batch["obs"], batch["action"]) - (batch["return"] + batch["discount"] * later)
        descend(for_critics, (priorities.importance(batch, beta=0.4) * errors**2).mean())
        priorities.update(batch, errors.abs().mean(0))

        action, log_chance = act(actor, batch["obs"])
        descend(for_actor, (temperature * log_chance - values(critics, batch["obs"], action).amin(0)).mean())
        for target, source in zip(targets.parameters(), critics.parameters(), strict=True):
            target.lerp_(source.detach(), 0.01)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for episode, total in enumerate(train(seed=int(sys.argv[1]) if sys.argv[1:] else 0), 1):
        print(episode, round(total))
