"""Looking into a file of arrays for many episodes, and the arrangement that divides them."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from episodepipes.extending import DataError, File, quoted
from episodepipes.formats.common.known_format import Arrangement, Found
from episodepipes.formats.common.named_arrays import NamedArrays
from episodepipes.formats.common.stored import BATCH_DIMS, Stored
from episodepipes.formats.flat.by_steps import guess_flat
from episodepipes.formats.flat.guess import Guess, Sample, call
from episodepipes.formats.flat.stacked import guess_stacked, guess_tensordict


def arrange_arrays(format: NamedArrays, found: Found) -> Arrangement:
    """Read the files as `format`, and divide them if they hold many episodes each."""
    format = found.configure(format)
    for file in choose_samples(found):
        guess = Guess()
        with suppress(DataError):  # which the reader reports
            guess = _guess_arrays(format.arrays(format.find(file, None)), found.alone)
        refuse_doubt(guess, file, format.layout, found)
        if guess.length_from is not None:
            format = found.configure(format, length_from=guess.length_from, meta=guess.meta, optional=guess.meta)
        if guess != Guess():
            return divide(Arrangement(format.title, found.files, format), guess)
    return Arrangement(format.title, found.files, format)


def choose_samples(found: Found) -> list[File]:
    """Choose the files to guess from. The largest is the likeliest to hold several episodes."""
    if not found.guessing:
        return []
    return list(dict.fromkeys([max(found.files, key=lambda file: file.size), found.files[0]]))


def guess_division(sample: Sample) -> Guess:
    return guess_stacked(sample) or guess_flat(sample)


def _guess_arrays(arrays: Mapping[str, Stored], alone: bool) -> Guess:
    columns = {key: array.column(per_step=True) for key, array in arrays.items() if array.rows is not None}
    sample = Sample(columns, alone)
    if BATCH_DIMS not in arrays:
        return guess_division(sample)
    return guess_tensordict(sample) if arrays[BATCH_DIMS].column(per_step=False)[0] == 2 else guess_flat(sample)


def refuse_doubt(guess: Guess, file: File, layout: str, found: Found) -> None:
    """Refuse a file that can be read in several ways, and give the line for each."""
    if guess.doubt is None:
        return
    whole = call("open_dataset", "url", layout=layout, **found.options)
    if layout == "pickle" and not file.name.lower().endswith((".pkl", ".pickle")):
        whole = f"list_files(url) | {call('read_pickle', **found.options)}"
    lines = {case: f"{whole} | {stages}" if stages else whole for case, stages in guess.doubt.choices.items()}
    raise DataError(
        f"{file}: {guess.doubt.cause}. " + " ".join(f"If {case}, use {line}." for case, line in lines.items())
    )


def divide(whole: Arrangement, guess: Guess) -> Arrangement:
    """Add the `unstack` and the `cut` that were guessed, and say so in the title."""
    title = whole.title
    if guess.unstack is not None:
        time_first = "time_first" in guess.unstack
        title += ", with environments on the second axis" if time_first else ", with an episode in each row"
    if guess.cut is not None:
        rule = next(iter(guess.cut.values()))
        keys = [rule] if isinstance(rule, str) else [key for key in rule if isinstance(key, str)]
        title += f", cut by {quoted(keys)}" if keys else ", cut where the observations jump"
    return replace(whole, title=title, unstack=guess.unstack, cut=guess.cut)
