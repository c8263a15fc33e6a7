"""A file for a C library to read."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from episodepipes.extending import File, Session
from episodepipes.formats.common.open_files import keep_open


class Watched:
    """A file whose reader can stay open without a descriptor, and cannot mistake a failed read for damage.

    It reads only while `attached`. To the library, a failed read is the end of the file; the failure itself is raised
    on leaving, in place of whatever the library made of that.
    """

    closed = False

    def __init__(self, file: File) -> None:
        self.file = file
        self._stream: IO[bytes] | None = None
        self._position = 0
        self._failure: BaseException | None = None

    @contextmanager
    def attached(self, session: Session | None = None) -> Iterator[None]:
        """With a `session`, the file may stay open for its job's next read."""
        with self.file.open() if session is None else keep_open(self.file, session) as self._stream:
            try:
                yield
            finally:
                failure, self._failure, self._stream = self._failure, None, None
                if failure is not None:
                    raise failure from None

    def read(self, count: int) -> bytes:
        if self._stream is None or self._failure is not None or not 0 <= self._position < self.file.size:
            return b""
        try:
            self._stream.seek(self._position)
            data = self._stream.read(min(count, self.file.size - self._position))
        except BaseException as error:
            self._failure = error
            return b""
        self._position += len(data)
        return data

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.file.size)[whence]
        return self._position

    def close(self) -> None:
        """The descriptor belongs to `attached`."""

    def tell(self) -> int:
        return self._position
