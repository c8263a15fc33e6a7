"""Row groups that are read through a footer of their own, and LeRobot's saved table of episodes."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import episodepipes as ep
from episodepipes.formats.lerobot.episodes import EpisodeList
from episodepipes.formats.tables import footers
from episodepipes.formats.tables.parquet_table import ParquetTable
from episodepipes.testing.made_robots import write_lerobot
from support import contents


@pytest.mark.parametrize(("groups", "columns"), [(2, 1), (14, 20), (200, 3)])
@pytest.mark.parametrize("deceptive", [False, True], ids=["plain", "statistics that look like a group"])
def test_each_row_group_is_what_pyarrow_reads(tmp_path, monkeypatch, groups, columns, deceptive):
    monkeypatch.setattr(footers, "_LARGE", 0)
    cell = footers._list_of(columns + 1) + b"\x26\x00\x1c\x15\x02\x19" if deceptive else b"x"
    rows = np.arange(3 * groups - 1)
    table = {f"k{k}": [[row, k] for row in rows] for k in range(columns)} | {"cell": [cell] * len(rows)}
    pq.write_table(pa.table(table), tmp_path / "a.parquet", row_group_size=3)
    whole = pq.ParquetFile(tmp_path / "a.parquet")
    for _ in ("made", "recalled"):
        ours = ParquetTable(ep.list_files(tmp_path).peek())
        assert ("footer" not in ours._index) == deceptive
        for number in range(groups):
            assert ours.group(number).records() == whole.read_row_group(number).to_pylist()
        chunk = whole.metadata.row_group(groups - 1).column(columns)
        assert ours.group(groups - 1).chunk("cell")[0] == chunk.dictionary_page_offset


def test_lerobots_list_is_read_once_until_it_changes(tmp_path, monkeypatch):
    write_lerobot(tmp_path, [4, 6, 5], size=16)

    def read(**options):
        return [(one.id, one.meta["tasks"], contents(one)) for one in ep.open_dataset(tmp_path, **options)]

    few, first = read(keys=["action"]), read()
    with monkeypatch.context() as patched:
        patched.setattr(EpisodeList, "_read", None)
        assert (read(), read(keys=["action"]), read(episodes=[2])) == (first, few, first[2:])
    path = tmp_path / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(path).take([1, 0, 1]), path)
    assert read() == first[:2]


def test_a_lerobot_folder_on_a_store_is_listed_once(tmp_path, http, monkeypatch):
    for name, lengths in (("a", [4]), ("a b/c", [3, 2])):
        write_lerobot(tmp_path / name, lengths, size=16)
    url = http.publish(tmp_path)
    expected = [(one.id, contents(one)) for one in ep.open_dataset(tmp_path)]
    assert len(ep.open_dataset(f"{url}/a/meta/info.json")) == 1
    monkeypatch.setattr("episodepipes.storage.listing.Folder.files", None)
    assert [(one.id, contents(one)) for one in ep.open_dataset(url)] == expected
