"""`episodepipes index`."""

from episodepipes.cli.dataset import GivenDataset
from episodepipes.cli.result import Result
from episodepipes.pipes.open_dataset import open_recognised
from episodepipes.pipes.sidecar import sidecar


def index(dataset: GivenDataset, folder: str) -> Result:
    """Keep a dataset's table of episodes in a sidecar."""
    _, episodes = open_recognised(dataset.recognise())
    report = (episodes | sidecar(folder, storage_options=dataset.options.get("storage_options"))).run()
    lines = [f"{file}: {status}" for status in ("written", "skipped") for file in getattr(report, status)]
    if not lines:
        lines = ["No table was kept: this layout is opened from its own metadata, or each of its files is opened."]
    return Result({"written": report.written, "skipped": report.skipped}, lines)
