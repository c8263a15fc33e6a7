"""`episodepipes index`."""

from episodepipes.chain.indexing import FileOpener
from episodepipes.chain.opening import Opener
from episodepipes.cli.dataset import GivenDataset
from episodepipes.cli.result import Result
from episodepipes.pipes.open_dataset import open_recognised
from episodepipes.pipes.sidecar import sidecar


def index(dataset: GivenDataset, folder: str) -> Result:
    """Keep a dataset's table of episodes in a sidecar."""
    _, episodes = open_recognised(dataset.recognise())
    report = (episodes | sidecar(folder, storage_options=dataset.options.get("storage_options"))).run()
    lines = [f"{file}: {status}" for status in ("written", "skipped") for file in getattr(report, status)]
    stages = [link.stage for link in episodes._link.walk()]  # noqa: SLF001
    later = [stage._name_ for stage in stages if isinstance(stage, Opener) and not isinstance(stage, FileOpener)]
    if not lines:
        lines = ["No table was kept: this layout is opened from its own metadata, or each of its files is opened."]
    elif later:
        lines.append(f"Each file is still opened, for {' and '.join(later)}. To avoid that, convert the dataset.")
    return Result({"written": report.written, "skipped": report.skipped}, lines)
