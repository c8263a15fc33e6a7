"""A kit for testing one stage or column. It needs no test runner of its own."""

from episodepipes.testing.columns import check_column
from episodepipes.testing.guarantees import check_stage
from episodepipes.testing.made_up import ReadCounter, episodes, run_stage

__all__ = ["ReadCounter", "check_column", "check_stage", "episodes", "run_stage"]
