import io
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import episodepipes as ep
from episodepipes.extending import About
from episodepipes.transforms import channels_first, color_jitter, scale_pixels

rng = np.random.default_rng(0)


def of(**arrays):
    return ep.source([ep.Episode.from_arrays(arrays, id="one")])


def batches(episodes, fields, size=100, **options):
    return episodes | ep.segment(None) | ep.batch(size) | ep.collate(fields, **options)


@pytest.mark.parametrize(
    ("key", "shape", "dtype", "kind", "role"),
    [
        ("Next.Done", (), bool, "flag", "last"),
        ("infos/is_success", (1,), float, "flag", "success"),
        ("observation.images.top", (8, 8, 3), np.uint8, "picture", "observation"),
        ("img", (3, 8, 8), float, "picture", None),
        ("wristDepth", (48, 64), np.uint16, "depth", None),
        ("action", (50, 32), float, "vector", "action"),
        ("touch", (4, 5, 3), float, "vector", None),
        ("x", (50, 32), float, None, None),
        ("obs/instruction", (), str, "text", "task"),
    ],
)
def test_what_is_inferred(key, shape, dtype, kind, role):
    meaning = of(**{key: np.zeros((2, *shape), dtype)}).peek().meaning(key)
    assert (meaning.kind, meaning.role) == (kind, role)


@pytest.mark.parametrize(
    ("key", "names", "places"),
    [
        ("robot0_eef_quat", 4, (0, 1, 2, 3)),
        ("tcp_pose", 7, (3, 4, 5, 6)),
        ("state", ["x", "qx", "qy", "qz", "qw", "grip"], (1, 2, 3, 4)),
        ("state", ["shoulder_pitch", "wrist_roll", "wrist_yaw"], None),
        ("rot_vel", 3, None),
    ],
)
def test_which_places_are_rotations(key, names, places):
    episodes = of(**{key: np.zeros((2, names if isinstance(names, int) else len(names)))})
    episodes = episodes if isinstance(names, int) else episodes | ep.declare(key, names=names)
    assert episodes.peek().meaning(key).rotations == places


def test_a_meaning_follows_its_key_and_is_shared():
    episodes = ep.source([ep.Episode.from_arrays({"q": [[0.0, 1]], "reward": [1]}) for _ in range(2)])
    declared = episodes | ep.declare("q", names=["a", "b"], unit="rad")
    first, second = declared | ep.rename({"q": "state", "reward": "r"}) | ep.select("state", "r")
    assert first.schema is second.schema
    assert (first.meaning("state").names, first.meaning("r").role) == (("a", "b"), "reward")
    assert "q: float64 [2] vector, in rad, ['a', 'b']" in str(ep.describe(declared))
    assert (declared | ep.map(lambda episode: episode[:1])).peek().meaning("q").unit == "rad"
    assert (declared | ep.derive("q", np.degrees, "q")).peek().meaning("q").unit is None
    with pytest.raises(ep.DataError, match="has 2 elements, and is given 3 names"):
        (episodes | ep.declare("q", names=list("abc"))).peek()


def test_a_column_that_a_function_replaces_has_no_declared_meaning():
    def swap(episode):
        return ep.Episode("", 1, {"a": episode["b"], "b": episode["b"]}, schema=episode.schema)

    episode = (of(a=[1.0], b=[2.0]) | ep.declare(["a", "b"], unit="m") | ep.map(swap)).peek()
    assert [episode.meaning(key).unit for key in "ab"] == [None, "m"]


def test_a_rate_and_a_task_can_be_declared():
    episodes = of(x=range(4), task=list("abcd")) | ep.declare(fps=10, task="push")
    assert (ep.describe(episodes).fps, ep.describe(episodes).tasks) == (10, ["push"])
    assert batches(episodes | ep.resample(5), ["x", "task"]).peek()["task"] == ["push"] * 2
    with pytest.raises(TypeError, match="a key and what it means"):
        ep.declare("x")


def test_about_makes_a_schema():
    columns = of(x=[[1, 2]]).peek().columns
    found = ep.describe(ep.source([ep.Episode("a", 1, columns, about=About({"x": ["p", "q"]}, ["go"]))]))
    assert (found.keys["x"].names, found.tasks) == (["p", "q"], ["go"])


def test_a_tables_vector_has_the_names_of_its_columns(tmp_path):
    (tmp_path / "a.csv").write_text("goal_lift,goal_pan,at_pan,at_lift\n5,7,1,2\n")
    table = ep.read_table({"action": ["goal_lift", "goal_pan"], "state": ["at_pan", "at_lift"]})
    field = ep.Field("action", relative_to="state", dtype="f4")
    assert batches(ep.source([tmp_path / "a.csv"]) | table, [field]).peek()["action"].tolist() == [[3, 6]]


def named(row, names, **meaning):
    return of(action=np.float32([row] * 2)) | ep.declare("action", names=names, **meaning)


def test_merge_puts_joints_in_one_order():
    both = ep.merge([named([1, 2], ["pan", "lift"]), named([7], ["grip"]), named([2, 1], ["lift", "pan"])])
    assert [episode["action"][0].tolist() for episode in both] == [[1, 2], [7], [1, 2]]
    assert list(both)[2].meaning("action").names == ("pan", "lift")
    with pytest.raises(ep.DataError, match=r'is in deg.*declare\("action", unit="rad"\)'):
        list(ep.merge([named([1], ["a"], unit="rad"), named([1], ["a"], unit="deg")]))
    with pytest.raises(ep.DataError, match="same names"):
        list(ep.merge([named([1, 2], ["a", "b"]), named([1, 2], ["b", "c"])]))
    with pytest.raises(ep.DataError, match="merge"):
        ep.stats(ep.source([*named([1, 2], ["a", "b"]), *named([2, 1], ["b", "a"])]), ["action"])


def relative(episodes, **options):
    return batches(episodes, [ep.Field("action", relative_to="state", **options)]).peek()["action"]


def test_relative_to_matches_by_name():
    arm = of(action=np.float32([[1, 2]]), state=np.float32([[1, 100, 2, 200]]))
    arm |= ep.declare("action", names=["pan.pos", "lift.pos"])
    assert not relative(arm | ep.declare("state", names=["pan.pos", "pan.vel", "lift.pos", "lift.vel"])).any()
    with pytest.raises(ep.DataError, match="nothing to subtract"):
        relative(arm | ep.declare("state", names=list("wxyz")))
    with pytest.raises(ValueError, match="derive"):
        relative(arm, transform=np.negative)


def test_relative_to_counts_from_before_each_robots_padding():
    arms = [of(action=np.float32([[5] * n + [1]]), state=np.float32([[4] * n + [1]])) for n in (1, 2)]
    padded = ep.merge(arms) | ep.conform({"action": (4,), "state": (4,)})
    assert relative(padded, absolute=[-1]).tolist() == [[1, 1, 0, 0], [1, 1, 1, 0]]
    with pytest.raises(ep.DataError, match='keep "action_mask"'):
        relative(padded | ep.select("action", "state"), absolute=[-1])


def test_relative_to_after_normalize_is_in_the_actions_scale():
    action, state = rng.normal(3, 2, (2, 9, 2))
    arm = of(action=action, state=5 * state)
    found = relative(arm | ep.normalize(ep.stats(arm, ["action", "state"])))
    np.testing.assert_allclose(found, (action - 5 * state) / action.std(0), atol=1e-4)


def test_rotations_are_neither_subtracted_nor_interpolated():
    arm = of(action=np.ones((2, 4)), state=np.ones((2, 4))) | ep.declare("state", rotations=[1, 2, 3], fps=10)
    with pytest.raises(ep.DataError, match=r"Add \[1, 2, 3\] to absolute"):
        relative(arm)
    assert relative(arm, absolute=[1, 2, 3])[0].tolist() == [0, 1, 1, 1]
    with pytest.raises(ep.DataError, match=r'declare\("state", rotations=\[\]\)'):
        (arm | ep.resample(20, interpolate=["state"])).peek()["state"]


def test_padding_stays_out_of_statistics_and_stays_zero():
    short, long = rng.normal(5, 1, (7, 1)).astype("f4"), rng.normal(9, 1, (4, 2)).astype("f4")
    frames = rng.integers(1, 255, (7, 4, 8, 3), np.uint8)
    alike = ep.conform({"action": (3,), "top": (8, 8, 3)}, optional=["top"], fit="pad")
    padded = ep.merge([of(action=short, top=frames), of(action=long)]) | alike
    found = ep.stats(padded, {"action": "action", "top": "top", "field": ep.Field("action", [0])})
    real = np.append(short, long[:, 0]), long[:, 1], [0]
    np.testing.assert_allclose(found["action"].std, list(map(np.std, real)), 1e-5)
    np.testing.assert_allclose(found["field"].quantiles[0.5], [list(map(np.median, real))], 1e-5)
    np.testing.assert_allclose(found["top"].mean.ravel(), frames.mean((0, 1, 2)))
    scaled = ep.normalize(found, {"action": "std", "top": "std"})
    episode = (padded | scaled).peek()
    assert not episode["action"][:, 1:].any() and not episode["top"][:, 0].any() and episode["top"][:, 3].any()
    assert not (batches(padded, None) | scaled).peek()["action"][:7, 1:].any()


def transitions():
    t = np.arange(1, 6, dtype="f4")
    return of(observations=t, next_observations=np.float32([2, 3, 4, 5, 9]))


def test_the_next_observation_of_a_last_step_comes_from_the_key_that_has_it():
    def following(episodes, key="observations", **options):
        return batches(episodes, {"next": ep.Field(key, 1, **options)}).peek()["next"].tolist()

    episodes = transitions()
    assert following(episodes) == following(episodes | ep.rename({"observations": "x"}), "x") == [2, 3, 4, 5, 9]
    assert following(episodes | ep.subsample(2, offset=0)) == [3, 5, 9]
    assert following(episodes | ep.resample(5, source=10)) == [3, 5, 9]
    for keys in (["observations"], ["observations", "next_observations"]):
        scaled = ep.normalize(ep.stats(episodes, keys), "range")
        np.testing.assert_allclose(following(episodes | scaled), [-0.5, 0, 0.5, 1, 3], atol=1e-6)
    for lost in (ep.select("observations"), ep.derive("observations", np.negative, "observations")):
        with pytest.raises(ep.DataError, match=r'next value of "observations".*mask='):
            following(episodes | lost)
        assert following(episodes | lost, mask="real")[-1] == 0


@pytest.mark.parametrize("between", [ep.prefetch("cpu"), ep.map(lambda batch: {**batch})], ids=["prefetch", "map"])
def test_normalize_scales_all_entries_of_a_key(between, workers):
    fields = {"now": "observations", "next": ep.Field("observations", 1), "stored": "next_observations"}
    fields["stack"] = ep.Field("observations", [0, 1])
    scaled = ep.normalize(ep.stats(transitions(), ["observations"]), "range")
    batch = (batches(transitions(), fields, **workers) | between | scaled).peek()
    assert [batch[name][-1].tolist() for name in fields] == [1, 3, 3, [1, 3]]


def test_an_executor_keeps_where_entries_came_from():
    scaled = ep.normalize(ep.stats(transitions(), ["observations"]), "range")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        pipe = batches(transitions(), {"now": "observations"}, executor=pool, workers=1) | ep.prefetch() | scaled
        assert [batch["now"][0] for batch in pipe] == [-1]


def test_a_batch_is_a_plain_dict_that_can_be_saved():
    batch = batches(transitions(), {"now": "observations"}).peek()
    torch.save(batch, file := io.BytesIO())
    scaled = ep.normalize(ep.stats(transitions(), ["observations"]), "range")
    for copy in (torch.load(io.BytesIO(file.getvalue()), weights_only=True), pickle.loads(pickle.dumps(batch))):
        assert type(batch) is type(copy) is dict and (ep.source([copy]) | scaled).peek()["now"][0] == -1


def test_a_pictures_statistics_follow_its_range():
    episodes = of(top=rng.integers(0, 256, (4, 6, 7, 3), np.uint8))
    field = ep.Field("top", transform=[channels_first, scale_pixels(-1, 1)])
    scaled = ep.normalize(ep.stats(episodes, ["top"]))
    by_hand = batches(episodes, ["top"]) | ep.map(lambda batch: {"top": batch["top"].movedim(-1, 1) / 255})
    for pipe in (
        batches(episodes, [field]) | scaled,
        batches(episodes, [field]) | ep.augment(v2.RandomHorizontalFlip(), ["top"]) | scaled,
        batches(episodes, [field]) | ep.normalize(ep.stats(episodes, [field])),
        by_hand | ep.declare("top", pixels=(0, 1)) | scaled,
    ):
        np.testing.assert_allclose(pipe.peek()["top"].std((0, 2, 3), correction=0), 1, 1e-4)
    with pytest.raises(ep.DataError, match=r'declare\("top", pixels'):
        (by_hand | scaled).peek()


def test_depth_keeps_its_values():
    episodes = of(depth=np.full((2, 8, 8, 1), 900, "f4")) | ep.conform({"depth": (4, 4, 1)})
    assert (episodes.peek()["depth"][:] == 900).all()
    with pytest.raises(ValueError, match="is depth"):
        (batches(episodes, ["depth"]) | ep.augment(color_jitter(0.5), ["depth"])).peek()


@pytest.mark.parametrize(
    ("flags", "terminal"),
    [
        ({"terminals": [0, 0, 1], "timeouts": [0, 0, 0]}, True),
        ({"Terminated": [0, 1, 1]}, True),
        ({"not_done": [1, 1, 0]}, True),
        ({"done": [0, 0, 1], "timeout": [0, 0, 0]}, True),
        ({"done": [0, 0, 1], "timeout": [0, 0, 1]}, False),
    ],
)
def test_extend_keeps_how_an_episode_ended(flags, terminal):
    (buffer := ep.ReplayBuffer(10)).extend(of(x=range(3), **flags))
    assert [episode["is_terminal"][:].tolist() for episode in buffer.episodes()] == [[False, False, terminal]]


def test_extend_asks_what_a_lone_done_means():
    episodes, buffer = of(x=range(2), done=[0, 1]), ep.ReplayBuffer(10)
    with pytest.raises(ep.DataError, match=r'declare\("done", role="terminal"\)'):
        buffer.extend(episodes)
    buffer.extend(episodes | ep.declare("done", role="terminal"))
    assert buffer.episodes().peek()["is_terminal"][-1]


def test_subsample_goes_by_roles():
    episodes = of(score=[1, 2, 4], not_done=[True, False, True]) | ep.declare("score", role="reward")
    fewer = (episodes | ep.subsample(2, offset=0)).peek()
    assert (fewer["score"][:].tolist(), fewer["not_done"][:].tolist()) == ([3, 4], [False, True])


def test_join_and_concat_keep_meanings(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros(1))
    (tmp_path / "a.csv").write_text("p,q\n1,2\n")
    joined = ep.list_files(tmp_path, "*.npz") | ep.read_npz() | ep.join(".csv", ep.read_table({"v": ["p", "q"]}))
    assert (joined | ep.concat()).peek().meaning("v").names == ("p", "q")


def test_joints_in_two_orders_are_not_put_together(tmp_path):
    one, other = named([1, 2], ["a", "b"]), named([2, 1], ["b", "a"])
    both = ep.source([*one, *(replace(episode, id="two") for episode in other)])
    for pipe in (
        both | ep.concat(),
        both | ep.write_npz(tmp_path / "npz"),
        both | ep.write_lmdb(tmp_path / "lmdb", {"action": "{episode}/{step}"}),
        ep.mix([one | ep.segment(None), other | ep.segment(None)]) | ep.batch(4) | ep.collate(),
    ):
        with pytest.raises(ep.DataError, match="Put them in one order"):
            list(pipe)


def test_the_flags_that_cut_a_log_have_roles():
    pieces = of(x=range(4), over=[0, 1, 0, 1]) | ep.cut(ends="over")
    assert (pieces | ep.subsample(2, offset=0)).peek()["over"][:].tolist() == [1]


def test_depth_is_not_written_as_jpeg(tmp_path):
    writer = ep.write_lmdb(tmp_path, {"depth": "{episode}/{step}"}, codec="jpeg")
    with pytest.raises(ep.DataError, match="is depth"):
        (of(depth=np.zeros((1, 8, 8, 1), np.uint8)) | writer).run()


def test_a_buffer_refuses_zeros_for_a_next_value_that_it_holds_elsewhere():
    def sample(buffer):
        return (buffer | ep.sample(None) | ep.batch(99) | ep.collate({"next": ep.Field("observations", 1)})).peek()

    (plain := ep.ReplayBuffer(10)).extend(transitions())
    with pytest.raises(ep.DataError, match="following="):
        sample(plain)
    (buffer := ep.ReplayBuffer(10)).extend(transitions(), following={"observations": "next_observations"})
    assert set(sample(buffer)["next"].tolist()) == {2, 3, 4, 5, 9}
