"""Finding the episodes of an LMDB, which has no table of them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby, permutations
from typing import Any, NamedTuple

from episodepipes.extending import DataError, File, MissingKeyError, natural
from episodepipes.formats.common.key_templates import Label, Template
from episodepipes.formats.lmdb.codecs import Codec
from episodepipes.formats.lmdb.columns import decode_value, fetch, kinds_of_key
from episodepipes.formats.lmdb.handles import get_values, transaction

_CHUNK = 2**14


class KeySpan(NamedTuple):
    """One episode's steps, as the keys number them."""

    episode: Label
    first: int
    length: int


def scan(file: File, template: Template) -> list[KeySpan]:
    """The steps for which the template's key exists: one span for each {episode}. A gap is an error."""
    found: defaultdict[Label, list[int]] = defaultdict(list)
    with transaction(file) as reader:
        cursor = reader.cursor()
        keys = cursor.iternext(values=False) if cursor.set_range(template.prefix) else ()
        for key in map(bytes, keys):
            if not key.startswith(template.prefix):
                break
            if (place := template.parse(key)) is not None:
                found[place[0]].append(place[1])
    if not found:
        raise MissingKeyError(f'{file}: no key fits "{template.text}"; {kinds_of_key(file)}.')
    spans = []
    for episode in sorted(found, key=lambda label: natural(str(label))):
        steps = sorted(found[episode])
        if steps[-1] - steps[0] >= len(steps):
            gap = next(expected for expected, step in enumerate(steps, steps[0]) if step != expected)
            raise DataError(f'{file}: "{template.key(episode, gap).decode()}" is missing, though later steps exist.')
        spans.append(KeySpan(episode, steps[0], len(steps)))
    return spans


def scan_alike(file: File, templates: Mapping[str, Template]) -> dict[str, list[KeySpan]]:
    """`scan` for several columns, which must have the same episodes, starting at the same steps."""
    spans = {name: scan(file, template) for name, template in templates.items()}
    starts = {name: {(span.episode, span.first) for span in found} for name, found in spans.items()}
    for name, other in permutations(templates, 2):
        for episode, first in sorted(starts[other] - starts[name], key=str):
            key = templates[name].key(episode, first)
            if get_values(file, [key])[0] is None:  # or it is the other column that starts late
                present = templates[other].key(episode, first)
                raise DataError(f'{file}: "{key.decode()}" is missing, though "{present.decode()}" exists.')
    return spans


def check_nothing_outside(file: File, whole: KeySpan, templates: Iterable[Template], marker: str) -> None:
    """Refuse steps just outside those that the marker covers, which would be lost."""
    keys = [key for template in templates for key in template.keys(0, [whole.first - 1, whole.first + whole.length])]
    for key, value in zip(keys, get_values(file, keys), strict=True):
        if value is not None:
            raise DataError(f'{file}: "{key.decode()}" exists, but there is no "{marker}" for its step.')


def by_label(file: File, whole: KeySpan, template: Template, codec: Codec) -> list[KeySpan]:
    """Episodes as runs of steps that store the same episode number or name."""
    spans, first = [], whole.first
    for label, run in groupby(_values(file, whole, template, codec)):
        spans.append(KeySpan(label, first, sum(1 for _ in run)))
        first += spans[-1].length
    return spans


def by_flag(file: File, whole: KeySpan, template: Template, codec: Codec) -> list[KeySpan]:
    """Episodes that each end on a true flag, or with the database."""
    ends = {step + 1 for step, done in enumerate(_values(file, whole, template, codec), whole.first) if done}
    stops = sorted(ends | {whole.first + whole.length})
    starts = [whole.first, *stops[:-1]]
    return [
        KeySpan(number, start, stop - start) for number, (start, stop) in enumerate(zip(starts, stops, strict=True))
    ]


def _values(file: File, whole: KeySpan, template: Template, codec: Codec) -> Iterator[Any]:
    stored, value, stop = None, None, whole.first + whole.length
    for start in range(whole.first, stop, _CHUNK):
        keys = template.keys(0, range(start, min(start + _CHUNK, stop)))
        for key, data in zip(keys, fetch(file, keys), strict=True):
            if data != stored:  # most steps repeat the one before
                stored, value = data, decode_single(file, key, data, codec)
            yield value


def decode_single(file: File, key: bytes, data: bytes, codec: Codec) -> Any:
    """A key's value, which must be one number or name."""
    value = decode_value(file, key, data, codec)
    if getattr(value, "size", 1) != 1:
        raise DataError(f'{file}: "{key.decode()}" holds {value.size} values where one is needed.')
    return value.item() if hasattr(value, "item") else value
