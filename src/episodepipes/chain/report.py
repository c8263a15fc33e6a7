"""What became of each file of a job."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

from episodepipes.base.errors import Lines, PipeError

Status = Literal["written", "skipped", "busy", "failed"]


class Outcome(NamedTuple):
    """What a stage that writes gives for each file."""

    status: Status
    file: str
    error: Exception | None = None


@dataclass
class Report:
    """The files that a job wrote, found finished, found locked, or failed on, and the error of each that failed."""

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    busy: list[str] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    errors: dict[str, Exception] = field(default_factory=dict)

    def __str__(self) -> str:
        busy = (f"{file}: busy" for file in self.busy)
        return Lines.of(count_outcomes(self), *busy, *map(str, self.errors.values()))


def add_outcome(report: Report, outcome: Outcome) -> None:
    getattr(report, outcome.status).append(outcome.file)
    if outcome.error is not None:
        report.errors[outcome.file] = outcome.error


def count_outcomes(report: Report) -> str:
    return ", ".join(f"{len(getattr(report, status))} {status}" for status in get_args(Status))


class JobError(PipeError, RuntimeError):
    """Files failed in `run()`, which went on with the others. `report` says what became of each."""

    report: Report
