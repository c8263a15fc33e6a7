import io
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import pytest

import episodepipes as ep
import servers
from episodepipes.recipes import genrl
from episodepipes.testing.made_research import write_genrl
from support import episodes

pytestmark = pytest.mark.integration


def encoder(frames):
    return frames[:, :, 0, 0].astype(np.float32)


def direct(s3):
    return fsspec.filesystem("s3", **servers.s3_options(s3.server), use_listings_cache=False)


def loaded(s3, url):
    return dict(np.load(io.BytesIO(direct(s3).cat_file(url))))


def test_the_embedding_job_writes_what_it_writes_locally_and_leaves_nothing_else(s3, tmp_path):
    write_genrl(tmp_path, [20] * 4)
    url = s3.publish(tmp_path)
    assert len(genrl.add_embeddings(url, encoder, storage_options=s3.options).written) == 4
    genrl.add_embeddings(tmp_path, encoder)
    found = {name.rpartition("/")[2]: direct(s3).cat_file(name) for name in direct(s3).find(url)}
    assert found == {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    assert len(genrl.add_embeddings(url, encoder, storage_options=s3.options).skipped) == 4


def test_jobs_that_share_a_bucket_write_each_file_once(s3, tmp_path):
    write_genrl(tmp_path, [20] * 8)
    url = s3.publish(tmp_path)
    with ThreadPoolExecutor(3) as jobs:
        reports = list(jobs.map(lambda _: genrl.add_embeddings(url, encoder, storage_options=s3.options), range(3)))
    written = [file for report in reports for file in report.written]
    assert len(written) == len(set(written)) == 8


@pytest.mark.parametrize(
    "megabytes",
    [0, pytest.param(110, marks=pytest.mark.integration)],
    ids=["small", "past the size at which s3fs drops conditions"],
)
def test_a_write_that_loses_a_race_is_done_anew_on_the_winners_file(s3, tmp_path, megabytes):
    frames, bulk = np.ones((5, 3, 2, 2), np.uint8), np.zeros(megabytes * 2**20, np.uint8)
    np.savez(tmp_path / "0.npz", observation=frames, bulk=bulk)
    url, calls = s3.publish(tmp_path), []
    whole = (s3.files(url) | ep.read_npz(["bulk"])).peek()
    assert not whole["bulk"][:].any()  # it is cached, so that only the write can notice the change

    def overtaken(frames):
        if not calls:
            np.savez(tmp_path / "0.npz", observation=frames, bulk=bulk, theirs=np.arange(5))
            s3.replace(url, tmp_path / "0.npz")
        calls.append(1)
        return encoder(frames)

    assert len(genrl.add_embeddings(url, overtaken, storage_options=s3.options).written) == 1
    assert len(calls) == 2 and list(loaded(s3, f"{url}/0.npz")) == ["observation", "bulk", "theirs", "clip_video"]


def test_the_claim_of_a_killed_job_only_puts_its_file_last(s3, tmp_path):
    write_genrl(tmp_path, [20] * 3)
    first = min(tmp_path.iterdir()).name
    (tmp_path / f"{first}.lck").touch()
    report = genrl.add_embeddings(url := s3.publish(tmp_path), encoder, storage_options=s3.options)
    assert len(report.written) == 3 and report.written[-1] == f"{url}/{first}"
    assert len(direct(s3).find(url)) == 3


@pytest.mark.parametrize("ignored", ["if-match", "if-none-match"])
def test_a_store_that_ignores_conditions_is_refused_with_nothing_changed(s3, tmp_path, ignored):
    write_genrl(tmp_path, [20])
    url = s3.publish(tmp_path)
    before = direct(s3).find(url, detail=True)
    s3.proxy.set(strip=[ignored])
    with pytest.raises(ep.StorageError, match="does not honour conditional writes"):
        genrl.add_embeddings(url, encoder, storage_options=s3.options)
    assert direct(s3).find(url, detail=True) == before


def test_a_store_without_conditional_writes_is_refused(http, tmp_path):
    write_genrl(tmp_path, [20])
    with pytest.raises(ep.StorageError, match="only a disk or S3"):
        genrl.add_embeddings(http.publish(tmp_path), encoder)


def test_a_reader_goes_on_while_a_column_is_added(s3, tmp_path, monkeypatch):
    np.savez(tmp_path / "0.npz", observation=(frames := np.random.default_rng(0).random((100, 3, 20, 20))))
    episode = (s3.files(url := s3.publish(tmp_path)) | ep.read_npz()).peek()
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("EPISODEPIPES_CACHE_BYTES", "0")
        assert genrl.add_embeddings(url, encoder, storage_options=s3.options).written
    assert np.array_equal(episode["observation"][50], frames[50])


def test_exporting_keeps_what_is_there(s3, tmp_path):
    url = s3.publish(tmp_path)
    assert len((episodes(3, 4) | ep.write_npz(url, storage_options=s3.options)).run().written) == 2
    with pytest.raises(ep.DataError, match="is there already"):
        (episodes(5) | ep.write_npz(url, storage_options=s3.options)).run()
    report = (episodes(3, 4, 5) | ep.write_npz(url, storage_options=s3.options)).run()
    assert report.written == [f"{url}/2.npz"] and len(loaded(s3, f"{url}/1.npz")["x"]) == 4
    (episodes(5, 5) | ep.write_npz(url, overwrite=True, storage_options=s3.options)).run()
    assert len(loaded(s3, f"{url}/1.npz")["x"]) == 5
