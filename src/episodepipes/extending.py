"""All that the built-in formats are written with, so that yours can be as fast."""

from episodepipes.base.errors import (
    ChangedError,
    CodecError,
    DataError,
    DataWarning,
    Lines,
    MissingKeyError,
    PipeError,
    StorageError,
    at_least,
    lists_of_names,
    one_of,
    quoted,
)
from episodepipes.base.names import keys_named, natural
from episodepipes.base.per_process import PerProcess
from episodepipes.base.progress import SlowProgress
from episodepipes.base.session import Session
from episodepipes.base.texts import Texts
from episodepipes.core.arrays import Array, Ints, Layout, as_step, as_steps, layout_of
from episodepipes.core.clocks import count_nanoseconds, find_lifetime, match_times
from episodepipes.core.column import ArrayColumn, Column, block_length, held
from episodepipes.core.computed import Computed
from episodepipes.core.cutting import WholeArray, cut_up
from episodepipes.core.encoded import ByteRanges, EncodedColumn, identity_on_disk
from episodepipes.core.episode import Episode, common_length, keys_under, rate_of
from episodepipes.core.inference import USUAL_NAMES
from episodepipes.core.lazy import LazyColumn
from episodepipes.core.mappings import LazyColumns
from episodepipes.core.nesting import flattened
from episodepipes.core.pose import Pose
from episodepipes.core.rows import Rows, Slice, base_of, mark_stale
from episodepipes.core.schema import About, Meaning, Schema
from episodepipes.core.streams import Timed, timed_episode
from episodepipes.core.table import EpisodeTable
from episodepipes.reading.format import Format
from episodepipes.reading.reader import StepReader
from episodepipes.statistics.tally import Tally
from episodepipes.storage.atomic import replacing, write_errors
from episodepipes.storage.collector import collector_paused
from episodepipes.storage.downloads import download
from episodepipes.storage.file import File, Location
from episodepipes.storage.file_set import FileSet
from episodepipes.storage.listing import (
    Folder,
    ids_of,
    largest_file,
    places_by_suffix,
    select_files,
    take_files,
)
from episodepipes.storage.locks import lock
from episodepipes.storage.many_files import ManyFiles
from episodepipes.storage.part import Part
from episodepipes.storage.places import Places
from episodepipes.storage.saved_table import SavedTable
from episodepipes.storage.whole_files import local_copy

__all__ = [
    "USUAL_NAMES",
    "About",
    "Array",
    "ArrayColumn",
    "ByteRanges",
    "ChangedError",
    "CodecError",
    "Column",
    "Computed",
    "DataError",
    "DataWarning",
    "EncodedColumn",
    "Episode",
    "EpisodeTable",
    "File",
    "FileSet",
    "Folder",
    "Format",
    "Ints",
    "Layout",
    "LazyColumn",
    "LazyColumns",
    "Lines",
    "Location",
    "ManyFiles",
    "Meaning",
    "MissingKeyError",
    "Part",
    "PerProcess",
    "PipeError",
    "Places",
    "Pose",
    "Rows",
    "SavedTable",
    "Schema",
    "Session",
    "Slice",
    "SlowProgress",
    "StepReader",
    "StorageError",
    "Tally",
    "Texts",
    "Timed",
    "WholeArray",
    "as_step",
    "as_steps",
    "at_least",
    "base_of",
    "block_length",
    "collector_paused",
    "common_length",
    "count_nanoseconds",
    "cut_up",
    "download",
    "find_lifetime",
    "flattened",
    "held",
    "identity_on_disk",
    "ids_of",
    "keys_named",
    "keys_under",
    "largest_file",
    "layout_of",
    "lists_of_names",
    "local_copy",
    "lock",
    "mark_stale",
    "match_times",
    "natural",
    "one_of",
    "places_by_suffix",
    "quoted",
    "rate_of",
    "replacing",
    "select_files",
    "take_files",
    "timed_episode",
    "write_errors",
]
