"""Robot datasets as their own tools lay them out. A state is 1000 * episode + step, and a frame shows its index."""

import io
import json

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from videos import painted, write_video

CAMERA = "observation.images.top"
TASKS = ["pick the café cup", "put it down"]


def _encoded(frame, format, **options):
    Image.fromarray(frame).save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def picture_cell(frame, format="PNG"):
    return {"bytes": _encoded(frame, format), "path": None}


def _rows(number, length, first, pictures):
    x = 1000.0 * number + np.arange(length)
    rows = {
        "observation.state": pa.array(np.stack([x, -x], 1).astype(np.float32).tolist(), pa.list_(pa.float32())),
        "action": pa.FixedSizeListArray.from_arrays(pa.array(np.repeat(x, 3)), 3),
        "episode_index": [number] * length,
        "index": first + np.arange(length),
        "task_index": (np.arange(length) >= 2).astype(np.int64),
    }
    return pa.table(rows | ({CAMERA: list(map(picture_cell, painted(length, first=first)))} if pictures else {}))


def _save(path, table, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in table), "utf-8")
    else:
        pq.write_table(pa.Table.from_pylist(table) if isinstance(table, list) else table, path, **options)


def write_lerobot(folder, lengths, version="v3.0", *, pictures=False, fps=20, **video):
    """In v3.0, data files hold two episodes each, in row groups that ignore them, and one video holds all."""
    firsts = np.cumsum([0, *lengths]).tolist()
    tables = [_rows(number, length, firsts[number], pictures) for number, length in enumerate(lengths)]
    episodes = [{"episode_index": n, "length": length, "tasks": TASKS} for n, length in enumerate(lengths)]
    if version == "v3.0":
        data = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        clips = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        for n, episode in enumerate(episodes):
            episode |= {"data/chunk_index": 0, "data/file_index": n // 2}
            time = float(np.float32(sum(length / fps for length in lengths[:n])))
            place = {"chunk_index": 0, "file_index": 0, "from_timestamp": time}
            episode |= {f"videos/{CAMERA}/{name}": value for name, value in place.items() if not pictures}
        for n in range(0, len(lengths), 2):
            path = folder / data.format(chunk_index=0, file_index=n // 2)
            _save(path, pa.concat_tables(tables[n : n + 2]), row_group_size=4)
        if not pictures:
            path = folder / clips.format(video_key=CAMERA, chunk_index=0, file_index=0)
            write_video(path, firsts[-1], rate=fps, **video)
        _save(folder / "meta/episodes/chunk-000/file-000.parquet", episodes)
        _save(folder / "meta/tasks.parquet", [{"task_index": n, "__index_level_0__": t} for n, t in enumerate(TASKS)])
    else:
        data = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        clips = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for n, table in enumerate(tables):
            names = {"episode_chunk": n // 2, "episode_index": n, "video_key": CAMERA}
            _save(folder / data.format(**names), table)
            if not pictures:
                write_video(folder / clips.format(**names), lengths[n], first=firsts[n], rate=fps, **video)
        _save(folder / "meta/episodes.jsonl", episodes)
        _save(folder / "meta/tasks.jsonl", [{"task_index": n, "task": text} for n, text in enumerate(TASKS)])
    features = {key: {"dtype": "float32"} for key in tables[0].column_names}
    features[CAMERA] = {"dtype": "image" if pictures else "video"}
    info = {"codebase_version": version, "fps": fps, "chunks_size": 2, "robot_type": "arm", "features": features}
    info["total_episodes"] = len(lengths)
    (folder / "meta/info.json").write_text(
        json.dumps(info | {"data_path": data, "video_path": None if pictures else clips})
    )
    return folder


def edit_info(folder, change):
    path = folder / "meta/info.json"
    change(info := json.loads(path.read_text()))
    path.write_text(json.dumps(info))


def write_aloha(path, frames, *, compress):
    """As ACT records it: OpenCV takes the RGB frames for BGR, and rows are padded to the longest."""
    with h5py.File(path, "w") as file:
        file.attrs.update(sim=False, compress=compress)
        file["action"] = file["observations/qpos"] = np.arange(14.0 * len(frames), dtype=np.float32).reshape(-1, 14)
        rows = frames
        if compress:
            jpegs = [_encoded(frame[..., ::-1], "JPEG", quality=95, subsampling=0) for frame in frames]
            rows = np.array([list(jpeg.ljust(max(map(len, jpegs)), b"\0")) for jpeg in jpegs], np.uint8)
            file["compress_len"] = np.float32([list(map(len, jpegs))] * 2)
        for camera in ("high", "wrist"):
            file.create_dataset(f"observations/images/{camera}", data=rows, chunks=(1, *rows.shape[1:]))
    return path
