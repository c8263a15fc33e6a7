"""Files that are read in one go."""

from episodepipes.extending import DataError, File
from episodepipes.formats.common.errors import placeholder


def content(file: File) -> bytes:
    """Read all the file's bytes, and refuse one that only stands in for the data."""
    with file.open() as stream:
        data = stream.read()
    if cause := placeholder(data):
        raise DataError(cause)
    return data
