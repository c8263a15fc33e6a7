"""A kit for testing one stage. It needs no test runner of its own."""

from episodepipes.testing.guarantees import check_stage
from episodepipes.testing.made_up import ReadCounter, episodes, run_stage

__all__ = ["ReadCounter", "check_stage", "episodes", "run_stage"]
