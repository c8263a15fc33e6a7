"""The pictures that a log names."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from episodepipes.base.errors import lists_of_names
from episodepipes.chain.tables import EpisodeMap
from episodepipes.core.episode import Episode
from episodepipes.formats.common.picture_files import named_pictures
from episodepipes.formats.common.pictures import declare_pictures


@dataclass(eq=False)
class load_pictures(EpisodeMap):
    """Replace columns of file names with the pictures that they name, which are read when they are wanted.

    Names count from the folder of the episode's file, or from `images` in that. Of an absolute path, as many of the
    last parts are used as lead to a file there. Nothing outside that folder is read.

    >>> import episodepipes as ep
    >>> from PIL import Image
    >>> Image.new("RGB", (4, 2)).save(folder / "a.png")
    >>> _ = (folder / "log.csv").write_text("frame,speed\\na.png,3\\n")
    >>> (ep.list_files(folder, "*.csv") | ep.read_table() | ep.load_pictures(["frame"])).peek()["frame"].shape
    (1, 2, 4, 3)
    """

    keys: Sequence[str]

    def __post_init__(self) -> None:
        lists_of_names(keys=self.keys)

    def edit(self, episode: Episode) -> Episode:
        if episode.file is None:
            raise ValueError(f"{episode.location!r} did not come from a file, so its pictures cannot be found.")
        pictures = {key: named_pictures(episode.file, episode[key], key) for key in self.keys}
        schema = episode.schema.declare(declare_pictures(self.keys).meanings)
        return replace(episode, columns={**episode.columns, **pictures}, schema=schema)
