"""Diffusion Policy batches from a LeRobot dataset: python diffusion_policy.py DATASET CAMERA"""

import sys

from torchvision.transforms import v2

import episodepipes as ep


def loaders(url, camera, batch_size=64, held_out=0.2):
    """Training and validation batches, and the stage whose `inverse` turns predictions into the robot's units."""
    episodes = ep.source([url]) | ep.read_lerobot(keys=[camera, "observation.state", "action", "task"])
    train, valid = (episodes | ep.split(held_out, part=part) for part in ("train", "valid"))
    scaled = ep.normalize(ep.stats(train, ["observation.state", "action"]), by="range")
    fields = {
        "image": ep.Field(camera, [-1, 0], pad="edge", transform=ep.transforms.channels_first),  # [B, 2, 3, H, W]
        "state": ep.Field("observation.state", [-1, 0], pad="edge"),
        "action": ep.Field("action", range(-1, 15), pad="edge", mask="real_action"),  # [B, 16, A]
        "instruction": "task",
    }
    steps, batches = scaled | ep.segment(None), ep.batch(batch_size) | ep.collate(fields)
    jitter = ep.augment(v2.ColorJitter(0.2, 0.2), ["image"])
    return (
        train | steps | ep.shuffle() | ep.shard() | batches | jitter,
        valid | steps | ep.shard("pad") | batches,
        scaled,
    )


if __name__ == "__main__":
    train, valid, scaled = loaders(*sys.argv[1:])
    batch = train.peek()
    print(f"{len(train)} training and {len(valid)} validation batches, such as of {batch['instruction'][0]!r}")
    print("first action, in the robot's units:", scaled.inverse("action", batch["action"])[0, 1])
