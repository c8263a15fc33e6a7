"""What the first rows of a table show: a known log with no header, names of pictures, or steps with no names."""

from collections.abc import Mapping

from episodepipes.extending import Column, DataError, File
from episodepipes.formats.common.picture_files import PICTURE, rule_for
from episodepipes.formats.common.whole import content
from episodepipes.formats.pickle_lists.format import suggest_names

UDACITY_HEADER = ("center", "left", "right", "steering", "throttle", "brake", "speed")


def is_udacity_log(file: File) -> bool:
    """Udacity's simulator writes no header."""
    cells = content(file).partition(b"\n")[0].split(b",") if file.name == "driving_log.csv" else []
    return len(cells) == len(UDACITY_HEADER) and cells[0].lower().endswith(b".jpg")


def names_pictures(file: File, column: Column) -> bool:
    if not len(column) or column.step_shape or not column.dtype.hasobject:
        return False
    return any(isinstance(name, str) and PICTURE.search(name.strip()) and rule_for(file, name) for name in column[:3])


def refuse_unnamed_steps(file: File, columns: Mapping[str, Column]) -> None:
    """Refuse JSON whose rows are transitions as lists, which end in a flag that nothing would cut by."""
    is_json = file.name.lower().endswith((".json", ".jsonl", ".ndjson"))
    if not is_json or list(columns) != ["value"] or not len(columns["value"]):
        return
    first = columns["value"][0]
    if not isinstance(first, list) or len(first) < 3:
        return
    if isinstance(first[0], list | dict) and isinstance(first[-1], bool | int | float):
        raise DataError(f"{file}: its rows are steps whose parts have no names; pass {suggest_names('header', first)}.")
