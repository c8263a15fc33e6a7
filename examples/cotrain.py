"""Three robots in one batch, and a file to deploy each: python cotrain.py LEROBOT RLDS HDF5"""

import sys

import episodepipes as ep


def batches(lerobot, rlds, hdf5, batch_size=32):
    """Two arms that move a hand, by quaternions at 20 Hz and Euler angles at 5, and one that moves its joints at 50."""
    a = ep.open_dataset(lerobot) | ep.rename({"observation.state": "state", "observation.images.top": "top"})
    b = ep.open_dataset(rlds) | ep.rename({"observation/state": "state", "observation/image": "top"})
    c = ep.open_dataset(hdf5) | ep.rename({"observations/qpos": "state", "observations/images/wrist": "wrist"})
    moving, cameras = ["state", "action"], ["top", "wrist"]
    a |= ep.declare(moving, poses=[ep.Pose(position=0, rotation=3, form="quat_xyzw")])
    b |= ep.declare(moving, poses=[ep.Pose(position=0, rotation=3, form="euler_xyz")], fps=5)
    c |= ep.declare(fps=50)
    alike = ep.conform({"state": (10,), "action": (10,), "top": (32, 32, 3), "wrist": (32, 32, 3)}, optional=cameras)
    robots = [robot | ep.resample(10, interpolate=moving) | alike for robot in (a, b, c)]
    relative = {"relative_to": "state", "absolute": [-1], "rotation": "6d_rows"}  # the last number is a gripper's
    chunk = ep.Field("action", range(8), pad="edge", mask="real", **relative)
    numbers = {"state": ep.Field("state", rotation="6d_rows"), "action": chunk}
    scaled = ep.normalize([ep.stats(robot, numbers) for robot in robots], unscaled={"action": [-1]})
    fields = numbers | {key: key for key in [*cameras, *(f"{key}_mask" for key in alike.shapes)]}
    rows = ep.mix([robot | ep.segment(None) | ep.shuffle() for robot in robots], [2, 1, 1])
    return rows | ep.shard() | ep.batch(batch_size) | ep.collate(fields) | scaled


if __name__ == "__main__":
    mixed = batches(*sys.argv[1:])
    print({key: list(values.shape) for key, values in mixed.peek().items()})
    for source in range(3):
        ep.save_deployment(mixed, f"robot_{source}.json", source=source)
