"""The names of `episodepipes`, which imports this module when one of them is first used."""

from episodepipes import transforms
from episodepipes.base.errors import (
    CodecError,
    DataError,
    DataWarning,
    NotReadyError,
    PipeError,
    StateError,
    StorageError,
    WorkerError,
)
from episodepipes.chain.bases import Expand, Map, Stream
from episodepipes.chain.context import Context
from episodepipes.chain.pipe import Pipe
from episodepipes.chain.reorder import Reorder
from episodepipes.chain.report import JobError, Report
from episodepipes.chain.stage import Stage
from episodepipes.chain.tables import EpisodeMap, TableStage
from episodepipes.core.column import Column
from episodepipes.core.encoded import EncodedColumn
from episodepipes.core.episode import Episode, Segment
from episodepipes.core.field import Field
from episodepipes.core.goal import Goal
from episodepipes.core.pose import Pose
from episodepipes.drawing.sheet import draw
from episodepipes.pipes.augment import augment
from episodepipes.pipes.batch import batch
from episodepipes.pipes.cache import cache
from episodepipes.pipes.check_quality import check_quality
from episodepipes.pipes.collate import collate
from episodepipes.pipes.collect import collect
from episodepipes.pipes.concat import concat
from episodepipes.pipes.conform import conform
from episodepipes.pipes.consecutive import consecutive
from episodepipes.pipes.cut import cut
from episodepipes.pipes.declare import declare
from episodepipes.pipes.derive import derive
from episodepipes.pipes.describe import describe
from episodepipes.pipes.filter import filter as filter
from episodepipes.pipes.join import join
from episodepipes.pipes.list_files import list_files
from episodepipes.pipes.load_pictures import load_pictures
from episodepipes.pipes.locked import locked
from episodepipes.pipes.map import map as map
from episodepipes.pipes.merge import merge
from episodepipes.pipes.mix import mix
from episodepipes.pipes.n_step import n_step
from episodepipes.pipes.normalize import normalize
from episodepipes.pipes.open_dataset import open_dataset
from episodepipes.pipes.pack import pack
from episodepipes.pipes.prefetch import prefetch
from episodepipes.pipes.read import read
from episodepipes.pipes.read_calvin import read_calvin
from episodepipes.pipes.read_hdf5 import read_hdf5
from episodepipes.pipes.read_lerobot import read_lerobot
from episodepipes.pipes.read_lmdb import read_lmdb
from episodepipes.pipes.read_npz import read_npz
from episodepipes.pipes.read_pickle import read_pickle
from episodepipes.pipes.read_rlds import read_rlds
from episodepipes.pipes.read_table import read_table
from episodepipes.pipes.read_tar import read_tar
from episodepipes.pipes.read_torch import read_torch
from episodepipes.pipes.read_video import read_video
from episodepipes.pipes.read_zarr import read_zarr
from episodepipes.pipes.rename import rename
from episodepipes.pipes.repeat import repeat
from episodepipes.pipes.replay_buffer import ReplayBuffer
from episodepipes.pipes.resample import resample
from episodepipes.pipes.sample import sample
from episodepipes.pipes.save_deployment import save_deployment
from episodepipes.pipes.scan import scan
from episodepipes.pipes.segment import segment
from episodepipes.pipes.select import select
from episodepipes.pipes.shard import shard
from episodepipes.pipes.shuffle import shuffle
from episodepipes.pipes.shuffle_buffer import shuffle_buffer
from episodepipes.pipes.sidecar import sidecar
from episodepipes.pipes.source import source
from episodepipes.pipes.split import split
from episodepipes.pipes.stats import stats
from episodepipes.pipes.subsample import subsample
from episodepipes.pipes.take import take
from episodepipes.pipes.unstack import unstack
from episodepipes.pipes.write_lerobot import write_lerobot
from episodepipes.pipes.write_lmdb import write_lmdb
from episodepipes.pipes.write_npz import write_npz
from episodepipes.quality.report import Quality
from episodepipes.reading.format import Format
from episodepipes.statistics.saved import Stats
from episodepipes.storage.file import File

# `map` and `filter` are public too, but a star import of them would hide the built-ins.
__all__ = [
    "CodecError",
    "Column",
    "Context",
    "DataError",
    "DataWarning",
    "EncodedColumn",
    "Episode",
    "EpisodeMap",
    "Expand",
    "Field",
    "File",
    "Format",
    "Goal",
    "JobError",
    "Map",
    "NotReadyError",
    "Pipe",
    "PipeError",
    "Pose",
    "Quality",
    "Reorder",
    "ReplayBuffer",
    "Report",
    "Segment",
    "Stage",
    "StateError",
    "Stats",
    "StorageError",
    "Stream",
    "TableStage",
    "WorkerError",
    "augment",
    "batch",
    "cache",
    "check_quality",
    "collate",
    "collect",
    "concat",
    "conform",
    "consecutive",
    "cut",
    "declare",
    "derive",
    "describe",
    "draw",
    "join",
    "list_files",
    "load_pictures",
    "locked",
    "merge",
    "mix",
    "n_step",
    "normalize",
    "open_dataset",
    "pack",
    "prefetch",
    "read",
    "read_calvin",
    "read_hdf5",
    "read_lerobot",
    "read_lmdb",
    "read_npz",
    "read_pickle",
    "read_rlds",
    "read_table",
    "read_tar",
    "read_torch",
    "read_video",
    "read_zarr",
    "rename",
    "repeat",
    "resample",
    "sample",
    "save_deployment",
    "scan",
    "segment",
    "select",
    "shard",
    "shuffle",
    "shuffle_buffer",
    "sidecar",
    "source",
    "split",
    "stats",
    "subsample",
    "take",
    "transforms",
    "unstack",
    "write_lerobot",
    "write_lmdb",
    "write_npz",
]
