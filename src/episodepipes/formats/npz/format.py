"""An npz archive as an episode."""

import zlib
from dataclasses import dataclass, replace
from functools import partial

from episodepipes.extending import Episode, File, keys_named
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays, without_notes
from episodepipes.formats.common.notes import NO_NOTE
from episodepipes.formats.flat.dividing import arrange_arrays
from episodepipes.formats.npz.arrays import NpzArray, all_arrays, read_arrays, stored_array
from episodepipes.formats.pickle_lists.format import EpisodeLists, holds_list
from episodepipes.formats.usual_names import ACTIONS, REWARDS


@dataclass(eq=False, kw_only=True)
class Npz(NamedArrays):
    verify: bool = False

    layout, title, sign, reader = "npz", "npz", "*.npz", "read_npz"
    suffixes = (".npz",)
    indexed = True

    def arrays(self, file: File) -> dict[str, NpzArray]:
        with file.headers_kept():
            return read_arrays(file, partial(self._choose_keys, file), self.max_bytes, self.verify)

    def open(self, file: File) -> Episode:
        episode = self._make_episode(file.url, arrays := self.arrays(file))
        noted = {key: array.note.meaning for key, array in arrays.items() if array.note is not NO_NOTE}
        return replace(episode, schema=episode.schema.amend(noted)) if noted else episode

    def seal(self, episode: Episode) -> int:
        arrays = map(stored_array, [*episode.columns.values(), *episode.meta_columns.values()])
        return zlib.crc32(ascii([array and array.member.crc for array in arrays]).encode())

    def arrange(self, found: Found) -> Arrangement:
        if found.guessing and found.poll_files(holds_list, False):
            return EpisodeLists().arrange(found)
        return arrange_arrays(self.allow_final_rows(found), found)

    def allow_final_rows(self, found: Found) -> "Npz":
        """Let the actions set the length, if the observations have a row more. No other difference is guessed at."""
        return replace(self, length_from=self.length_from or found.poll_files(_find_shorter_key, None))


def _find_shorter_key(file: File) -> str | None:
    rows = without_notes({key: array.rows for key, array in all_arrays(file).items() if array.rows is not None})
    action = next((key for key in rows if key in keys_named((*ACTIONS, *REWARDS), rows)), None)
    return action if action and {count - rows[action] for count in rows.values()} == {0, 1} else None
