"""The example of three robots in one batch, on files of three formats."""

import runpy
from pathlib import Path

import h5py
import numpy as np

import episodepipes as ep
from episodepipes.deploy import Deployment
from episodepipes.formats.common.jpeg import encode_jpeg
from episodepipes.testing.made_formats import describe_rlds, record, tensor
from poses import as_rotation, make_vectors
from videos import painted

EXAMPLE = Path(__file__).parents[1] / "examples/cotrain.py"
FORMS = ["quat_xyzw", "euler_xyz", None]


def write_robots(folder):
    rng = np.random.default_rng(0)
    a, b, c = (
        {key: make_vectors(rng, n, form) for key in ("state", "action")}
        for n, form in zip((41, 11, 101), FORMS, strict=True)
    )
    arrays = {"observation.state": a["state"], "action": a["action"], "observation.images.top": painted(41)}
    (ep.source([ep.Episode.from_arrays(arrays)]) | ep.write_lerobot(folder / "a", fps=20, task="reach")).run()

    (folder / "b").mkdir()
    steps = {
        "observation/state": b["state"],
        "action": b["action"],
        "observation/image": list(map(encode_jpeg, painted(11))),
    }
    (folder / "b/b-train.tfrecord-00000-of-00001").write_bytes(
        record({f"steps/{key}": one for key, one in steps.items()})
    )
    observation = {"image": tensor("uint8", *painted(1).shape[1:], kind="image"), "state": tensor("float32", 7)}
    features = {"observation": {"featuresDict": {"features": observation}}, "action": tensor("float32", 7)}
    describe_rlds(folder / "b", features, {}, {"train": [1]})

    with h5py.File(folder / "c.hdf5", "w") as file:
        file["observations/qpos"], file["action"], file["observations/images/wrist"] = (
            c["state"],
            c["action"],
            painted(101),
        )
    return a, b, c


def test_three_robots_in_one_batch_and_back(tmp_path, monkeypatch):
    stored, paths = write_robots(tmp_path), [str(tmp_path / name) for name in ("a", "b", "c.hdf5")]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [str(EXAMPLE), *paths])
    batch = runpy.run_path(str(EXAMPLE), run_name="__main__")["batches"](*paths, 200).peek()
    assert batch["action"].shape[1:] == (8, 10) and batch["top"].shape[1:] == batch["wrist"].shape[1:] == (32, 32, 3)
    for source, (size, stride, form) in enumerate(zip((10, 10, 4), (2, 0.5, 5), FORMS, strict=True)):
        rows = np.flatnonzero(batch["source"] == source)
        starts, firsts = np.unique(batch["segment_id"][rows, 1], return_index=True)
        own = {key: values[rows[firsts]].numpy() for key, values in batch.items()}
        assert len(starts) == 21 and (own["action_mask"].sum(1) == size).all() and not own["action"][..., size:].any()
        assert (own["top_mask"] == (source < 2)).all() and (own["wrist_mask"] == (source == 2)).all()
        for offset in range(8):
            real = own["action"][own["real"][:, offset], offset, : size - 1]
            assert np.allclose(real.mean(0), 0, atol=1e-4) and np.allclose(real.std(0), 1, atol=1e-4)
        observation = {"state": stored[source]["state"][int(4 * stride)]}
        actions = Deployment(f"robot_{source}.json").to_robot("action", own["action"][4], observation)[::2]
        wanted = stored[source]["action"][(np.arange(4, 12, 2) * stride).astype(int)]
        assert np.allclose(actions[:, [0, 1, 2, -1]], wanted[:, [0, 1, 2, -1]], atol=1e-4)
        if form:
            assert np.allclose(*(as_rotation(one[:, 3:-1], form).as_matrix() for one in (actions, wanted)), atol=1e-4)
