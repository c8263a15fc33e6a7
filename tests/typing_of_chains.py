"""Checked by mypy: types flow through `|`."""

from typing import Any, assert_type

import episodepipes as ep

files = ep.list_files("data")
assert_type(files, ep.Pipe[ep.File])
episodes = files | ep.shuffle() | ep.read_npz() | ep.filter(len) | ep.select("x")
assert_type(episodes, ep.Pipe[ep.Episode])
windows = episodes | ep.segment(5) | ep.shuffle_buffer(9) | ep.shard() | ep.take(3) | ep.repeat()
assert_type(windows, ep.Pipe[ep.Segment])
assert_type(windows | ep.batch(2), ep.Pipe[list[ep.Segment]])
assert_type(windows | ep.batch(2) | ep.collate() | ep.prefetch(), ep.Pipe[dict[str, Any]])
assert_type(files | (ep.read_npz() | ep.sample(5) | ep.take(3)), ep.Pipe[ep.Segment])


def start(window: ep.Segment) -> int:
    return window.start


assert_type(windows | ep.map(start), ep.Pipe[int])
_ = files | ep.segment(5)  # type: ignore[operator]
