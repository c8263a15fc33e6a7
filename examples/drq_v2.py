"""DrQ-v2 transitions from a folder of npz episodes in Dreamer's order: python drq_v2.py FOLDER"""

import sys

import episodepipes as ep


def transitions(url, batch_size=256, n=3, gamma=0.99, device="cpu"):
    """Endless batches. Row t holds the action and reward that led to its observation, hence the offsets of 1."""
    fields = {
        "obs": ep.Field("observation", [-2, -1, 0], pad="edge", stack=True),  # [B, 9, H, W]
        "action": ep.Field("action", 1),
        "reward": "n_step/return",
        "discount": "n_step/discount",
        "next_obs": ep.Field("observation", [n - 2, n - 1, n], pad="edge", stack=True),
    }
    shift = ep.transforms.random_shift(4)
    return (
        ep.open_dataset(url)
        | ep.n_step(n, gamma, offset=1, terminal="is_terminal")
        | ep.segment(None, margin=(0, n - 1))  # as in DrQ-v2, only starts with n steps after them
        | ep.shuffle()
        | ep.repeat()
        | ep.shard()
        | ep.batch(batch_size)
        | ep.collate(fields)
        | ep.prefetch(device)
        | ep.augment(shift, ["obs"])
        | ep.augment(shift, ["next_obs"])  # a stage of its own, and so a draw of its own
    )


if __name__ == "__main__":
    for key, value in transitions(sys.argv[1]).peek().items():
        print(key, list(value.shape))
