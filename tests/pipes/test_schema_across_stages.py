"""What a key means must hold where two or three stages meet, and in whatever holds their result."""

import io

import numpy as np
import pytest
import torch

import episodepipes as ep
from episodepipes.testing import check_stage, episodes
from episodepipes.transforms import color_jitter, flip_channels, scale_pixels

RELATIVE = {"action": ep.Field("action", relative_to="state")}


def of(**arrays):
    return ep.source([ep.Episode.from_arrays(arrays, id="one", meta={"fps": 10, "task": "reach"})])


def batches(pipe, fields):
    return pipe | ep.segment(None) | ep.batch(100) | ep.collate(fields, workers=0)


def read(pipe, field):
    return batches(pipe, {"x": field}).peek()["x"].numpy()


def robot(names="abc", size=1):
    """Each joint's action is `size` ahead of its state, which moves by 2 `size` a step."""
    state = np.float32([[0, 10, 100], [2, 12, 102]])[:, ["abc".index(name) for name in names]] * size
    return of(state=state, action=state + size) | ep.declare(["state", "action"], names=list(names))


def normalised(pipe):
    return pipe | ep.normalize(ep.stats(pipe, ["state", "action"]))


def buffered(pipe):
    (buffer := ep.ReplayBuffer(100)).extend(pipe)
    return buffer


def restored(pipe):
    torch.save(buffered(pipe).state_dict(), saved := io.BytesIO())
    (buffer := ep.ReplayBuffer(100)).load_state_dict(torch.load(io.BytesIO(saved.getvalue())))
    return buffer


@pytest.fixture(params=["concat", "buffer", "state", "lerobot"])
def kept(request, tmp_path):
    """A function that puts the steps of a pipe's episodes together, and gives them back."""

    def written(pipe):
        (pipe | ep.write_lerobot(tmp_path / "new", overwrite=True)).run()
        return ep.open_dataset(tmp_path / "new")

    ways = {"concat": lambda pipe: pipe | ep.concat(), "buffer": buffered, "state": restored, "lerobot": written}
    return ways[request.param]


def test_the_scale_of_a_key_is_kept(kept):
    np.testing.assert_allclose(read(kept(normalised(robot())), RELATIVE["action"]), np.ones((2, 3)))


def test_steps_of_two_scales_are_not_made_relative(kept):
    both = ep.merge([normalised(robot()), normalised(robot(size=3))])
    np.testing.assert_allclose(read(both, RELATIVE["action"]), np.ones((4, 3)))
    with pytest.raises(ep.DataError, match="in different ways"):
        read(kept(both), RELATIVE["action"])


def test_steps_that_were_changed_after_scaling_are_not_made_relative():
    with pytest.raises(ep.DataError, match="changed after normalize"):
        read(normalised(robot()) | ep.derive("state", np.tanh, "state"), RELATIVE["action"])


def test_padding_is_kept_out_of_statistics(kept):
    both = ep.merge([of(x=np.ones((2, 1))), of(x=np.full((2, 2), 3.0))]) | ep.conform({"x": (2,)})
    assert ep.stats(kept(both) | ep.take(9), ["x"])["x"].mean.tolist() == [2, 3]


def test_roles_and_rotations_are_kept(kept):
    pipe = of(eef_quat=np.ones((2, 4)), rewards=[1.0, 2.0], euler=np.ones((2, 3))) | ep.declare("euler", rotations=[])
    episode = (kept(pipe | ep.rename({"eef_quat": "q", "rewards": "r"})) | ep.take(1)).peek()
    assert (episode.meaning("q").rotations, episode.meaning("r").role) == ((0, 1, 2, 3), "reward")
    assert not episode.meaning("euler").rotations


@pytest.mark.parametrize("together", [buffered, lambda pipe: pipe | ep.concat()])
def test_robots_of_two_sizes_are_not_made_relative_once_joined(together):
    sources = [of(state=np.ones((2, size)), action=np.ones((2, size))) for size in (1, 2)]
    with pytest.raises(ep.DataError, match="in different ways"):
        read(together(ep.merge(sources) | ep.conform({"state": (2,), "action": (2,)})), RELATIVE["action"])


def test_a_buffer_refuses_joints_in_another_order():
    buffer = buffered(robot())
    with pytest.raises(ep.DataError, match="one order"):
        buffer.extend(robot("cab"))
    assert len(buffer) == 2


def test_conform_follows_a_buffer():
    sampled = buffered(robot()) | ep.conform({"state": (4,)}) | ep.sample(2) | ep.batch(1)
    batch = (sampled | ep.collate(["state", "state_mask"])).peek()
    assert batch["state"].tolist() == [[[0, 10, 100, 0], [2, 12, 102, 0]]] and batch["state_mask"].sum() == 6


def test_statistics_know_the_order_of_their_joints(tmp_path):
    ep.stats(robot(), ["state"]).save(tmp_path / "stats.json")
    scaled = ep.normalize(ep.Stats.load(tmp_path / "stats.json"))
    for pipe in (robot("cab"), batches(robot("cab"), ["state"])):
        with pytest.raises(ep.DataError, match=r"its statistics are of \['a', 'b', 'c'\]"):
            (pipe | scaled).peek()
    assert read(ep.merge([robot(), robot("cab")]) | scaled, "state").tolist() == [[-1] * 3, [1] * 3] * 2


@pytest.mark.parametrize("fields", [RELATIVE, {"image": ep.Field("image", transform=flip_channels)}])
def test_statistics_know_which_values_they_are_of(fields):
    image = np.uint8(np.arange(2)[:, None, None, None] + np.full((4, 4, 3), [0, 50, 100]))
    pipe = of(state=np.zeros((2, 1)) + 9, action=[[10.0], [12.0]], image=image)
    (key,) = fields
    with pytest.raises(ep.DataError, match="statistics are of stored ones"):
        (batches(pipe, fields) | ep.normalize(ep.stats(pipe, [key]))).peek()
    scaled = ep.normalize(ep.stats(pipe, fields))
    with pytest.raises(ep.DataError, match="are stored"):
        (pipe | scaled).peek()
    assert (batches(pipe, fields) | scaled).peek()[key].abs().eq(1).all()


def test_joints_that_a_function_replaced_are_not_matched_by_place():
    halved = robot("cab", 2) | ep.derive("state", lambda state: state / 2, "state")
    for sources in ([robot(), halved], [halved, robot()]):
        with pytest.raises(ep.DataError, match=r"declare\(\"state\", names=\['c', 'a', 'b'\]\)"):
            read(ep.merge(sources), "state")
    named = halved | ep.declare("state", names=list("cab"))
    assert read(ep.merge([robot(), named]), "state")[::2].tolist() == [[0, 10, 100]] * 2
    assert read(ep.merge([robot("cab"), halved]), "state")[::2].tolist() == [[100, 0, 10]] * 2
    with pytest.raises(ep.DataError, match="before a function replaced it"):
        read(halved | ep.declare("action", names=list("abc")), RELATIVE["action"])


def test_a_reward_that_a_function_replaced_is_still_added_up():
    pipe = of(rewards=[1.0, 2.0]) | ep.rename({"rewards": "r"}) | ep.derive("r", np.negative, "r")
    assert read(pipe | ep.subsample(2, offset=0), "r").tolist() == [-3]


def d4rl():
    flags = {"terminals": [0, 0, 0, 0, 1], "timeouts": [0, 0, 1, 0, 0]}
    return of(observations=[1.0, 2, 3, 7, 8], next_observations=[2.0, 3, 4, 8, 9], reward=np.ones(5), **flags)


@pytest.mark.parametrize("key", ["observations", "x"])
def test_a_function_of_an_observation_does_not_end_in_zeros(key):
    negated = d4rl() | ep.select("observations", "next_observations") | ep.derive(key, np.negative, "observations")
    with pytest.raises(ep.DataError, match="out of reach"):
        read(negated, ep.Field(key, 1))
    assert read(negated | ep.derive(f"next_{key}", np.negative, "next_observations"), ep.Field(key, 1))[-1] == -9


@pytest.mark.parametrize("before", [ep.take(1), ep.cut(ends=["terminals", "timeouts"]), ep.concat()])
def test_n_step_keeps_the_last_transition_before_a_time_limit(before):
    returns = ep.n_step(2, 0.5, offset=0, terminal="terminals", truncated="timeouts", observation="observations")
    steps = d4rl() | before | returns
    assert read(steps, ep.Field("observations", 2, pad="edge")).tolist() == [3, 4, 4, 9, 9]
    assert read(steps, "n_step/return").tolist() == [1.5, 1.5, 1, 1.5, 1]
    assert read(steps, "n_step/discount").tolist() == [0.25, 0.25, 0.5, 0, 0]


def test_transitions_open_again_from_npz(tmp_path):
    steps = d4rl() | ep.n_step(2, 0.5, offset=0, terminal="terminals", truncated="timeouts")
    (steps | ep.write_npz(tmp_path)).run()
    assert sorted(read(ep.open_dataset(tmp_path), ep.Field("observations", 2, pad="edge"))) == [3, 3, 9, 9]


def test_derive_follows_concat():
    pipe = ep.merge([of(x=[1, 2]), of(x=[3])]) | ep.concat() | ep.derive("total", np.cumsum, "x")
    assert read(pipe, "total").tolist() == [1, 3, 6]


def test_derive_takes_a_writable_key():
    (buffer := ep.ReplayBuffer(9, writable=["x"])).extend(of(x=[1, 2, 3]))
    totals = batches(buffer | ep.derive("total", np.cumsum, "x"), ["total"])
    (batch,) = totals
    buffer.update(batch["segment_id"], {"x": np.ones(3, int)})
    assert [batch["total"].tolist() for batch in (batch, *totals)] == [[1, 3, 6], [1, 2, 3]]


@pytest.mark.parametrize(
    "job", [lambda pipe: batches(pipe, ["y", "z"]).peek(), lambda pipe: ep.stats(pipe, ["y", "z"]), buffered]
)
def test_steps_that_two_keys_need_are_computed_once(job):
    sizes = []

    def double(x):
        sizes.append(len(x))
        return 2 * x

    pipe = of(x=np.arange(5)) | ep.derive("y", double, "x", per_step=True)
    job(pipe := pipe | ep.derive("z", np.negative, "y", per_step=True))
    assert sizes.count(5) == 1 and read(pipe, "z").tolist() == [0, -2, -4, -6, -8]


def test_colours_are_not_changed_beyond_their_range():
    pipe, jitter = of(image=np.full((2, 4, 4, 3), 51, np.uint8)), ep.augment(color_jitter(hue=0.1), ["image"])
    scaled = pipe | ep.normalize({"image": {"mean": 102, "std": 51}})
    centred = {"image": ep.Field("image", transform=scale_pixels(-1, 1))}
    for wrong in (batches(scaled, ["image"]), batches(pipe, centred)):
        with pytest.raises(ValueError, match="would clip"):
            (wrong | jitter).peek()
    sound = batches(pipe, {"image": ep.Field("image", transform=scale_pixels())})
    np.testing.assert_allclose((sound | jitter).peek()["image"], 0.2)


def test_conform_resizes_depth_with_no_channel_axis():
    pipe = of(depth=np.full((2, 8, 8), 700, np.uint16)) | ep.conform({"depth": (4, 4, 1)})
    np.testing.assert_array_equal(read(pipe, "depth"), np.full((2, 4, 4, 1), 700))


@pytest.mark.parametrize("stage", [lambda pipe: pipe | ep.repeat(2), lambda pipe: ep.mix([pipe, pipe | ep.take(30)])])
def test_the_table_passes_through_repeat_and_mix(stage):
    made = []

    class Noted(ep.EpisodeMap):
        def edit(self, episode):
            made.append(episode.id)
            return episode

    class Lazy(ep.TableStage):
        def transform(self, table):
            return type(table)(table.ids, table.lengths, table.__getitem__, table.numbers)

    pipe = stage(ep.source(episodes(*[1] * 100)) | Lazy() | Noted())
    batch = (pipe | ep.segment(1) | ep.batch(4) | ep.collate(["episode"], workers=0)).peek()
    assert len(made) < 20 and batch["episode"].shape == (4, 1)
    listed = [(episode.id, episode.source) for episode in pipe]
    assert [(window.episode.id, window.episode.source) for window in pipe | ep.segment(1)] == listed


def test_check_stage_catches_a_drawn_count_and_a_false_separable():
    class Some(ep.Reorder):
        def order(self, size, context):
            return np.arange(1 + context.rng.integers(size))

    class Longest(ep.TableStage):
        separable = True

        def transform(self, table):
            return table.take([table.lengths.argmax()])

    for stage, check in ((Some(), "count"), (Longest(), "separable")):
        with pytest.raises(AssertionError, match=f"{check}: "):
            check_stage(stage)
