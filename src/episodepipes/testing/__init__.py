"""A kit for testing a stage, a column or a format, and writers of made-up datasets. It needs no test runner."""

from episodepipes.testing.columns import check_column
from episodepipes.testing.formats import check_format
from episodepipes.testing.guarantees import check_stage
from episodepipes.testing.made_formats import write_rlds, write_tar, write_zarr
from episodepipes.testing.made_robots import write_calvin, write_lerobot, write_robomimic
from episodepipes.testing.made_up import ReadCounter, episodes, run_stage

__all__ = [
    "ReadCounter",
    "check_column",
    "check_format",
    "check_stage",
    "episodes",
    "run_stage",
    "write_calvin",
    "write_lerobot",
    "write_rlds",
    "write_robomimic",
    "write_tar",
    "write_zarr",
]
