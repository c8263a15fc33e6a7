"""A dict from `torch.save` as an episode."""

from dataclasses import dataclass
from functools import partial

from episodepipes.extending import File
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays
from episodepipes.formats.common.stored import Stored
from episodepipes.formats.flat.dividing import arrange_arrays
from episodepipes.formats.pickle_lists.format import EpisodeLists, holds_list
from episodepipes.formats.torch.entries import read_entries


@dataclass(eq=False, kw_only=True)
class TorchFile(NamedArrays):
    verify: bool = False

    layout, title, sign, reader = "torch", "torch", "*.pt", "read_torch"
    suffixes = (".pt", ".pth")
    indexed = True

    def arrays(self, file: File) -> dict[str, Stored]:
        with file.headers_kept():
            return read_entries(file, partial(self._choose_keys, file), self.max_bytes, self.verify)

    def arrange(self, found: Found) -> Arrangement:
        if found.guessing and found.poll_files(holds_list, False):
            return EpisodeLists().arrange(found)
        return arrange_arrays(self, found)
