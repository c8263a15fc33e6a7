"""Files that are read and parsed in one go."""

from collections.abc import Iterator
from contextlib import contextmanager

from episodepipes.extending import DataError, File, PipeError
from episodepipes.formats.common.stored import placeholder


def content(file: File) -> bytes:
    with file.open() as stream:
        data = stream.read()
    if cause := placeholder(data):
        raise DataError(cause)
    return data


@contextmanager
def parsing(where: File | str) -> Iterator[None]:
    """Puts the file, or a place in it, before the message of a `DataError`."""
    try:
        yield
    except RecursionError:
        raise DataError(f"{where}: its values are nested too deeply.") from None
    except DataError as error:
        raise type(error)(f"{where}: {error}.") from error.__cause__


@contextmanager
def understanding(writer: str) -> Iterator[None]:
    """For code that picks a description apart, and takes its form for granted."""
    try:
        yield
    except PipeError:
        raise
    except KeyError as error:
        raise DataError(f"it lacks {error}") from error
    except (ValueError, TypeError, AttributeError, ArithmeticError, IndexError) as error:
        raise DataError(f"it is not as {writer} writes it ({error})") from error
