"""Whether "index" agrees with the table of episodes. Only LeRobot's own reader needs that, so only `check` asks."""

from functools import partial

import numpy as np

from episodepipes.extending import Array, Column, Computed, DataError, Ints
from episodepipes.formats.lerobot.metadata import Metadata
from episodepipes.formats.tables.parquet_table import ParquetTable

_NAMES = ["episode_index", "dataset_from_index"]


def read_first_indexes(dataset: Metadata) -> dict[int, int]:
    """The "index" at which each episode should start."""
    firsts: dict[int, int] = {}
    for name in dataset.find_episode_tables():
        with dataset.reading(name) as file:
            if name.endswith(".parquet") and set(_NAMES) <= set((table := ParquetTable(file)).names):
                firsts |= {row[_NAMES[0]]: row[_NAMES[1]] for row in table.each_record(_NAMES)}
    return firsts


def verify_index(index: Column, first: int, root: str) -> Column:
    return Computed([index, range(len(index))], partial(_compare_index, first, root), token=first)


def _compare_index(first: int, root: str, values: Array, steps: Ints) -> Array:
    if len(wrong := np.flatnonzero(values.ravel() != first + steps)):
        raise DataError(
            f"{root}: is {values.flat[wrong[0]]}, where the table of episodes has {first + steps[wrong[0]]}, so "
            "LeRobot's own reader cuts the wrong chunks. Write the dataset anew with convert."
        )
    return values
