"""A file that stays open from one read of a job to the next."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import IO

from episodepipes.extending import File, Session


class _LatestFile(ExitStack):
    file: File | None = None
    stream: IO[bytes]


@contextmanager
def keep_open(file: File, session: Session) -> Iterator[IO[bytes]]:
    """`file.open()`, but a local file is closed only when the job wants another or ends.

    Opening and closing take four system calls, each of which may hand the GIL to another worker.
    The stream may be at any place, and uses of this function cannot be nested.
    """
    latest = session.hold(_LatestFile, _LatestFile)
    if latest.file is not file:
        latest.file = None
        latest.close()
        latest.stream, latest.file = latest.enter_context(file.open()), file
    try:
        yield latest.stream
    except BaseException:
        latest.file = None
        latest.__exit__(*sys.exc_info())  # which names the file in a failure to read
        raise
    if file.remote:
        latest.file = None
        latest.close()
