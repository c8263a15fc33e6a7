"""Episodes from LMDB databases."""

from collections.abc import Mapping
from typing import Any

from episodepipes.formats.lmdb.codecs import CodecSpec
from episodepipes.formats.lmdb.format import Lmdb
from episodepipes.pipes.read import read


def read_lmdb(
    keys: Mapping[str, str],
    *,
    codec: CodecSpec = "pickle",
    codecs: Mapping[str, CodecSpec] = {},
    episode_key: str | None = None,
    done_key: str | None = None,
    last_step_key: str | None = None,
    length_from: str | None = None,
    max_errors: int = 0,
    storage_options: Mapping[str, Any] | None = None,
) -> read:
    """Open each LMDB (its folder, or its data file) as lazy episodes, where every step of a column has its own key.

    - `keys` maps each name to a key template. One with `{step}` is a column; any other is meta. `{episode}` and format
      specifications may appear too, as in "{episode}/obs/{step:05d}".
    - Episodes are told apart by `episode_key`, which stores each step's episode; by `done_key`, true on last steps; or
      by `{episode}` in the columns' templates. With none of these, a database is one episode.
    - Columns must have the same steps. Without those two keys, `length_from` lets the others have one step more.
    - `last_step_key` stores the last step's number, and is checked against the keys, which shows a lost tail.
    - `codec` decodes values, and `codecs` overrides it by name, or by template for the three keys above. A codec is
      "pickle" (restricted to arrays, tensors and plain data), "jpeg", "npy", "json", "text", "bytes", a function,
      or a sequence of these to apply in turn.
    - One in a store is downloaded whole into the disk cache. `storage_options` serves items that are URLs.

    Only the unnamed database is read, and steps may count from any number. With `episode_key` or `done_key` only those
    keys are scanned, so a step that a column lacks is an error when it is read. Otherwise it is one at once.

    A column's values must have the shape of its first, and a dtype that the first one's can hold. Values that differ
    can still be read singly. JPEGs are `[H, W, 3]` uint8 RGB, with the pixels of Pillow and torchvision. Decoded steps
    are cached only if the column, over the whole database, fits `cache_bytes`.

    A file that was cut short is an error, unless the cut comes within a batch, which crashes the process.

    >>> import lmdb, episodepipes as ep
    >>> with lmdb.open(str(folder)) as database, database.begin(write=True) as writer:
    ...     _ = writer.cursor().putmulti([(b"a/0", b"1.5"), (b"a/1", b"2.5"), (b"b/0", b"9.0")])
    >>> episodes = ep.source([folder]) | ep.read_lmdb({"reward": "{episode}/{step}"}, codec="json")
    >>> {episode.id: episode["reward"][:].tolist() for episode in episodes}
    {'a': [1.5, 2.5], 'b': [9.0]}
    """
    format = Lmdb(
        keys,
        codec=codec,
        codecs=codecs,
        episode_key=episode_key,
        done_key=done_key,
        last_step_key=last_step_key,
        length_from=length_from,
    )
    return read(format, max_errors=max_errors, storage_options=storage_options)
