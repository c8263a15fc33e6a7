"""DIAMOND's episodes: torch files that are named by a number, with a dict "info" that is not per step."""

import re
from collections.abc import Sequence

from episodepipes.extending import File, select_files
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.torch.format import TorchFile

_NUMBERED = re.compile(r"/\d+\.pt$", re.IGNORECASE)


class Diamond(TorchFile):
    layout, title, sign = "diamond", "DIAMOND", "0.pt, 1.pt, ..."
    also_reads = r"(^|/)info\.pt$"
    companions = ("torch", "hdf5", "table")

    def recognise(self, files: Sequence[File]) -> Sequence[File]:
        return select_files(files, (".pt",), _NUMBERED.search)

    def arrange(self, found: Found) -> Arrangement:
        return Arrangement(self.title, found.files, found.configure(self, meta=["info"], optional=["info"]))
