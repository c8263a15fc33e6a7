"""Episodes from `torch.save`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from episodepipes.formats.stored import Stored
from episodepipes.formats.torch_file import read_entries
from episodepipes.pipes.reader import ArrayReader
from episodepipes.storage.file import File


@dataclass(eq=False, kw_only=True)
class read_torch(ArrayReader):
    """Open each dict from `torch.save` as a lazy episode. A window of a large tensor costs only its own bytes.

    None of the file's code is run, and tensors saved on any device come as NumPy arrays. Tensors, arrays and lists
    are columns, and nested keys are joined with "/". The arguments are those of `read_npz`.

    >>> import torch, episodepipes as ep
    >>> torch.save({"rew": torch.arange(4), "info": {"game": "Pong"}}, folder / "0.pt")
    >>> episode = (ep.list_files(folder, "*.pt") | ep.read_torch()).peek()
    >>> episode["rew"][1:3], episode.meta["info/game"]
    (array([1, 2]), 'Pong')
    """

    verify: bool = False

    def _arrays(self, file: File) -> Mapping[str, Stored]:
        return read_entries(file, partial(self._chosen, file), self.max_bytes, self.verify)
