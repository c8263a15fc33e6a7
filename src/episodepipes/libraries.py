"""Other people's libraries, each imported on first use.

A program pays only for those that it uses, and a missing or broken one stops only what needs it.
"""

import importlib
import sys
import threading
from types import ModuleType
from typing import TYPE_CHECKING, Any

from episodepipes.base.errors import CodecError
from episodepipes.base.per_process import PerProcess

__all__ = [
    "Image",
    "ImageDraw",
    "ImageFont",
    "av",
    "bz2",
    "deflate",
    "descriptor_pb2",
    "descriptor_pool",
    "google_crc32c",
    "h5py",
    "imagecodecs",
    "import_lock",
    "is_imported",
    "jax",
    "lmdb",
    "load_library",
    "lz4_frame",
    "mcap_data_stream",
    "mcap_records",
    "message_factory",
    "ml_dtypes",
    "numcodecs",
    "pa",
    "pq",
    "protobuf_message",
    "rosbags_typesys",
    "simplejpeg",
    "sqlite3",
    "torch",
    "torchvision_v2",
    "yaml",
    "zstandard",
]


import_lock = PerProcess(threading.RLock)
"""Held to import a library, and to start a worker. A child forked in mid-import would wait for that import for ever."""


class _Library:
    """Stands in for the module `name`, which `purpose` needs and `package` installs."""

    __slots__ = ("__dict__", "_name", "_package", "_purpose")

    def __init__(self, name: str, package: str, purpose: str) -> None:
        self._name, self._package, self._purpose = name, package, purpose

    def import_module(self) -> ModuleType:
        """Import the module, and share its namespace, so that a name costs no more here than it does there."""
        try:
            with import_lock.get():
                module = importlib.import_module(self._name)
        except Exception as error:  # one that was built for another NumPy or FFmpeg may raise anything
            raise CodecError(
                f"{self._purpose} needs the package {self._package}, which cannot be imported ({error}); "
                f"run pip install --upgrade {self._package}."
            ) from error
        self.__dict__ = vars(module)
        return module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # doctest and pickle probe every object for these
            raise AttributeError(name)
        return getattr(sys.modules[self._name] if vars(self) else self.import_module(), name)


def load_library(library: Any) -> ModuleType:
    """Import one of this module's libraries now, rather than on first use."""
    module: ModuleType = library.import_module()
    return module


def is_imported(name: str) -> bool:
    """Whether the program has imported a module. If it has not, no value can be of that module's types."""
    return sys.modules.get(name) is not None


if TYPE_CHECKING:
    import bz2
    import sqlite3

    import av
    import deflate
    import google.protobuf.descriptor_pb2 as descriptor_pb2
    import google.protobuf.descriptor_pool as descriptor_pool
    import google.protobuf.message as protobuf_message
    import google.protobuf.message_factory as message_factory
    import google_crc32c
    import h5py
    import imagecodecs
    import jax
    import lmdb
    import lz4.frame as lz4_frame
    import mcap.data_stream as mcap_data_stream
    import mcap.records as mcap_records
    import ml_dtypes
    import numcodecs
    import pyarrow as pa
    import pyarrow.parquet as pq
    import rosbags.typesys as rosbags_typesys
    import ruamel.yaml as yaml
    import simplejpeg
    import torch
    import torchvision.transforms.v2 as torchvision_v2
    import zstandard
    from PIL import Image, ImageDraw, ImageFont
else:
    av = _Library("av", "av", "Video")
    deflate = _Library("deflate", "deflate", "An npz file, a torch file or a file in a store")
    google_crc32c = _Library("google_crc32c", "google-crc32c", "A checksum of RLDS or Zarr")
    imagecodecs = _Library("imagecodecs", "imagecodecs", "A JPEG XL or JPEG 2000 picture in Zarr")
    numcodecs = _Library("numcodecs", "numcodecs", "A compressed Zarr array")
    h5py = _Library("h5py", "h5py", "HDF5")
    jax = _Library("jax", "jax", "A JAX array")
    lmdb = _Library("lmdb", "lmdb", "LMDB")
    ml_dtypes = _Library("ml_dtypes", "ml_dtypes", "bfloat16")
    pa = _Library("pyarrow", "pyarrow", "Parquet")
    pq = _Library("pyarrow.parquet", "pyarrow", "Parquet")
    simplejpeg = _Library("simplejpeg", "simplejpeg", "JPEG")
    torch = _Library("torch", "torch", "A tensor")
    torchvision_v2 = _Library("torchvision.transforms.v2", "torchvision", "Resizing")
    Image = _Library("PIL.Image", "pillow", "A picture")
    ImageDraw = _Library("PIL.ImageDraw", "pillow", "Drawing")
    ImageFont = _Library("PIL.ImageFont", "pillow", "Drawing")
    bz2 = _Library("bz2", "bz2", "A ROS 1 bag in bz2")
    sqlite3 = _Library("sqlite3", "sqlite3", "A ROS 2 bag in SQLite")
    _OF_BAGS = "episodepipes[ros]", "A recording"
    descriptor_pb2 = _Library("google.protobuf.descriptor_pb2", *_OF_BAGS)
    descriptor_pool = _Library("google.protobuf.descriptor_pool", *_OF_BAGS)
    message_factory = _Library("google.protobuf.message_factory", *_OF_BAGS)
    protobuf_message = _Library("google.protobuf.message", *_OF_BAGS)
    lz4_frame = _Library("lz4.frame", *_OF_BAGS)
    mcap_data_stream = _Library("mcap.data_stream", *_OF_BAGS)
    mcap_records = _Library("mcap.records", *_OF_BAGS)
    rosbags_typesys = _Library("rosbags.typesys", *_OF_BAGS)
    yaml = _Library("ruamel.yaml", *_OF_BAGS)
    zstandard = _Library("zstandard", *_OF_BAGS)
