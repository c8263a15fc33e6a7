import copy
import json

import numpy as np
import pytest

import episodepipes as ep
from support import Broken, Counted, check_resumes, contents, count_bytes, episodes, plain


class Total:
    def __init__(self):
        self.total = np.zeros(1)

    def __call__(self, record):
        self.total += record["x"]
        return self.total  # the same array every time


def failing_at(*values):
    return lambda record: 1 // (int(record["x"]) not in values) * record["x"]


@pytest.mark.parametrize("keep_bytes", [0, 2**20])
def test_each_episode_gets_its_own_copy(workers, keep_bytes):
    total = Total()
    scanned = episodes(3, 2) | ep.scan({"total": total}, keep_bytes=keep_bytes, **workers)
    batches = scanned | ep.segment(None) | ep.batch(5) | ep.collate(["total"], **workers)
    for _ in range(2):
        assert [batch["total"].flatten().tolist() for batch in batches] == [[0, 1, 3, 1000, 2001]]
    assert total.total == 0


def test_once_a_step_in_order_over_all_epochs_and_only_what_is_asked_for_is_read():
    seen, image = [], Counted(np.zeros((4, 2)))
    source = ep.source([ep.Episode.from_arrays({"x": range(4), "image": image})])
    batches = (
        source | ep.scan({"y": lambda r: seen.append(r["x"]) or 0}) | ep.segment(2) | ep.batch(1) | ep.collate(["y"])
    )
    assert [len(list(batches)) for _ in range(2)] == [2, 2]
    assert seen == [0, 1, 2, 3] and image.seen == []


def test_a_record_acts_as_a_dict():
    def check(record):
        whole = {"x": 1, "obs": {"a": 2}, "own": 3}
        assert "x" in record and "y" not in record and record.get("obs").get("a") == 2 and record.get("y", 5) == 5
        assert record.setdefault("x", -1) == 1 and record.setdefault("y", -1) == record.pop("y") == -1
        assert sorted(record) == sorted(whole) and len(record) == 3 and record == whole
        return dict(record) == {**record} == dict(record.items()) == copy.deepcopy(record) == record.copy() == whole

    episode = ep.Episode.from_arrays({"x": [1], "obs": {"a": [2]}, "tick": [{"own": 3}]})
    assert (ep.source([episode]) | ep.scan({"ok": check}, records="tick")).peek()["ok"][0]


def test_results_of_many_kinds():
    functions = {
        "mixed": lambda r: 0.5 if r["x"] else 0,
        "text": lambda r: f"step {r['x']}",
        "items": lambda r: {"log": r["x"], "held": {"axe": True}},
        "ragged": lambda r: [1] * r["x"],
    }
    assert contents((episodes(2) | ep.select("x") | ep.scan(functions)).peek()) == {
        "x": [0, 1],
        "mixed": [0, 0.5],
        "text": ["step 0", "step 1"],
        "items/log": [0, 1],
        "items/held/axe": [True, True],
        "ragged": [[], [1]],
    }
    with pytest.raises(ep.DataError, match="every step needs the same keys"):
        list(episodes(2) | ep.scan({"items": lambda r: {r["x"]: 1}}))


def test_a_failure_is_an_error_by_default():
    with pytest.raises(ep.DataError, match=r'1: step 2: "y" raised ZeroDivisionError') as caught:
        list(episodes(3, 4) | ep.scan({"y": failing_at(1002)}))
    assert isinstance(caught.value.__cause__.__cause__, ZeroDivisionError)


@pytest.mark.parametrize("keep_bytes", [0, 2**20])
def test_no_window_or_offset_spans_a_failed_step(workers, keep_bytes):
    functions = {"y": failing_at(0, 4, 5), "total": Total()}
    scanned = episodes(9) | ep.scan(functions, max_errors=3, keep_bytes=keep_bytes, **workers)
    fields = {"y": "y", "total": "total", "next": ep.Field("x", 1, pad="edge")}
    batches = scanned | ep.segment(2, stride=1) | ep.batch(9) | ep.collate(fields)
    with pytest.warns(ep.DataWarning, match="Skipped"):
        [batch] = batches
    assert batch["y"].tolist() == [[1, 2], [2, 3], [6, 7], [7, 8]] and batch["next"][1].tolist() == [3, 3]
    assert batch["segment_id"][:, 1].tolist() == [1, 2, 6, 7]
    assert batch["total"][2, 0] == 21  # the other function saw the failed steps too
    assert [str(error).split(": ")[1] for error in batches.skipped] == ["step 0", "steps 4 to 5"]


@pytest.mark.filterwarnings("ignore::episodepipes.DataWarning")
def test_budget_total_loss_and_resuming():
    with pytest.raises(ep.DataError, match="More than max_errors=2 steps failed"):
        list(episodes(9) | ep.scan({"y": failing_at(0, 4, 5)}, max_errors=2))
    with pytest.raises(ep.DataError, match=r"Every step failed.*KeyError"):
        list(episodes(2) | ep.scan({"y": lambda record: record["typo"]}, max_errors=9))

    def make(*failing):
        return episodes(5, 3) | ep.scan({"y": failing_at(*failing)}, max_errors=1) | ep.segment(1) | ep.shuffle()

    check_resumes(lambda: make(2))
    with pytest.raises(ep.StateError):
        make(3).load_state_dict(make(2).state_dict())


def test_unreadable_data_is_not_the_functions_failure():
    def careless(record):
        try:
            return record["x"]
        except Exception:
            return 0

    source = ep.source([ep.Episode.from_arrays({"x": Broken(3, ep.StorageError("the disk failed"))})])
    for function in (careless, failing_at()):
        with pytest.raises(ep.StorageError, match="the disk failed"):
            list(source | ep.scan({"y": function}, max_errors=9))


def test_the_final_row():
    source = ep.source([ep.Episode.from_arrays({"x": [0, 1, 2], "a": [5, 6]}, length_from="a")])
    functions = {"seen": failing_at(), "done": lambda record: record["a"]}
    found = contents((source | ep.scan(functions, final=["seen"])).peek())
    assert (found["seen"], found["done"]) == ([0, 1, 2], [5, 6])
    with pytest.warns(ep.DataWarning, match="step 2"):
        found = contents((source | ep.scan({"seen": failing_at(2)}, final=["seen"], max_errors=1)).peek())
    assert found == {"x": [0, 1], "a": [5, 6], "seen": [0, 1]}


def test_optional_functions():
    def online(record):
        raise NotImplementedError

    assert list((episodes(2) | ep.scan({"y": online}, optional=["y"])).peek()) == ["x", "image"]
    with pytest.raises(ep.DataError, match="NotImplementedError"):
        list(episodes(2) | ep.scan({"y": online}))


def test_functions_that_answer_otherwise_the_second_time():
    answers = iter([1, 2, "a", "b"])
    batches = episodes(2) | ep.scan({"y": lambda _: next(answers)}, keep_bytes=0) | ep.batch(1) | ep.collate()
    with pytest.raises(ep.DataError, match="other results or errors when run again"):
        plain(batches)


def test_a_table_is_parsed_once_for_its_length_and_its_scan(tmp_path, monkeypatch):
    (tmp_path / "a.json").write_text(json.dumps([{"x": 1}, {"x": 2}]))
    sizes = count_bytes(monkeypatch)
    scanned = ep.list_files(tmp_path) | ep.read_table(records="tick") | ep.scan({"total": Total()}, records="tick")
    assert scanned.peek()["total"][:].tolist() == [[1], [3]] and len(sizes) == 1
