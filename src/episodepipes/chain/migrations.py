"""All that serves states of version 1: their fingerprints, which are prose, and the orders of their time.

Such a state finishes its epoch on a copy of the chain that orders as its era did. Era 0 is today's. Two releases wrote
version 1, and only the fingerprint tells which: era 1 is the later, and era 2 the first.
"""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from fractions import Fraction
from typing import Any

from episodepipes.base.errors import Lines, StateError
from episodepipes.chain.fingerprint import Mark, other_order
from episodepipes.chain.link import Junction, Link, Operation, Place
from episodepipes.chain.mixing import Mix
from episodepipes.chain.placement import Placement
from episodepipes.chain.view import View

VERSION = 1
ADVICE = ", and give segment drop_last=True, as this state is from before it added a last window"
"""For a loader that has counted the items of today's era."""

_ERAS = _LATER, _FIRST = 1, 2
_NAMED_READERS = re.compile(r"(^|: )read_(lerobot|calvin|lmdb)(?= of |$)")  # the others' episodes were "episodes"
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]*)?")


def is_line(line: object) -> bool:
    return type(line) is str


def find_era(state: Mapping[str, Any], link: Link, look: Callable[[Link], View]) -> int:
    """The era in which the chain has the state's fingerprint. A chain that has it in none is refused."""
    saved = [_NAMED_READERS.sub(r"\1episodes", line) for line in state["fingerprint"]]
    for era in _ERAS:
        if write_lines(link, look(chain_of_era(link, era))) == saved:
            _check_arguments(state, link)
            return era
    raise other_order(saved, write_lines(link, look(chain_of_era(link, _LATER))))


def _check_arguments(state: Mapping[str, Any], link: Link) -> None:
    """Refuse a state if an argument that it noted is another number than the attribute of that name."""
    arguments = state.get("arguments", {})
    if not isinstance(arguments, Mapping):
        raise StateError("The state is damaged: its arguments are not a mapping.")
    changed = []
    for stage, own in link.name_links().items():
        for name, now in own.arguments.items():
            then = str(arguments.get(f"{stage}: {name}"))
            if _NUMBER.fullmatch(then) and type(now) in (int, float) and Fraction(then) != Fraction(repr(now)):
                changed.append(f"  {stage}: {name} was {then}, and is {now}")
    if changed:
        cure = 'If that leaves the order as it was, first call state.pop("arguments").'
        raise StateError(Lines.of("The state was saved with other arguments:", *changed, cure))


# The orders


def chain_of_era(link: Link, era: int) -> Link:
    """The chain as it ordered its items in that era."""
    if not era:
        return link
    if ("era", era) not in link.memo:
        old = copy.copy(link)
        old.upstream = link.upstream and chain_of_era(link.upstream, era)
        old.stage = _stage_of_era(link.stage, era)
        old.incoming = replace(link.incoming, joined=False)  # consecutive did not spread what concat had joined
        if link.branches or not link.traits.catalogue:  # the files and episodes are the same in every era
            old.memo = {}
        link.memo["era", era] = old
    found: Link = link.memo["era", era]
    return found


def _stage_of_era(stage: Operation, era: int) -> Operation:
    if isinstance(stage, Mix) and era == _FIRST:
        stage = _FirstMix(**{field.name: getattr(stage, field.name) for field in fields(stage)})
    if isinstance(stage, Junction):
        stage = copy.copy(stage)
        stage.branches = [chain_of_era(branch, era) for branch in stage.branches]
    for name, value in vars(stage).items():
        if isinstance(value, Placement) and value.adds_last:  # segment added no window at the episode's end
            stage, placement = copy.copy(stage), copy.copy(value)
            placement.adds_last = False
            setattr(stage, name, placement)
    return stage


class _FirstMix(Mix):
    """Measured another pass than it gave first, and rounded tiny weights alike in every epoch."""

    def open_first_pass(self, link: Link, place: Place) -> View | None:
        return replace(place, link=link).open() if link.traits.sized else None

    def draw_phases(self, shares: object, place: Place) -> None:
        return None


# The fingerprints


def write_lines(link: Link, view: View) -> list[str]:
    """The fingerprint of version 1, for a view of the chain in an old era."""
    kinds = {one.stage._name_: [kind.__name__ for kind in type(one.stage).__mro__] for one in link.walk()}
    return [
        "".join(f"pipe {number}: " for number in mark.get("pipe", ())) + _write_line(mark, kinds.get(mark["stage"], []))
        for mark in view.order
    ]


_CALLS = {
    "shuffle_buffer": "shuffle_buffer({size}, seed={seed})",
    "Stream": "{stage}(seed={seed})",
    "Expand": "{stage}",
    "shuffle": "shuffle(seed={seed}, lanes={lanes}, span={span})",
    "take": "take({start}, {stop})",
    "slice": "slice({start}, {stop}, {step})",
    "repeat": "repeat({count})",
    "batch": "batch({size}, drop_last={drop_last})",
    "consecutive": "consecutive({length}) in {rows} rows",
    "list_files": "list_files of {files} files, {names}",
    "read": "episodes",
}
"""By the name of a stage or of one of its classes; the first that fits."""


def _write_line(mark: Mark, kinds: list[str]) -> str:
    values = {"seed": 0, **mark.get("arguments", {}), **mark}
    stage = mark["stage"]
    if "Stream" not in kinds and (line := _write_special(stage, values, "segment" in kinds)) is not None:
        return line
    line = next((call for kind, call in _CALLS.items() if kind in (*kinds, stage)), "{stage}").format_map(values)
    if "kept" in mark:
        return f"{line} keeping {mark['kept']}, {mark['choice']}"
    if "made" in mark:  # by a table stage
        return (
            f"{line} of {_write_summary(mark)}"
            if stage == "concat"
            else f"{line} giving {_write_summary(mark['made'])}"
        )
    return f"{line} of {_write_summary(mark)}" if "digest" in mark else line


def _write_special(stage: str, values: Mapping[str, Any], segments: bool) -> str | None:
    if segments or stage == "sample":
        return _write_windows(stage, values)
    if stage == "source":
        if "listed" not in values:
            return "source of a stream"
        parts = values.get("names"), _write_summary(values) if "digest" in values else None
        return ", ".join([f"source of {values['listed']} items", *filter(None, parts)])
    if stage == "shard":
        whose = f", rank={values['rank']}" if "rank" in values else ""
        return f"shard({values['remainder']!r}, world_size={values['world_size']}{whose})"
    if stage == "mix":
        shares = ", ".join(f"{share:.9g}" for share in values["shares"])
        per = "" if values["per"] == 256 else f"per={values['per']}, "
        anew = ", rounded anew" if values["rounded_anew"] else ""
        return f"mix([{shares}], until={values['until']!r}, {per}seed={values['seed']}){anew}"
    if stage == "concat" and "digest" not in values:
        return "concat of a ReplayBuffer"
    return None


def _write_windows(stage: str, values: Mapping[str, Any]) -> str:
    line = "segment({length}, stride={stride}, pad={pad!r}, min_steps={min_steps}, margin=({margin[0]}, {margin[1]}))"
    line = line.format_map(values)
    if stage == "sample" and "digest" not in values:
        return f"sample(seed={values['seed']}) from {line} of a ReplayBuffer"
    if stage == "sample":
        line = f"sample(seed={values['seed']}, weights={values['weights']}) from {line}"
    if "digest" in values:
        line += f" of {_write_summary(values)}"
    return f"{line}, where {values['kept']} are kept, {values['choice']}" if "kept" in values else line


def _write_summary(data: Mapping[str, Any]) -> str:
    if "episodes" in data:
        return f"{data['episodes']} episodes with {data['steps']} steps, {data['digest']}"
    return f"{data['items']} items with {data['parts']} parts, {data['digest']}"
