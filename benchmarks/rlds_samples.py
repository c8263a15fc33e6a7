"""Shuffled samples of 2 JPEG frames of 256x256 and 16 actions from 200 RLDS episodes, in batches of 32."""

from functools import partial
from pathlib import Path

import numpy as np
import simplejpeg
from contest import INLINE, OURS
from measure import on_two_threads, rows
from robot_frames import frames

import episodepipes as ep
from episodepipes.testing.made_formats import describe_rlds, record, tensor

EPISODES, LENGTH, SAMPLES, BATCH = 200, 120, 3200, 32
CAMERAS = ["image", "wrist_image"]


def write(folder: Path) -> None:
    jpegs = [simplejpeg.encode_jpeg(frame, 95, colorsubsampling="420") for frame in frames(256, 256)][:LENGTH]
    episode = record({f"steps/{key}": jpegs for key in CAMERAS} | {"steps/action": np.zeros((LENGTH, 7), np.float32)})
    (root := folder / "ball/1.0.0").mkdir(parents=True)
    for shard in range(10):
        (root / f"ball-train.tfrecord-{shard:05d}-of-00010").write_bytes(episode * (EPISODES // 10))
    declared = dict.fromkeys(CAMERAS, tensor("uint8", 256, 256, 3, kind="image")) | {"action": tensor("float32", 7)}
    describe_rlds(root, declared, {}, {"train": [EPISODES // 10] * 10})
    np.save(folder / "jpegs.npy", np.array(jpegs, object))


def bare(folder: Path):
    jpegs, outs = np.load(folder / "jpegs.npy", allow_pickle=True), np.ones((2, 4 * BATCH, 256, 256, 3), np.uint8)

    def decode(thread: int) -> None:
        for count in range(2 * SAMPLES):
            simplejpeg.decode_jpeg(jpegs[count % LENGTH], buffer=outs[thread, count % (4 * BATCH)])

    return lambda: on_two_threads(decode) or SAMPLES


def ours(folder: Path, workers: int = 2, **options):
    fields = [*(ep.Field(key, [-1, 0], pad="edge") for key in CAMERAS), ep.Field("action", range(16), pad="edge")]
    steps = ep.open_dataset(folder / "ball") | ep.segment(None) | ep.shuffle() | ep.take(SAMPLES)
    return rows(steps | ep.batch(BATCH) | ep.collate(fields, workers=workers, **options), "action")


def tfds_side(folder: Path):
    """Decoded after a shuffle buffer of 10,000 samples, with autotuning."""
    import tensorflow as tf
    import tensorflow_datasets as tfds

    def samples(episode):
        steps, now = episode["steps"].batch(LENGTH).get_single_element(), tf.range(LENGTH)[:, None]
        frames = {key: tf.gather(steps[key], tf.maximum(now + [[-1, 0]], 0)) for key in CAMERAS}  # noqa: RUF005
        actions = tf.gather(steps["action"], tf.minimum(now + tf.range(16), LENGTH - 1))
        return tf.data.Dataset.from_tensor_slices(frames | {"action": actions})

    def decoded(sample):
        return sample | {key: tf.stack([tf.io.decode_jpeg(sample[key][n]) for n in (0, 1)]) for key in CAMERAS}

    skipped = {"steps": dict.fromkeys(CAMERAS, tfds.decode.SkipDecoding())}
    episodes = tfds.builder_from_directory(str(folder / "ball/1.0.0")).as_dataset("train", decoders=skipped)
    shuffled = episodes.repeat().flat_map(samples).shuffle(10_000)
    batches = iter(shuffled.map(decoded, tf.data.AUTOTUNE).batch(BATCH).prefetch(tf.data.AUTOTUNE))
    return lambda: sum(len(next(batches)["action"]) for _ in range(SAMPLES // BATCH))


SIDES = {
    "bare decoding": bare,
    OURS: ours,
    "episodepipes, processes": partial(ours, executor="processes"),
    INLINE: partial(ours, workers=0),
    "TFDS": tfds_side,
}
