import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import episodepipes as ep
from episodepipes.formats.tables.row_groups import RowGroups
from support import count_bytes

WRITERS = {
    "default": {},
    "plain": {"use_dictionary": False},
    "uncompressed": {"compression": "none"},
    "version 2": {"data_page_version": "2.0", "use_dictionary": False, "write_page_checksum": True},
    "zstd pages": {"compression": "zstd", "use_dictionary": False, "write_batch_size": 2, "data_page_size": 2**16},
    "gzip pages": {
        "compression": "gzip",
        "write_batch_size": 2,
        "dictionary_pagesize_limit": 2**16,
        "data_page_size": 1,
    },
    "lengths first": {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_LENGTH_BYTE_ARRAY"}},
}
WHOLE_GROUPS = {
    "lz4": {"compression": "lz4"},
    "one zstd page": {"compression": "zstd"},
    "shared starts": {"use_dictionary": False, "column_encoding": {"image.bytes": "DELTA_BYTE_ARRAY"}},
}


@pytest.fixture(scope="module")
def cells():
    rng = np.random.default_rng(0)
    cells = [b"the same header" * 20 + rng.bytes(rng.integers(40_000, 90_000)) for _ in range(100)]
    cells[7], cells[60] = cells[3], cells[0]
    return cells


def column(path):
    return RowGroups(ep.list_files(path.parent, path.name).peek()).cells("image/bytes")


def written(path, cells, **options):
    pq.write_table(pa.table({"image": [{"bytes": cell, "path": "a"} for cell in cells]}), path, 50, **options)
    return path


@pytest.mark.parametrize("writer", [*WRITERS, *WHOLE_GROUPS])
def test_cells_are_as_written(tmp_path, cells, writer):
    cells = [*cells[:20], None, b"", *cells[22:]]
    found = column(written(tmp_path / "a.parquet", cells, **{**WRITERS, **WHOLE_GROUPS}[writer]))
    assert [found[row] for row in range(99, -1, -1)] == cells[::-1] and found[:].tolist() == cells


@pytest.mark.parametrize("writer", WRITERS)
def test_a_cell_of_a_known_group_is_read_alone(tmp_path, cells, monkeypatch, writer):
    path = written(tmp_path / "a.parquet", cells, **WRITERS[writer])
    column(path)[50]
    again = column(path)
    read = count_bytes(monkeypatch)
    assert again[77] == cells[77] and 0 < sum(read) < 250_000


def test_a_rewritten_file_is_not_read_by_its_old_places(tmp_path, cells):
    assert column(written(tmp_path / "a.parquet", cells))[9] == cells[9]
    assert column(written(tmp_path / "a.parquet", cells[::-1]))[9] == cells[90]
