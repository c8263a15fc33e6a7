"""Putting a new dataset in its folder, so that a kill leaves the old one or the new one, and all other files stay.

A folder that is there already cannot be swapped in one step: it may be a mount, or hold a git history. So its files are
exchanged one by one, while `meta/info.json` is a note that sends readers to the old ones. The new `info.json` is last.
"""

import glob
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from episodepipes.extending import StorageError, lock, quoted, write_errors
from episodepipes.formats.lerobot.metadata import INFO, NOTES, STATISTICS, SUBTASKS, TASKS
from episodepipes.formats.lerobot.modality import MODALITY
from episodepipes.formats.lerobot.unfinished import OLD, WORK, added_files, note_of
from episodepipes.formats.lerobot.writing.files import EPISODES, new_file

_META_V3 = [STATISTICS, TASKS, SUBTASKS, NOTES, EPISODES]
_META_V2 = [
    STATISTICS,
    SUBTASKS,
    NOTES,
    *(f"meta/{name}.jsonl" for name in ("tasks", "subtasks", "episodes", "episodes_stats")),
]


def check_target(target: Path, overwrite: bool) -> None:
    """Refuse a folder that holds a dataset, unless it may be replaced, or that holds something else."""
    with write_errors(str(target)):
        if (info := _find_old_info(target)) is not None:
            if not overwrite:
                raise StorageError(f"{target}: holds a dataset already; pass overwrite=True to replace it.")
            _check_folders(target, _list_old_files(target, info))
        elif target.exists() and not (target / INFO).exists() and any(map(_holds_files, target.iterdir())):
            raise StorageError(f"{target}: is not empty, and holds no LeRobot dataset; name a new folder.")


@contextmanager
def draft_for(target: Path, overwrite: bool) -> Iterator[Path]:
    """A hidden folder, whose dataset becomes the target's if the block ends well. It keeps a killed run's videos."""
    is_new = not target.exists()
    draft = target.with_name(f".{target.name}.unfinished") if is_new else target / WORK / "new"
    with write_errors(str(target)):
        target.parent.mkdir(parents=True, exist_ok=True)
        with lock(f"{draft}.lck" if is_new else f"{target / WORK}.lck") as mine:
            if not mine:
                raise StorageError(f"{target}: another process is writing it.")
            check_target(target, overwrite)
            if _read_note(target) is None:  # so this is what a run had left to delete
                shutil.rmtree(target / OLD, ignore_errors=True)
            for stale in (draft / "meta", draft / "data"):
                shutil.rmtree(stale, ignore_errors=True)
            yield draft
            if is_new:
                draft.rename(target)
            else:
                _exchange_files(draft, target)
                shutil.rmtree(target / WORK)


def _exchange_files(draft: Path, target: Path) -> None:
    info, new = _find_old_info(target), [path for path in _list_files(draft) if path != INFO]
    for path in _read_note(target) or ():
        (target / path).unlink(missing_ok=True)
    old = [] if info is None else _list_old_files(target, info)
    if info is not None and (modality := f"meta/{MODALITY}") in new and os.path.lexists(target / modality):
        old.append(modality)  # which is often the user's own work, and so stays unless there is a new one
    _check_folders(target, new)
    if others := [path for path in sorted(set(new) - set(old)) if os.path.lexists(target / path)]:
        raise StorageError(f"{target}: {quoted(others, 3)} would be replaced, and is no part of its dataset; move it.")

    if info == target / INFO:
        _write(target / OLD / INFO, info.read_bytes())
    _write_note(draft, target, [])
    for path in old:
        _move(target / path, target / OLD / path)
    _write_note(draft, target, new)
    for path in [*new, INFO]:
        _move(draft / path, target / path)
    for folder in {(target / path).parent for path in old}:
        with suppress(OSError):  # only empty ones go
            os.removedirs(folder)


def _write_note(draft: Path, target: Path, added: list[str]) -> None:
    """Write the note by way of the draft: a write to an `info.json` that is a link would go into another's file."""
    _write(note := draft / "meta/note", note_of(added))
    _move(note, target / INFO)


def _write(path: Path, content: bytes) -> None:
    with new_file(path) as stream:
        stream.write(content)


def _move(path: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    if path.is_symlink():  # a relative link would lead nowhere from its new place
        destination.unlink(missing_ok=True)
        destination.symlink_to(path.resolve())
        path.unlink()
    else:
        path.replace(destination)


def _read_note(target: Path) -> list[str] | None:
    """The files that a killed run may have added, or None if no exchange is under way."""
    return added_files((target / INFO).read_bytes()) if (target / INFO).exists() else None


def _find_old_info(target: Path) -> Path | None:
    """The `info.json` of the dataset that the folder holds."""
    info = target / INFO if _read_note(target) is None else target / OLD / INFO
    return info if info.exists() else None


def _list_old_files(target: Path, info: Path) -> list[str]:
    """The files that have the names which `info` gives to its dataset's, apart from `info.json` itself."""
    try:
        declared = json.loads(info.read_bytes())
        cameras = [key for key, feature in declared["features"].items() if feature["dtype"] == "video"]
        templates = [declared["data_path"], *(_META_V3 if declared["codebase_version"] == "v3.0" else _META_V2)]
        templates += [(declared.get("video_path") or "").replace("{video_key}", camera) for camera in cameras]
        patterns = [r"\d+".join(map(re.escape, re.split(r"\{.*?\}", template))) for template in templates]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise StorageError(
            f"{info}: is damaged, so the dataset's files cannot be told from others; name a new folder."
        ) from error
    is_own, files = re.compile("|".join(patterns)).fullmatch, _list_files(target)
    for path in files:
        if path.startswith("meta/episodes/") and path.endswith(".parquet") and not is_own(path):
            raise StorageError(f"{target / path}: would pass for a list of the new dataset's episodes; move it.")
    return list(filter(is_own, files))


def _list_files(folder: Path) -> list[str]:
    """List the files that are not hidden. Links to folders are followed, as readers follow them."""
    found = glob.iglob("**", root_dir=folder, recursive=True)
    return sorted(Path(path).as_posix() for path in found if not (folder / path).is_dir())


def _holds_files(path: Path) -> bool:
    """Whether a path is a file or holds one. Hidden files do not count, nor what a new file system has."""
    if path.name.startswith(".") or path.name == "lost+found":
        return False
    return not path.is_dir() or any(map(_holds_files, path.iterdir()))


def _check_folders(target: Path, paths: list[str]) -> None:
    for folder in {target / parent for path in paths for parent in Path(path).parents[:-1]}:
        if folder.is_symlink() or os.path.ismount(folder):
            raise StorageError(
                f"{folder}: is a link or a mount, so another dataset may have the same files; name a new folder."
            )
