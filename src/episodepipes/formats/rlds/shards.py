"""The shards of RLDS that are meant: of one version, one configuration and one split of each dataset."""

import posixpath
import re
import warnings

from episodepipes.extending import DataError, DataWarning, File, natural, quoted
from episodepipes.formats.common.known_format import Found
from episodepipes.formats.rlds.description import Info, ShardName, info_beside

_VERSION = re.compile(r"\d+\.\d+\.\d+")
_UNFINISHED = re.compile(rf"{_VERSION.pattern}\.incomplete.*|incomplete\..*_{_VERSION.pattern}")


def choose_shards(found: Found, split: str | None) -> tuple[list[File], str]:
    """Give the shards that are meant, and say in words which those are."""
    folders: dict[str, list[File]] = {}
    for file in found.files:
        folders.setdefault(posixpath.dirname(file.url), []).append(file)
    unnamed = [folder for folder in folders if found.places.named_above(folder)]
    passed = _find_superseded(unnamed)
    infos = {folder: info_beside(files[0]) for folder, files in folders.items() if folder not in passed}
    _check_one_config({folder: info for folder, info in infos.items() if folder in unnamed}, found)
    shards, names = [], dict[str, None]()
    for folder, info in infos.items():
        name, chosen, others = _choose_split(folders[folder], info, split, found.max_errors)
        shards += chosen
        names[f'split "{name}"' + (f" (there is also {quoted(others)})" if others else "")] = None
    newest = "the newest version, " if passed else ""
    return shards, newest + ", ".join(names)


def _find_superseded(folders: list[str]) -> set[str]:
    """Find the folders beside a dataset's newest version, which is the one that TensorFlow Datasets loads."""
    versions = [folder for folder in folders if _VERSION.fullmatch(posixpath.basename(folder))]
    newest = {posixpath.dirname(folder): folder for folder in sorted(versions, key=natural)}
    unfinished = [folder for folder in folders if _UNFINISHED.fullmatch(posixpath.basename(folder))]
    return {folder for folder in versions + unfinished if newest.get(posixpath.dirname(folder), folder) != folder}


def _check_one_config(infos: dict[str, Info], found: Found) -> None:
    """Refuse `name/config/version` for several configs, which may well hold the same episodes."""
    first: dict[tuple[str, str], str] = {}
    for folder, info in infos.items():
        config = posixpath.dirname(folder)
        if info.config and found.places.named_above(config):
            other = first.setdefault((posixpath.dirname(config), info.name), config)
            if other != config:
                raise DataError(
                    f'{other} and {config} are two configurations of "{info.name}". Open the folder of one, or pass '
                    "a list of those to read together."
                )


def _choose_split(
    files: list[File], info: Info, name: str | None, max_errors: int
) -> tuple[str, list[File], list[str]]:
    """Of one folder, give the split that is meant, its shards, and the other splits that are there."""
    folder, splits = posixpath.dirname(files[0].url), info.counts
    shards = {file: shard for file in files if (shard := info.identify(file)) is not None}
    there = [key for key in splits if any(shard.split == key for shard in shards.values())]
    if (name := name or (there[0] if len(there) == 1 else "train")) not in there:
        raise DataError(f'{folder}: has no shard of "{name}"; split= may be {quoted(there)}, of {quoted(splits)}.')
    chosen = _by_number({file: shard for file, shard in shards.items() if shard.split == name})
    lacking = sorted(set(range(len(splits[name]))) - chosen.keys())
    message = f'{folder}: "{name}" lacks {len(lacking)} of its {len(splits[name])} shards: {quoted(lacking, 8)}'
    if len(lacking) > max_errors:
        raise DataError(f"{message}. Fetch them, or pass max_errors={len(lacking)} to go without.")
    if lacking:
        warnings.warn(f"{message}.", DataWarning, stacklevel=1)
    return name, list(chosen.values()), [key for key in there if key != name]


def _by_number(shards: dict[File, ShardName]) -> dict[int, File]:
    """Number a split's shards. Beside those that are named exactly, others are left from another dataset or run."""
    exact = {file: shard for file, shard in shards.items() if shard.exact}
    found: dict[int, File] = {}
    for file, shard in (exact or shards).items():
        if (other := found.setdefault(shard.number, file)) is not file:
            raise DataError(f'{file} and {other.name} both pass for shard {shard.number} of "{shard.split}"; move one.')
    return found
