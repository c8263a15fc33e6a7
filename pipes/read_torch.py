"""Episodes from `torch.save`."""

from dataclasses import dataclass

from episodepipes.formats.torch.format import TorchFile
from episodepipes.pipes.read import Reader


@dataclass(eq=False)
class read_torch(Reader, TorchFile):
    """Open each dict from `torch.save` as a lazy episode. A window of a large tensor costs only its own bytes.

    None of the file's code is run, and tensors saved on any device come as NumPy arrays. Tensors, arrays and lists
    are columns, and nested keys are joined with "/". The arguments are those of `read_npz`.

    >>> import torch, episodepipes as ep
    >>> torch.save({"rew": torch.arange(4), "info": {"game": "Pong"}}, folder / "0.pt")
    >>> episode = (ep.list_files(folder, "*.pt") | ep.read_torch()).peek()
    >>> episode["rew"][1:3], episode.meta["info/game"]
    (array([1, 2]), 'Pong')
    """
