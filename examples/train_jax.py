"""Train a sequence model on packed episodes, over all of JAX's devices. Killed at any time, it resumes exactly.

JAX_NUM_CPU_DEVICES=2 python examples/train_jax.py EPISODES CHECKPOINT.npz
"""

import json
import os
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import episodepipes as ep

url, checkpoint = sys.argv[1:]
by_rows = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))

rows = ep.open_dataset(url) | ep.shuffle() | ep.pack(32, split=True) | ep.shard() | ep.batch(4, pad=True)
batches = rows | ep.collate(["action", "reward"], output="numpy") | ep.prefetch(by_rows)


def loss(weights, batch):
    """Predict each reward from the mean of its episode's actions so far."""
    episode = batch["is_first"].cumsum(1)
    sees = jnp.tril(episode[:, :, None] == episode[:, None, :])
    predicted = (sees / sees.sum(2, keepdims=True)) @ batch["action"] @ weights
    errors = (predicted - batch["reward"].reshape(predicted.shape)) ** 2
    return (errors * batch["mask"]).sum() / batch["mask"].sum()


update = jax.jit(lambda weights, batch: weights - 0.1 * jax.grad(loss)(weights, batch))

weights = np.zeros(batches.peek()["action"].shape[-1], np.float32)
if os.path.exists(checkpoint):
    with np.load(checkpoint) as saved:
        weights = saved["weights"]
        batches.load_state_dict(json.loads(saved["data"].item()))

while batches.epoch < 3:
    for batch in batches:
        weights = update(weights, batch)
        np.savez(f"{checkpoint}.new.npz", weights=weights, data=json.dumps(batches.state_dict()))
        os.replace(f"{checkpoint}.new.npz", checkpoint)
        print(f"epoch {batches.epoch}: {weights}", flush=True)
