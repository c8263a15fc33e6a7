"""The formats' libraries, each imported on first use, so that a missing or broken one stops only its own format."""

import importlib
from functools import cached_property
from types import ModuleType
from typing import TYPE_CHECKING, Any

from episodepipes.base.errors import CodecError

__all__ = [
    "Image",
    "ImageDraw",
    "ImageFont",
    "av",
    "deflate",
    "google_crc32c",
    "h5py",
    "imagecodecs",
    "lmdb",
    "numcodecs",
    "pa",
    "pq",
    "simplejpeg",
]


class _Library:
    """Stands in for the module `name`, which `purpose` needs and `package` installs."""

    def __init__(self, name: str, package: str, purpose: str) -> None:
        self._name, self._package, self._purpose = name, package, purpose

    @cached_property
    def _module(self) -> ModuleType:
        try:
            return importlib.import_module(self._name)
        except Exception as error:  # one that was built for another NumPy or FFmpeg may raise anything
            raise CodecError(
                f"{self._purpose} needs the package {self._package}, which cannot be imported ({error}); "
                f"run pip install --upgrade {self._package}."
            ) from error

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":  # doctest and pickle probe every object for these
            raise AttributeError(name)
        return getattr(self._module, name)


if TYPE_CHECKING:
    import av
    import deflate
    import google_crc32c
    import h5py
    import imagecodecs
    import lmdb
    import numcodecs
    import pyarrow as pa
    import pyarrow.parquet as pq
    import simplejpeg
    from PIL import Image, ImageDraw, ImageFont
else:
    av = _Library("av", "av", "Video")
    deflate = _Library("deflate", "deflate", "An npz file, a torch file or a file in a store")
    google_crc32c = _Library("google_crc32c", "google-crc32c", "A checksum of RLDS or Zarr")
    imagecodecs = _Library("imagecodecs", "imagecodecs", "A JPEG XL or JPEG 2000 picture in Zarr")
    numcodecs = _Library("numcodecs", "numcodecs", "A compressed Zarr array")
    h5py = _Library("h5py", "h5py", "HDF5")
    lmdb = _Library("lmdb", "lmdb", "LMDB")
    pa = _Library("pyarrow", "pyarrow", "Parquet")
    pq = _Library("pyarrow.parquet", "pyarrow", "Parquet")
    simplejpeg = _Library("simplejpeg", "simplejpeg", "JPEG")
    Image = _Library("PIL.Image", "pillow", "A picture")
    ImageDraw = _Library("PIL.ImageDraw", "pillow", "Drawing")
    ImageFont = _Library("PIL.ImageFont", "pillow", "Drawing")
