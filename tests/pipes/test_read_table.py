import json
import math
import pickle

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import episodepipes as ep
from support import contents, count_bytes, opened

CLEAN = 'step,x,done,note\n0,1.5,false,go\n1,-0.25,false,\n2,1200,true,"stop, now"\n'
EXPECTED = {"step": [0, 1, 2], "x": [1.5, -0.25, 1200], "done": [False, False, True], "note": ["go", "", "stop, now"]}
EUROPEAN = "step;x;done;note\n0;1,5;FALSE;go\n1;-0,25;FALSE;\n2;1.200,0;TRUE;stop, now\n"
ROWS = [dict(zip(EXPECTED, row, strict=True)) for row in zip(*EXPECTED.values(), strict=True)]
FORMS = {
    "clean.csv": CLEAN,
    "upper case.CSV": CLEAN,
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "mark.csv": "\ufeff" + CLEAN,
    "no last newline.csv": CLEAN.strip(),
    "blank rows.csv": "\n" + CLEAN.replace("\n", "\n\n,,,\n  \n"),
    "title.csv": "Robot log\nrun 3, arm B\n\n" + CLEAN,
    "padded title.csv": "Robot log,,,\nrate,20,,\n" + CLEAN,
    "wide title.csv": "Log,of,run,three\n\n" + CLEAN,
    "comments.csv": "# a, b, c, d, e\n# rate: 20\n" + CLEAN,
    "spaces.csv": CLEAN.replace(",", ", ").replace(",  now", ", now"),
    "trailing delimiter.csv": CLEAN.replace("\n", ",\n"),
    "tabs.tsv": EUROPEAN.replace(";", "\t"),
    "semicolons.csv": EUROPEAN,
    "semicolons and points.csv": EUROPEAN.replace("1,5", "1.5").replace("0,25", "0.25").replace("1.200,0", "1.2E+03"),
    "hint.csv": "sep=;\r\nLog, run 3\r\n" + EUROPEAN,
    "quoted commas.csv": CLEAN.replace("1.5", '"1,5"').replace("-0.25", '"\u22120,25"'),
    "thousands.csv": CLEAN.replace("1200", '"1,200"'),
    "list.json": json.dumps(ROWS),
    "mark.json": "\ufeff" + json.dumps(ROWS, indent=1).replace("\n", "\r\n"),
    "by step.json": json.dumps({"10": ROWS[1], "11": ROWS[2], "9": ROWS[0], "ticks": [1, 2]}),
    "by column.json": json.dumps({**EXPECTED, "robot": "arm"}),
    "pandas.json": json.dumps({name: dict(enumerate(values)) for name, values in EXPECTED.items()}),
    "cr.jsonl": "\r".join(map(json.dumps, ROWS)),
    "lines.jsonl": "\r\n\r\n".join(map(json.dumps, ROWS)),
}


def table(tmp_path, name, text, *columns, **options):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return opened(tmp_path / name, ep.read_table(*columns, **options))


@pytest.mark.parametrize("name", FORMS)
def test_a_log_as_people_save_it(tmp_path, name):
    episode = table(tmp_path, name, FORMS[name], records="row")
    assert list(episode["row"]) == ROWS and episode["row"][1] == ROWS[1]
    episode = table(tmp_path, name, FORMS[name])
    assert contents(episode) == EXPECTED
    assert [episode[key].dtype for key in episode] == [np.float64, np.float64, bool, object]


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("x\n1\n\n2\n", {}, {"x": [1, 2]}),
        ("Log\n\nx\n1\n2\n", {}, {"x": [1, 2]}),
        ("a,b\n1,5\n2,5\n", {}, {"a": [1, 2], "b": [5, 5]}),
        ("a;b\n1,5;2,5\n", {}, {"a": [1.5], "b": [2.5]}),
        ("t,tags\n1,a;b\n2,c;d\n", {}, {"t": [1, 2], "tags": ["a;b", "c;d"]}),
        ("a,b\n1.234,2.500\n", {}, {"a": [1.234], "b": [2.5]}),
        ("a;b\n1.234;2\n", {"decimal": ","}, {"a": [1234], "b": [2]}),
        ("# a b\n1e0 2e0\n", {}, {"a": [1], "b": [2]}),
        (",x\n0,5\n1,6\n", {}, {"index": [0, 1], "x": [5, 6]}),
        ("1,2\n3,4\n", {"header": ["a", "b"]}, {"a": [1, 3], "b": [2, 4]}),
        ("0,1\n3,4\n", {"header": 1}, {"0": [3], "1": [4]}),
        ('ip,keys,x\n192.168.100.200,"17,30",1.250\n', {"dtypes": {"keys": str}},
         {"ip": ["192.168.100.200"], "keys": ["17,30"], "x": [1.25]}),
        ("size,craft\n100 200,none\n", {}, {"size": ["100 200"], "craft": ["none"]}),
        ("# key,action\nw,forward\ns,back\n", {}, {"key": ["w", "s"], "action": ["forward", "back"]}),
        ("# a\ninf\n1\n", {}, {"a": [math.inf, 1]}),
        ("Run 7\nreward\n1\n", {"header": 2}, {"reward": [1]}),
        ('a,b\n"[[1, 2]]","[True, False]"\n', {}, {"a": [[[1, 2]]], "b": [[True, False]]}),
        ("ns,x\n1700000000123456789,1\n,2\n", {"missing": 0.0}, {"ns": [1700000000123456789, 0], "x": [1, 2]}),
        ("a,remarks\n1,\n", {}, {"a": [1], "remarks": [""]}),
        ("a,b\n", {}, {"a": [], "b": []}),
        ('a,b\n"[1, 2]",[0. 5.]\n', {}, {"a": [[1, 2]], "b": [[0, 5]]}),
        ("ns,x\n1700000000123456789,inf\n", {}, {"ns": [1700000000123456789], "x": [math.inf]}),
        ("id,day,word\n007,2024_01,None\n8,2024-01-02,go\n", {"dtypes": {"id": str}},
         {"id": ["007", "8"], "day": ["2024_01", "2024-01-02"], "word": ["None", "go"]}),
        ("a,b\n1,\n2,NA\n3,4\n", {"missing": -1}, {"a": [1, 2, 3], "b": [-1, -1, 4]}),
        ('x\n1\n""\n', {"missing": 0}, {"x": [1, 0]}),
        ("é,b\n1,2\n".encode("cp1252"), {"encoding": "cp1252"}, {"é": [1], "b": [2]}),
    ],
)  # fmt: skip
def test_csv_values(tmp_path, text, options, expected):
    assert contents(table(tmp_path, "log.csv", text, **options)) == expected


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", "", "the file is empty"),
        ("a.csv", "\n\n", "no header and no rows"),
        ("a.csv", "1,2\n3,4\n", "line 1 holds numbers.*header="),
        ("a.csv", "a,b\n1,2\n3\n4,5\n", 'line 3 has no value for "b"; pass missing='),
        ("a.csv", "a,b\n1,2\n3,4,5\n6,7\n", "line 3 has 3 values, but the header names 2"),
        ("a.csv", "a,b\n1,2\n3,oops\n5,6\n", "line 3 has 'oops' for \"b\""),
        ("a.csv", "a,b\ns,m\n1,2\n3,4\n", "line 1 and line 2 both look like a header"),
        ("a.csv", "a,b\n1,2\na,b\n3,4\n", "line 3 repeats the header"),
        ("a.csv", "a,a\n1,2\n", 'two columns are named "a"'),
        ("a.csv", 'a,b\n1,"x\n2,y\n', "line 2 is not well-formed"),
        ("a.csv", "a;b\n1,234;2\n", '"1,234" on line 2 could be a fraction or thousands'),
        ("a.csv", "a;b\n1.234;2\n", '"1.234" on line 2 could be a fraction or thousands'),
        ("a.csv", "a;b\n1,5;2.5\n", 'line 2 has "2.5" for "b", but the decimal mark is ","'),
        ("a.csv", "é,b\n".encode("cp1252"), "not utf-8-sig text.*encoding="),
        ("a.csv", "a,b\n1,2\n".encode("utf-16-le"), "zero bytes.*encoding="),
        ("a.txt", "a,b\n", "pass format="),
        ("a.json", '[{"a": 1},\n{"a": ', "malformed JSON at line 2.*cut short"),
        ("a.json", '{"a": 1}\n{"a": 2}', 'format="jsonl"'),
        ("a.jsonl", '{"a": 1}\n\n{a: 2}\n', "malformed JSON at line 3"),
        ("a.jsonl", '{"a": 1}\n\n{"b": 2}\n', 'line 3 has no value for "a"'),
        ("a.json", '{"0": {}, "2": {}}', 'step "2" follows step "0"'),
        ("a.json", '{"0": {"a": 1}, "0": {"a": 2}}', 'the key "0" twice'),
        ("a.json", '{"a": [1], "b": [1, 2]}', "not a table"),
        ("a.json", '[{"a": 1}, {"a": "2"}]', "item 1 has '2'"),
        ("a.json", '[{"a": [1, 2]}, {"a": [3, null]}]', 'item 1 has no value for "a"'),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.parquet", "not a table", "not a Parquet file"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_wrong_is_named(tmp_path, name, text, cause):
    with pytest.raises(ep.DataError, match=f"{name}: .*{cause}"):
        table(tmp_path, name, text)


def test_choosing_and_grouping_columns(tmp_path):
    text = "joint_10,joint_2,grip,broken,note\n10,2,1,,a\n"
    assert list(table(tmp_path, "a.csv", text, ["grip", "joint_*"])) == ["grip", "joint_10", "joint_2"]
    columns = {"joints": "joint_*", "action": ["grip", "joint_*"], "one": ["grip"], "open": "grip"}
    episode = table(tmp_path, "a.csv", text, columns, dtypes={"open": int, "action": "float32"})
    assert contents(episode) == {"joints": [[2, 10]], "action": [[1, 2, 10]], "one": [[1]], "open": [1]}
    assert (episode["open"].dtype, episode["action"].dtype) == (np.int64, np.float32)
    for columns, options, cause in [
        (["gripper"], {}, 'no column "gripper"; it has "joint_10"'),
        ({"v": ["grip", "note"]}, {}, '"note" holds .* cannot be part of a vector'),
        (["joint_2"], {"dtypes": {"joint_2": bool}}, 'line 2 has 2.0 for "joint_2", which bool cannot hold'),
        (["broken"], {"dtypes": {"broken": float}}, "line 2 has '' for .broken., which is not float64"),
        (["grip"], {"dtypes": {"other": int}}, 'dtypes names "other"'),
        (["grip"], {"max_bytes": 10}, "raise max_bytes="),
    ]:
        with pytest.raises(ep.DataError, match=cause):
            table(tmp_path, "a.csv", text, columns, **options)


def test_a_pattern_means_the_same_columns_in_every_file(tmp_path):
    for number, header in enumerate(["a_x,a_y", "a_y,a_x", "a_x,a_z"]):
        (tmp_path / f"{number}.csv").write_text(f"{header}\n1,2\n")
    episodes = iter(ep.list_files(tmp_path) | ep.read_table({"a": "a_*"}))
    assert [next(episodes)["a"][0].tolist() for _ in range(2)] == [[1, 2], [2, 1]]
    with pytest.raises(ep.DataError, match=r"2\.csv: .*'a_z'.* in another file"):
        next(episodes)


def test_parquet_times_tensors_and_filled_gaps_keep_their_types(tmp_path):
    tensors = np.arange(12, dtype=np.float32).reshape(2, 2, 3)
    columns = {
        "when": pa.array([1_700_000_000_123_456_789, None], pa.timestamp("ns")),
        "count": pa.array([1, None], pa.int32()),
        "v": pa.array([[1, 2], None], pa.list_(pa.float32())),
        "tensor": pa.FixedShapeTensorArray.from_numpy_ndarray(tensors),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    episode = opened(tmp_path / "a.parquet", ep.read_table(list(columns), missing=0, records="row"))
    assert [episode[key].dtype for key in columns] == [np.int64, np.int32, np.float32, np.float32]
    assert episode["when"][0] == episode["row"][0]["when"] == 1_700_000_000_123_456_789
    np.testing.assert_array_equal(episode["tensor"][:], tensors)


def test_nested_json(tmp_path):
    rows = {str(t): {"pos": {"x": t, "y": math.inf}, "v": [t, 0.5], "keys": ["w"] * t} for t in range(2)}
    episode = table(tmp_path, "a.json", json.dumps({**rows, "ticks": 2}))
    assert contents(episode) == {
        "pos/x": [0, 1],
        "pos/y": [math.inf] * 2,
        "v": [[0, 0.5], [1, 0.5]],
        "keys": [[], ["w"]],
    }
    assert episode.meta["ticks"] == 2
    assert table(tmp_path, "a.json", json.dumps(rows), {"pos": "pos"})["pos"].shape == (2, 2)
    assert contents(table(tmp_path, "b.json", "[[1, 2], [3, 4]]")) == {"value": [[1, 2], [3, 4]]}
    assert contents(table(tmp_path, "c.json", '["1.5", "2"]')) == {"value": ["1.5", "2"]}
    assert contents(table(tmp_path, "c.json", '["1.5", "2"]', dtypes={"value": float})) == {"value": [1.5, 2]}


def test_files_of_whole_numbers_and_of_fractions_share_a_batch(tmp_path, workers):
    (tmp_path / "0.csv").write_text("reward\n0\n1\n")
    (tmp_path / "1.json").write_text('[{"reward": 0.5}, {"reward": 2}]')
    [batch] = ep.list_files(tmp_path) | ep.read_table() | ep.batch(2) | ep.collate(**workers)
    assert batch["reward"].tolist() == [[0, 1], [0.5, 2]]


def test_a_batch_parses_a_file_once(tmp_path, monkeypatch):
    episode = table(tmp_path, "a.csv", CLEAN)
    sizes = count_bytes(monkeypatch)
    (ep.source([[episode]]) | ep.collate(cache_bytes=0)).peek()
    assert sizes == [len(CLEAN)]


def test_records_count_against_the_cache(tmp_path, monkeypatch):
    episode = table(tmp_path, "a.json", json.dumps([{"text": "x" * 50_000}] * 2), records="row")
    sizes = count_bytes(monkeypatch)
    for cache_bytes, parses in [(2**24, 1), (50_000, 2)]:
        sizes.clear()
        list(ep.source([[episode]] * 2) | ep.collate(workers=0, cache_bytes=cache_bytes))
        assert len(sizes) == parses


PARQUET = {
    "step": pa.array([0, 1, 2], pa.int16()),
    "obs.state": pa.array([[0, 1], [2, 3], [4, 5]], pa.list_(pa.float32())),
    "grid": pa.array([[[1], [2]]] * 3, pa.list_(pa.list_(pa.uint8(), 1), 2)),
    "pose": pa.array([{"x": 1.0, "ok": True}] * 3),
    "task": pa.array(["a", None, "a"]).dictionary_encode(),
    "keys": pa.array([[1], [], [2, 3]]),
    "when": pa.array([5, 6, 7], pa.timestamp("us")),
    "blob": pa.array([b"a", b"b", b"c"]),
}


def test_parquet_keeps_its_types(tmp_path):
    pq.write_table(pa.table(PARQUET), tmp_path / "a.parquet", row_group_size=2)
    fsspec.filesystem("memory").pipe_file(url := f"memory://{tmp_path.name}.pq", (tmp_path / "a.parquet").read_bytes())
    for place in (tmp_path / "a.parquet", url):
        episode = pickle.loads(pickle.dumps(opened(place, ep.read_table())))
        assert contents(episode) == {
            "step": [0, 1, 2],
            "obs.state": [[0, 1], [2, 3], [4, 5]],
            "grid": [[[1], [2]]] * 3,
            "pose/x": [1] * 3,
            "pose/ok": [True] * 3,
            "task": ["a", "", "a"],
            "keys": [[1], [], [2, 3]],
            "when": [5, 6, 7],
            "blob": [b"a", b"b", b"c"],
        }
        assert [episode[key].dtype for key in list(episode)[:3]] == [np.int16, np.float32, np.uint8]
    assert opened(url, ep.read_table(records="row"))["row"][1]["pose"] == {"x": 1, "ok": True}
    assert opened(url, ep.read_table({"v": ["step", "obs.state"]}))["v"][1].tolist() == [1, 2, 3]


def test_parquet_gaps_and_damage(tmp_path, workers):
    gaps = {"x": pa.array([1, None], pa.float32()), "v": pa.array([[1.0, 2.0], None])}
    pq.write_table(pa.table(gaps), path := tmp_path / "a.parquet", write_page_checksum=True)
    with pytest.raises(ep.DataError, match=r'a\.parquet: row 1 has no value for "x"'):
        opened(path, ep.read_table())["x"][0]
    [batch] = ep.source([path]) | ep.read_table(missing=9) | ep.batch(1) | ep.collate(**workers)
    assert (batch["x"].numpy().dtype, batch["x"].tolist(), batch["v"].tolist()) == ("f4", [[1, 9]], [[[1, 2], [9, 9]]])
    data = path.read_bytes()
    for damaged in (data[:-20], data[:10] + bytes(20) + data[30:]):
        path.write_bytes(damaged)
        with pytest.raises(ep.DataError, match=r"a\.parquet: .*damaged"):
            opened(path, ep.read_table(missing=0))["x"][0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t,x,y,z\n0,1,2\n1,3,4\n", "line 2 has 3 values.*2 of 2"),
        ("t,x,y\n0,1,2\n1,3\n", "line 3 has 2 values"),
        ("t,x,y,note\n0,1,2,slow\n1,3\n", "line 3 has 2 values"),
    ],
)
def test_rows_that_are_shorter_than_the_header_are_refused(tmp_path, text, message):
    with pytest.raises(ep.DataError, match=f"{message}.*short_rows=True"):
        table(tmp_path, "a.csv", text, ["t", "x"])
    assert table(tmp_path, "a.csv", text, ["t", "x"], short_rows=True)["x"][:].tolist() == [1, 3]


def test_rows_that_a_parquet_footer_only_claims_are_damage(tmp_path):
    pq.write_table(pa.table({"x": np.zeros(2**20 + 5, bool)}), path := tmp_path / "a.parquet", row_group_size=2**21)
    assert len(opened(path, ep.read_table())) == 2**20 + 5
    true, claimed = b"\x16\x8a\x80\x80\x01", b"\x16\x8a\x80\x80\x7f"  # the count, as Thrift writes it
    data = path.read_bytes()
    footer = len(data) - 8 - int.from_bytes(data[-8:-4], "little")
    path.write_bytes(data[:footer] + data[footer:].replace(true, claimed, 1))
    with pytest.raises(ep.DataError, match="footer claims 133,169,157 rows"):
        opened(path, ep.read_table())


class Matrix(pa.ExtensionType):
    """Like the Array2D that Hugging Face's `datasets` registers when it is imported."""

    def __init__(self):
        super().__init__(pa.list_(pa.list_(pa.float32())), "tests.Matrix")

    def __arrow_ext_serialize__(self):
        return b""

    @classmethod
    def __arrow_ext_deserialize__(cls, storage, serialized):
        return cls()


@pytest.fixture
def registered_matrix():
    pa.register_extension_type(Matrix())
    yield
    pa.unregister_extension_type("tests.Matrix")


@pytest.mark.usefixtures("registered_matrix")
def test_a_registered_extension_type_changes_no_tensor(tmp_path):
    values = np.arange(24, dtype=np.float32).reshape(4, 2, 3)
    plain = pa.ExtensionArray.from_storage(Matrix(), pa.array(values.tolist(), Matrix().storage_type))
    nested = {"in": pa.StructArray.from_arrays([plain], ["struct"]), "list": pa.ListArray.from_arrays(range(5), plain)}
    pq.write_table(pa.table({"plain": plain, **nested}), tmp_path / "a.parquet")
    episode = opened(tmp_path / "a.parquet", ep.read_table())
    for key, expected in {"plain": values, "in/struct": values, "list": values[:, None]}.items():
        np.testing.assert_array_equal(episode[key][:], expected, strict=True)
