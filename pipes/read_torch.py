"""Episodes from `torch.save`."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from episodepipes.formats.common.named_arrays import MAX_BYTES
from episodepipes.formats.torch.format import TorchFile
from episodepipes.pipes.read import read


def read_torch(
    keys: Collection[str] | None = None,
    *,
    meta: Sequence[str] = (),
    optional: Sequence[str] = (),
    length_from: str | None = None,
    max_bytes: int = MAX_BYTES,
    verify: bool = False,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each dict from `torch.save` as a lazy episode. A window of a large tensor costs only its own bytes.

    None of the file's code is run, and tensors saved on any device come as NumPy arrays. Tensors, arrays and lists
    are columns, and nested keys are joined with "/". The arguments are those of `read_npz`.

    The zip format is read, and the one before torch 1.6. Sparse, quantized and 8-bit float tensors are refused, and so
    are big-endian files. The file is not memory-mapped, so it may be remote, and one that is cut short gives no crash.

    A tensor over 256 KiB whose steps each lie in one stretch of the file is read by rows, and checked as in npz. Any
    other is read whole and checked. For a NumPy array or a list, the pickle is loaded again.

    >>> import torch, episodepipes as ep
    >>> torch.save({"rew": torch.arange(4), "info": {"game": "Pong"}}, folder / "0.pt")
    >>> episode = (ep.list_files(folder, "*.pt") | ep.read_torch()).peek()
    >>> episode["rew"][1:3], episode.meta["info/game"]
    (array([1, 2]), 'Pong')
    """
    format = TorchFile(keys, meta=meta, optional=optional, length_from=length_from, max_bytes=max_bytes, verify=verify)
    return read(format, max_errors=max_errors, storage_options=storage_options)
