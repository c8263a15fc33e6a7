"""Online RL on vectors of 17 floats: add a step of each environment to a full buffer, then draw a batch."""

import sys
from pathlib import Path

import numpy as np
import torch
from contest import PEERS
from measure import rates, report

import episodepipes as ep

SIZE, RNG = 2**18, np.random.default_rng(0)
FIELDS = {"obs": "obs", "next": ep.Field("obs", 1), "action": "action", "reward": "reward", "done": "is_terminal"}


def steps(envs: int):
    """Without end: observations, the next ones, actions, rewards, and whether the episode ends."""
    obs = RNG.standard_normal((256, envs, 17), np.float32)
    action, reward, ends = obs[0, :, :6].copy(), obs[0, :, 0].copy(), np.arange(256)[:, None] == np.full(envs, 255)
    while True:
        for t in range(256):
            yield obs[t], obs[(t + 1) % 256], action, reward, ends[t]


def ring(envs: int, batch: int, prioritised: bool):
    arrays, at = [np.zeros((SIZE, *part.shape[1:]), part.dtype) for part in next(steps(envs))], [0]

    def add(*parts) -> None:
        for array, part in zip(arrays, parts, strict=True):
            array[at[0] : at[0] + envs] = part
        at[0] = (at[0] + envs) % SIZE

    def draw() -> list[torch.Tensor]:
        rows = RNG.integers(0, SIZE, batch)
        return [torch.from_numpy(array[rows]) for array in arrays]

    return add, draw


def ours(envs: int, batch: int, prioritised: bool):
    buffer = ep.ReplayBuffer(SIZE)
    weights = buffer.priorities() if prioritised else "windows"
    batches = iter(buffer | ep.sample(None, weights) | ep.batch(batch) | ep.collate(FIELDS))

    def add(obs, following, action, reward, ends) -> None:
        if envs == 1:
            step = {"obs": obs[0], "action": action[0], "reward": reward[0]}
            buffer.add(step, following={"obs": following[0]}, terminated=ends[0])
        else:
            step = {"obs": obs, "action": action, "reward": reward}
            buffer.add_batch(step, following={"obs": following}, terminated=ends)

    def draw() -> None:
        rows = next(batches)
        if prioritised:
            weights.importance(rows["segment_id"], beta=0.4)
            weights.update(rows["segment_id"], torch.rand(batch))

    return add, draw


def torchrl_side(envs: int, batch: int, prioritised: bool):
    from tensordict import TensorDict
    from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

    sampler = PrioritizedSampler(SIZE, alpha=0.6, beta=0.4) if prioritised else None
    buffer = ReplayBuffer(storage=LazyTensorStorage(SIZE), sampler=sampler, batch_size=batch)

    def draw() -> None:
        _, info = buffer.sample(return_info=True)
        if prioritised:
            buffer.update_priority(info["index"], torch.rand(batch))

    return lambda *parts: buffer.extend(TensorDict(dict(zip(FIELDS, parts, strict=True)), [envs])), draw


def sb3_side(envs: int, batch: int, prioritised: bool):
    from gymnasium.spaces import Box
    from stable_baselines3.common.buffers import ReplayBuffer

    buffer, infos = ReplayBuffer(SIZE, Box(-9, 9, (17,)), Box(-9, 9, (6,)), "cpu", envs), [{}] * envs
    return lambda *parts: buffer.add(*parts, infos), lambda: buffer.sample(batch)


def filled(make, envs: int, batch: int, prioritised: bool):
    (add, draw), source, turns = make(envs, batch, prioritised), steps(envs), 2000 if envs == 1 else 100
    for _ in range(SIZE // envs):
        add(*next(source))

    def work() -> int:
        for _ in range(turns):
            add(*next(source))
            draw()
        return turns

    return work


def run(folder: Path) -> None:
    sys.path.append(str(PEERS))
    uniform = {"a ring of NumPy arrays": ring, "Stable-Baselines3": sb3_side}
    for envs, batch, prioritised in [(1, 256, False), (1024, 8192, False), (1, 256, True)]:
        print(f" {envs} environments, batches of {batch}" + ", prioritised" * prioritised)
        sides = {}
        for label, make in {"episodepipes": ours, "TorchRL": torchrl_side, **({} if prioritised else uniform)}.items():
            try:
                sides[label] = filled(make, envs, batch, prioritised)
            except ImportError as error:
                print(f"  {label}: absent: {error}")
        report(rates(sides, 5), "episodepipes")
