"""Looking into a file of arrays for many episodes, and the arrangement that divides them."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from episodepipes.extending import Array, Column, DataError, Episode, File, Rows, keys_named, largest_file, quoted
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays
from episodepipes.formats.common.stored import BATCH_DIMS, Stored
from episodepipes.formats.flat.by_steps import guess_flat
from episodepipes.formats.flat.filled import find_blank_rest, read_filled_rows
from episodepipes.formats.flat.guess import Doubt, Guess, Sample, call, write_stages
from episodepipes.formats.flat.stacked import guess_stacked, guess_tensordict
from episodepipes.formats.npz.arrays import stored_array
from episodepipes.formats.usual_names import CONTINUE_FLAGS, END_FLAGS, FILLED_ROWS, START_FLAGS, STEP_NUMBERS

_MORE_SAMPLES = 6  # local files, where the first two are one episode each but have flags or numbers


def arrange_arrays(format: NamedArrays, found: Found) -> Arrangement:
    """Read the files as `format`, and divide them if they hold many episodes each."""
    plain = format = found.configure(format)

    def look(file: File, thorough: bool) -> Guess:
        with suppress(DataError):  # which the reader reports
            return _guess_arrays(plain.arrays(plain.find(file, None)), found.alone, thorough)
        return Guess()

    guess = guess_dataset(found, format.layout, look)
    if guess.length_from is not None:
        format = found.configure(format, length_from=guess.length_from, meta=guess.meta, optional=guess.meta)
    return divide(Arrangement(format.title, found.files, format), guess, format.layout, found)


def guess_dataset(found: Found, layout: str, look: Callable[[File, bool], Guess]) -> Guess:
    """Look into a few files until one has several episodes. The largest is the likeliest to."""
    if not found.guessing:
        return Guess()
    files = found.files
    first = list(dict.fromkeys([largest_file(files), files[0]]))
    spread = [files[len(files) * k // _MORE_SAMPLES - 1] for k in range(1, _MORE_SAMPLES + 1)]
    whole = Guess()
    for file in dict.fromkeys([*first, *(file for file in spread if not file.remote)]):
        if file not in first and not whole.watched:
            break
        guess = look(file, file in first)
        if guess.doubt is not None and not (guess.doubt.of_flags and whole.closed):
            raise _describe_doubt(guess.doubt, file, _write_whole(file, layout, found))
        if guess.cut is not None or guess.unstack is not None:
            return guess._replace(spare_rows=guess.spare_rows or whole.spare_rows)
        whole = (guess if whole.length_from is None else whole)._replace(
            watched=whole.watched or guess.watched,
            closed=whole.closed or guess.closed,
            spare_rows=whole.spare_rows or guess.spare_rows,
            doubt=None,
        )
    return whole


def guess_division(sample: Sample) -> Guess:
    guess = guess_stacked(sample) or guess_flat(sample)
    if not sample.alone or (used := find_blank_rest(sample)) is None:
        return guess
    filled = _shorten(sample, used)
    stages = [f"map(lambda episode: episode[range({used})])", write_stages(guess_stacked(filled) or guess_flat(filled))]
    choices = {"those are spare room": " | ".join(filter(None, stages)), "they are steps": write_stages(guess)}
    return Guess(doubt=Doubt(f"its actions and observations are all zeros from row {used} on", choices))


def _shorten(sample: Sample, rows: int) -> Sample:
    timed = {key: Rows(column, range(rows)) for key, column in sample.timed.items()}
    return Sample({**sample.aside, **sample.columns, **timed}, sample.alone, sample.thorough)


def _guess_arrays(arrays: Mapping[str, Stored], alone: bool, thorough: bool) -> Guess:
    columns = {key: array.column(per_step=True) for key, array in arrays.items() if array.rows is not None}
    sample = Sample(columns, alone, thorough)
    if BATCH_DIMS in arrays:
        return guess_tensordict(sample) if arrays[BATCH_DIMS].column(per_step=False)[0] == 2 else guess_flat(sample)
    counts = {key: arrays[key].column(per_step=False) for key in keys_named(FILLED_ROWS, arrays) if key not in columns}
    if (rows := read_filled_rows(sample, counts)) is None:
        return guess_division(sample)
    return guess_division(_shorten(sample, rows))._replace(spare_rows=True)


def _write_whole(file: File, layout: str, found: Found) -> str:
    """The line that reads each file as one episode."""
    if layout == "pickle" and not file.name.lower().endswith((".pkl", ".pickle")):
        return f"list_files(url) | {call('read_pickle', **found.options)}"
    return call("open_dataset", "url", layout=layout, **found.options)


def _describe_doubt(doubt: Doubt, file: object, whole: str) -> DataError:
    """The refusal of a file that can be read in several ways, with the line for each."""
    lines = {case: f"{whole} | {stages}" if stages else whole for case, stages in doubt.choices.items()}
    return DataError(f"{file}: {doubt.cause}. " + " ".join(f"If {case}, use {line}." for case, line in lines.items()))


def divide(whole: Arrangement, guess: Guess, layout: str, found: Found) -> Arrangement:
    """Add the stages that were guessed, and say so in the title."""
    title = whole.title
    if guess.unstack is not None:
        axis = "environments on the second axis" if "time_first" in guess.unstack else "an episode in each row"
        title += f", with {axis}"
    if guess.cut is not None:
        rule = next(iter(guess.cut.values()))
        title += f", cut {guess.reason or 'by ' + quoted([rule] if isinstance(rule, str) else rule)}"
    arranged = replace(whole, title=title, unstack=guess.unstack, cut=guess.cut)
    if guess.spare_rows:
        arranged = replace(arranged, count_filled=_count_filled)
    if found.alone:
        return arranged
    each_file = _EachFile(guess, _write_whole(found.files[0], layout, found))
    if guess.reason:
        return replace(arranged, choose_cut=each_file.choose_cut)
    return replace(arranged, check=each_file.expect_whole) if guess.watched else arranged


def _count_filled(episode: Episode) -> int:
    return read_filled_rows(Sample(episode.columns, alone=False), episode.meta_columns) or len(episode)


@dataclass(frozen=True)
class _EachFile:
    """Judges each file of a dataset as it is opened, given what its samples have `shown`."""

    shown: Guess
    whole: str
    """The line that reads each file as one episode."""

    def choose_cut(self, episode: Episode) -> Mapping[str, Any]:
        """The file's own rule. Where it shows none, or leaves its flags in doubt, that of the sample serves."""
        usual = self.shown.cut
        assert usual is not None
        own = guess_flat(Sample(episode.columns, alone=False, thorough=self.shown.by_jumps))
        arrays = {"each": usual["each"], "final": usual["final"]}
        if own.cut is not None:
            return own.cut | arrays
        if "indices" not in usual:
            return usual
        if own.doubt is not None:
            raise _describe_doubt(own.doubt, episode.location, self.whole)
        return {"indices": [], **arrays}

    def expect_whole(self, episode: Episode) -> None:
        """Refuse a file of several episodes. To cut it now would change the ids of those that have been given out."""
        guess = Guess()
        with suppress(DataError):  # which shows when the steps are read
            episode = episode[: _count_filled(episode)] if self.shown.spare_rows else episode
            keys = [key for key in self.shown.watched if key in episode]
            if not all(_is_plain(key, _read_small(episode[key])[: len(episode)]) for key in keys):
                guess = guess_flat(Sample(episode.columns, alone=False, thorough=False))
        if guess.doubt is not None and not (guess.doubt.of_flags and self.shown.closed):
            raise _describe_doubt(guess.doubt, episode.location, self.whole)
        if guess.cut is not None:
            line = f"{self.whole} | {write_stages(guess)}"
            if "indices" in guess.cut:  # the first file is always looked at
                line = f'open_dataset(["{episode.file}", url])'
            raise DataError(
                f"{episode.location}: holds several episodes if it is cut {guess.reason}, unlike the files that were "
                f"looked at. If episodes end there, use {line}. If each file is one episode, use {self.whole}."
            )


def _read_small(column: Column) -> Array:
    """An npz member is read past the cache, which would take longer than all else in opening its file."""
    return column[:] if (array := stored_array(column)) is None else array.values()


def _is_plain(key: str, values: Array) -> bool:
    """Whether a watched key is just as in a file of one episode. This spares most files a closer look."""
    if _is_named(START_FLAGS, key):
        return not np.count_nonzero(values[1:])
    if _is_named(END_FLAGS, key):
        return not np.count_nonzero(values[:-1])
    if _is_named(CONTINUE_FLAGS, key):
        return values.dtype.kind in "biuf" and bool(values[:-1].all())
    if _is_named(STEP_NUMBERS, key):
        return values.dtype.kind not in "iuf" or bool((values[1:] > values[:-1]).all())
    return bool(np.all(values == values[:1]))


@lru_cache(1024)
def _is_named(names: tuple[str, ...], key: str) -> bool:
    return bool(keys_named(names, [key, key.partition("/")[2]]))
