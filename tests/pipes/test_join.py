import shutil

import fsspec
import numpy as np
import pytest

import episodepipes as ep
from support import check_resumes, contents, plain
from videos import numbers, write_video


def pair(folder, steps, rows, name="a"):
    np.savez(folder / f"{name}.npz", x=np.arange(steps))
    (folder / f"{name}.csv").write_text("y\n" + "".join(f"{row}\n" for row in range(rows)))
    return ep.list_files(folder, "*.npz") | ep.read_npz()


@pytest.mark.parametrize("frames", [103, 101, 99])
def test_unequal_lengths_need_a_rule(tmp_path, frames):
    write_video(tmp_path / "a.mp4", frames)
    pair(tmp_path, 1, 100)
    videos = ep.list_files(tmp_path, "*.mp4") | ep.read_video()
    with pytest.raises(ep.DataError, match=rf'a\.mp4 has {frames} steps but .*a\.csv has 100; pass align="start"'):
        list(videos | ep.join(".csv", ep.read_table()))
    steps = min(frames, 100)
    for align, image, y in [("start", 0, 0), ("end", frames - steps, 100 - steps)]:
        [batch] = videos | ep.join(".csv", ep.read_table(), align=align) | ep.batch(1) | ep.collate()
        assert numbers(batch["image"][0]) == list(range(image, image + steps))
        assert batch["y"][0].tolist() == list(range(y, y + steps))


@pytest.mark.parametrize(
    ("align", "rows", "length", "obs", "y"),
    [
        ("exact", 4, 3, [0, 1, 2, 3], [0, 1, 2, 3]),
        ("exact", 3, 3, [0, 1, 2, 3], [0, 1, 2]),
        ("end", 7, 3, [0, 1, 2, 3], [3, 4, 5, 6]),
        ("end", 2, 1, [2, 3], [0, 1]),
        ("start", 7, 3, [0, 1, 2, 3], [0, 1, 2, 3]),
        ("start", 2, 2, [0, 1, 2], [0, 1]),
    ],
)
def test_a_final_observation_counts_as_a_row(tmp_path, align, rows, length, obs, y):
    pair(tmp_path, 1, rows)
    np.savez(tmp_path / "a.npz", obs=np.arange(4), action=np.arange(3))
    episodes = ep.list_files(tmp_path, "*.npz") | ep.read_npz(length_from="action")
    [episode] = episodes | ep.join(".csv", ep.read_table(), align=align)
    assert (len(episode), contents(episode)["obs"], contents(episode)["y"]) == (length, obs, y)


@pytest.mark.parametrize(("align", "rows"), [("exact", 40), ("start", 37), ("start", 43), ("end", 37), ("end", 43)])
@pytest.mark.parametrize("steps", [slice(10, None), slice(None, 30), slice(1, 39), slice(20, 25)], ids=str)
def test_trimming_first_gives_the_same_pairs(tmp_path, align, rows, steps):
    episodes, join = pair(tmp_path, 40, rows), ep.join(".csv", ep.read_table(), align=align)
    expected = [(x, y) for x, y in pairs((episodes | join).peek()) if x in range(40)[steps]]
    assert pairs((episodes | ep.map(lambda episode: episode[steps]) | join).peek()) == expected


def pairs(episode):
    return list(zip(*(episode[key][: len(episode)].tolist() for key in "xy"), strict=True))


def test_pieces_get_their_own_rows(tmp_path):
    flagged = pair(tmp_path, 9, 9) | ep.derive("end", lambda x: x % 3 == 2, "x")
    pieces = flagged | ep.n_step(1, 1, offset=0, terminal="end", reward="x") | ep.join(".csv", ep.read_table())
    assert [contents(piece)["y"] for piece in pieces] == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def test_a_partner_that_was_made_after_trimming(tmp_path):
    trimmed = pair(tmp_path, 5, 3) | ep.map(lambda episode: episode[2:])
    for episodes in (trimmed, trimmed | ep.subsample(2, offset=0)):
        with pytest.raises(ep.DataError, match="as_trimmed=True"):
            list(episodes | ep.join(".csv", ep.read_table()))
    assert pairs((trimmed | ep.join(".csv", ep.read_table(), as_trimmed=True)).peek()) == [(2, 0), (3, 1), (4, 2)]


@pytest.mark.parametrize(("align", "steps", "rows"), [("start", 40, 10), ("end", 41, 21), ("start", 20, 40)])
def test_most_of_either_side_is_cut_only_on_request(tmp_path, align, steps, rows):
    episodes = pair(tmp_path, steps, rows)
    with pytest.raises(ep.DataError, match=rf"has {steps} steps .* has {rows}, .*max_cut=1"):
        list(episodes | ep.join(".csv", ep.read_table(), align=align))
    assert len((episodes | ep.join(".csv", ep.read_table(), align=align, max_cut=1)).peek()) == min(steps, rows)


def test_ends_that_are_in_doubt_and_an_empty_partner(tmp_path):
    with pytest.raises(ep.DataError, match="has 0, too few"):
        list(pair(tmp_path, 3, 0) | ep.join(".csv", ep.read_table(), align="start"))
    pair(tmp_path, 1, 3)
    np.savez(tmp_path / "a.npz", obs=np.arange(4), action=np.arange(3))
    episodes = ep.list_files(tmp_path, "*.npz") | ep.read_npz(length_from="action")
    with pytest.raises(ep.DataError, match="their ends are in doubt"):
        list(episodes | ep.join(".csv", ep.read_table(), align="end"))


def test_times_of_one_name_that_are_just_the_tolerance_apart(tmp_path):
    np.savez(tmp_path / "a.npz", time=np.arange(40) / 20)
    np.savez(tmp_path / "b.npz", time=np.arange(20) / 10, row=np.arange(20))
    join = ep.join("b.npz", ep.read_npz(), align="nearest", on=("time", "time"), tolerance=0.05)
    episode = (ep.source([tmp_path / "a.npz"]) | ep.read_npz() | join).peek()
    assert episode["time"][1] == 0.05 and episode["row"][::2].tolist() == list(range(20))


def test_refusing_to_shorten(tmp_path):
    join = ep.join(".csv", ep.read_table(), align="end", shorten=False)
    assert contents((pair(tmp_path, 2, 3) | join).peek()) == {"x": [0, 1], "y": [1, 2]}
    with pytest.raises(ep.DataError, match=r"has 4 steps but .* has 3, too few"):
        list(pair(tmp_path, 4, 3) | join)


def test_ways_to_name_the_partner(tmp_path):
    (data := tmp_path / "data [1]").mkdir()
    pair(data, 2, 2, "run.{0}")
    shutil.copy(data / "run.{0}.csv", data / "log.csv")
    shutil.copy(data / "run.{0}.csv", tmp_path / "run.{0}_log.csv")
    fsspec.filesystem("memory").put(f"{tmp_path}/", root := f"memory://{tmp_path.name}", recursive=True)
    file = ep.list_files(data, "log.csv").peek()
    paths = [".csv", "log.csv", "../{stem}_log.csv", lambda e: "log.csv", lambda e: data / "log.csv", lambda e: file]
    for url in (tmp_path, root):
        for path in [*paths, f"{root}/{{stem}}_log.csv"]:
            episodes = ep.list_files(url, "**/*.npz") | ep.read_npz() | ep.join(path, ep.read_table())
            assert [contents(episode) for episode in episodes] == [{"x": [0, 1], "y": [0, 1]}]


def test_no_partner_is_an_error_that_can_be_skipped(tmp_path):
    pair(tmp_path, 2, 2, "a")
    episodes = pair(tmp_path, 2, 2, "b")
    (tmp_path / "a.csv").unlink()
    with pytest.raises(ep.DataError, match=r"a\.npz has no partner: .*a\.csv"):
        list(episodes | ep.join(".csv", ep.read_table()))
    with pytest.warns(ep.DataWarning, match="no partner"):
        assert plain(episodes | ep.join(".csv", ep.read_table(), max_errors=1)) == ["b.npz"]


def test_one_name_on_both_sides(tmp_path):
    episodes = pair(tmp_path, 2, 2)
    with pytest.raises(ep.DataError, match='both have "x"'):
        list(episodes | ep.join(".npz", ep.read_npz()))
    assert list((episodes | ep.join(".npz", ep.read_npz() | ep.rename({"x": "z"}))).peek()) == ["x", "z"]


def nearest(folder, times, theirs, tolerance):
    np.savez(folder / "a.npz", time=times)
    np.savez(folder / "other.npz", t=theirs, row=np.arange(len(theirs)))
    join = ep.join("other.npz", ep.read_npz(), align="nearest", on=("time", "t"), tolerance=tolerance)
    return ep.list_files(folder, "a.npz") | ep.read_npz() | join


def test_nearest_in_time(tmp_path, workers):
    episodes = nearest(tmp_path, [0.0, 0.25, 0.5, 0.75, 1.5], [0.1, 0.2, 0.625, 0.875, 0.9, 1.4], 0.2)
    [batch] = episodes | ep.batch(1) | ep.collate(["row"], **workers)
    assert batch["row"].tolist() == [[0, 1, 2, 2, 5]]


def test_nanoseconds_stay_exact(tmp_path):
    start = np.uint64(1_700_000_000_000_000_000)
    assert nearest(tmp_path, start + np.uint64([1, 9]), start + np.uint64([0, 7, 10]), 1).peek()["row"][:].tolist() == [
        0,
        2,
    ]


@pytest.mark.parametrize(
    ("times", "theirs", "cause"),
    [
        ([0.0, 1.0], [0.0, 0.5, 1.5], r"step 1 is at 1\.0, but the nearest row .* beyond tolerance=0\.1"),
        ([0.0, np.nan], [0.0, 1.0], "step 1 is at nan"),
        ([0.0], [0.0, 2.0, 1.0], '"t" does not rise from row 1'),
        ([0.0], [], "has no rows"),
        (["a"], [0.0], "times are one number a step"),
    ],
)
def test_times_that_do_not_match(tmp_path, times, theirs, cause):
    with pytest.raises(ep.DataError, match=cause):
        len(nearest(tmp_path, times, theirs, 0.1) | ep.segment(1))


def test_resumes(tmp_path):
    pair(tmp_path, 5, 7, "a")
    episodes = pair(tmp_path, 6, 4, "b")
    rest = ep.segment(2) | ep.shuffle() | ep.batch(2) | ep.collate(workers=0)
    check_resumes(lambda: episodes | ep.join(".csv", ep.read_table(), align="end") | rest)


def test_wrong_arguments():
    for options in ({"align": "middle"}, {"align": "nearest"}, {"tolerance": 1}):
        with pytest.raises(ValueError, match="align"):
            ep.join(".csv", ep.read_table(), **options)
    with pytest.raises(TypeError, match="needs a reader"):
        ep.join(".csv", ep.read_table)


@pytest.mark.parametrize("align", ["exact", "start", "end"])
def test_a_partner_at_the_rate_from_before_resample_is_refused(tmp_path, align):
    slower, table = ep.resample(8, source=10), ep.read_table()
    for stages in slower | ep.join(".csv", table, align=align), ep.join(".csv", table | slower, align=align):
        with pytest.raises(ep.DataError, match="Put join before resample"):
            list(pair(tmp_path, 20, 20) | stages)
    assert len((pair(tmp_path, 20, 17) | slower | ep.join(".csv", table, align="start")).peek()) == 16


def by_time(folder, times, theirs, *stages, **options):
    np.savez(folder / "a.npz", time=times)
    np.savez(folder / "other.npz", t=theirs, x=np.float64(theirs), row=np.arange(len(theirs)))
    reader = ep.read_npz() | stages[0] if stages else ep.read_npz()
    episodes = ep.list_files(folder, "a.npz") | ep.read_npz() | ep.declare(fps=10)
    return episodes | ep.join("other.npz", reader, on=("time", "t"), **options)


@pytest.mark.parametrize(("align", "offset"), [("latest", -0.007), ("nearest", 0.003), ("linear", 0)])
def test_each_way_to_go_by_time_masks_a_dropout_or_refuses_it(align, offset, tmp_path):
    times, theirs = np.arange(1, 10) / 10, np.r_[0:45, 65:100] / 100 + 0.003
    episode, live = by_time(tmp_path, times, theirs, align=align).peek(), (times < 0.5) | (times > 0.6)
    assert episode.fresh("x").tolist() == live.tolist() and episode["row"][0] == 9 + (align == "nearest")
    np.testing.assert_allclose(episode["x"][:], np.where(live, times + offset, np.nan))
    np.testing.assert_allclose(
        by_time(tmp_path, times[:4], theirs, align=align, tolerance=0.01).peek()["x"][:], times[:4] + offset
    )
    with pytest.raises(ep.DataError, match=r"step 4 is at 0\.5.*leave tolerance out"):
        by_time(tmp_path, times, theirs, align=align, tolerance=0.01).peek()


def test_a_partner_has_a_clock_of_its_own_in_its_own_unit(tmp_path):
    times, theirs = np.arange(10) * 0.1, np.arange(0, 500, 2)
    with pytest.raises(ep.DataError, match=r'declare\("t", unit='):
        by_time(tmp_path, times, theirs, align="latest").peek()
    with pytest.raises(ep.DataError, match="any step to have a fresh one"):
        by_time(tmp_path, times, theirs / 1000 + 50, align="latest").peek()
    episodes = by_time(tmp_path, times, theirs, ep.declare("t", unit="ms"), align="latest")
    held = episodes | ep.declare("x", on_change=True) | ep.segment(None) | ep.batch(10)
    assert (held | ep.collate([ep.Field("x", seconds=0.004)])).peek()["x"][3:7].tolist() == [304, 404, 498, 498]
