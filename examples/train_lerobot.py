"""lerobot-train on any episodes: RLDS, a bag, HDF5, or a mix. It needs LeRobot 0.7, and takes all of its options.

python examples/train_lerobot.py --data bridge_rlds --fps 5 --policy.type=act --output_dir=outputs/act

To rename, filter or conform the episodes first, change `open_episodes`.
"""

import argparse
import sys

import torch
from lerobot.datasets.factory import resolve_delta_timestamps
from lerobot.scripts import lerobot_train
from lerobot.transforms import ImageTransforms
from lerobot.utils.constants import IMAGENET_STATS

import episodepipes as ep
from episodepipes.recipes import lerobot


def open_episodes(urls, fps, task):
    episodes = ep.merge([ep.open_dataset(url) for url in urls])
    return episodes | ep.declare(fps=fps, task=task) if fps or task else episodes


def make_datasets(episodes, cfg):
    """The training set and the held-out set or None, as LeRobot's `make_train_eval_datasets` gives them."""
    options = cfg.dataset
    if options.streaming or options.episodes or options.exclude_episodes:
        sys.exit("The pipe chooses and reads the episodes: leave out --dataset.streaming and the lists of episodes.")
    if cfg.trainable_config.push_to_hub:
        sys.exit("A policy's card needs a dataset on the Hub: leave out --policy.push_to_hub, and upload afterwards.")

    def make(part, transforms=None):
        return lerobot.Dataset(
            episodes | ep.split(options.eval_split, part=part) if options.eval_split else episodes,
            delta_timestamps=lambda meta: resolve_delta_timestamps(cfg.trainable_config, meta, cfg.rename_map),
            image_transforms=transforms,
            return_uint8=True,
        )

    in_workers = options.image_transforms.enable and options.image_transforms.backend == "dataloader"
    dataset = make("train", ImageTransforms(options.image_transforms) if in_workers else None)
    if options.use_imagenet_stats:
        for key in set(dataset.meta.camera_keys) - set(dataset.meta.depth_keys):
            dataset.meta.stats[key] |= {name: torch.tensor(values) for name, values in IMAGENET_STATS.items()}
    return dataset, make("valid") if options.eval_split else None


def train(episodes, arguments):
    """Run lerobot-train with these arguments. It has no plug-in point for datasets, so one of its names is replaced."""
    lerobot_train.make_train_eval_datasets = lambda cfg: make_datasets(episodes, cfg)
    # The trainer wants a dataset's name, and by default uploads the policy and the logs.
    local = ["--dataset.repo_id=local/episodes", "--policy.push_to_hub=false", "--trackio.enable=false"]
    sys.argv[1:] = [*local, *arguments]
    lerobot_train.main()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--data", nargs="+", required=True, help="folders or URLs, in any format")
    parser.add_argument("--fps", type=float, help="steps a second, if the data does not say")
    parser.add_argument("--task", help="the instruction, if the data has none")
    own, others = parser.parse_known_args()
    train(open_episodes(own.data, own.fps, own.task), others)
