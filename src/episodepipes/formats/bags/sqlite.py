"""The messages of a ROS 2 bag in SQLite. The file counts as one chunk, in which a message starts at its row's id."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import IO

from episodepipes.extending import DataError, File, StorageError, local_copy
from episodepipes.formats.bags.contents import PLAIN, BagContents, Channel, Chunk, describe_cut
from episodepipes.formats.common.errors import understanding
from episodepipes.libraries import sqlite3

MAGIC = b"SQLite format 3\0"
_MESSAGES = "SELECT topic_id, timestamp, rowid, length(data) FROM messages NOT INDEXED WHERE rowid > ? LIMIT ?"
_AT_ONCE = 1024  # rows


@contextmanager
def _connect(file: File) -> Iterator[sqlite3.Connection]:
    """`immutable` keeps SQLite from writing beside the file. `writable_schema` lets it read one that is cut short."""
    with local_copy(file) as path, understanding("rosbag2"):
        try:
            with closing(sqlite3.connect(f"{Path(path).as_uri()}?immutable=1", uri=True)) as database:
                database.executescript("PRAGMA writable_schema = ON; PRAGMA trusted_schema = OFF")
                yield database
        except sqlite3.Error as error:
            raise DataError(f"SQLite cannot read it ({error})") from error


def list_messages(file: File, stream: IO[bytes], max_bytes: int) -> BagContents:
    contents = BagContents()
    contents.chunks.append(Chunk(0, file.size, PLAIN, file.size))
    with _connect(file) as database:
        tables, definitions = _list_stored_tables(database), {}
        if not {"topics", "messages"} <= tables:
            raise DataError("it is no ROS 2 bag: it lacks the tables of topics and messages")
        if "message_definitions" in tables:
            query = "SELECT topic_type, CAST(encoded_message_definition AS BLOB) FROM message_definitions"
            definitions = {kind: text.decode("latin-1") for kind, text in database.execute(query)}
        for number, topic, encoding, kind in database.execute(
            "SELECT id, name, serialization_format, type FROM topics"
        ):
            contents.channels[int(number)] = Channel(str(topic), str(encoding), str(kind), definitions.get(kind, ""))
        cause = _list_rows(database, contents)
    stream.seek(16)
    header = stream.read(16)
    if file.size < (int.from_bytes(header[:2]) * int.from_bytes(header[12:])):  # the size of a page, and their count
        cause = "pages are missing"
    if cause:
        contents.lost = describe_cut(file.size, cause, "sqlite3 FILE .recover")
    with suppress(StorageError):
        if file.sibling(f"{file.name}-wal").size:
            contents.lost = (
                "its last messages are in a file that ends in -wal, as a recorder that was killed leaves it; "
                "`sqlite3 FILE 'PRAGMA wal_checkpoint'` repairs that"
            )
    return contents


def _list_stored_tables(database: sqlite3.Connection) -> set[str]:
    """Views, virtual tables and generated columns would run the file's own SQL."""
    listed = database.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table' AND rootpage > 0").fetchall()
    generated = "SELECT count(*) FROM pragma_table_xinfo(?) WHERE hidden"
    return {
        name
        for name, sql in listed
        if sql.upper().replace('"', "").startswith(f"CREATE TABLE {name.upper()}")
        and not database.execute(generated, [name]).fetchone()[0]
    }


def _list_rows(database: sqlite3.Connection, contents: BagContents) -> str:
    """Note the messages up to any damage, and give its cause. The rows just before it are fetched singly."""
    latest, count = -1, _AT_ONCE
    while True:
        try:
            rows = database.execute(_MESSAGES, [latest, count]).fetchall()
        except sqlite3.DatabaseError as error:
            if count == 1:
                return str(error)
            count = 1
            continue
        if not rows:
            return ""
        for channel, logged, row, size in rows:
            if row <= latest or channel not in contents.channels or size is None:
                return "a message is malformed"
            contents.add(channel, logged, row, row + size)
            latest = row


def read_messages(file: File, rows: Sequence[int]) -> list[memoryview]:
    with _connect(file) as database:
        query = "SELECT data FROM messages WHERE rowid = ?"
        return [memoryview(database.execute(query, [row]).fetchone()[0]) for row in rows]
