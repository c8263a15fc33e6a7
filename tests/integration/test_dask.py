import os
import signal

import numpy as np
import pytest

import episodepipes as ep
from episodepipes.recipes import genrl
from episodepipes.testing.made_research import write_genrl
from support import plain

pytestmark = [pytest.mark.integration, pytest.mark.timeout(300)]


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    from distributed import Client, LocalCluster

    folder = tmp_path_factory.mktemp("dask")
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": None}
    loopback["scheduler_kwargs"] = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    workers = {"n_workers": 2, "threads_per_worker": 1, "worker_dashboard_address": "127.0.0.1:0"}
    environment = {"EPISODEPIPES_CACHE": str(folder / "cache")}
    with (
        LocalCluster(**loopback, **workers, env=environment, local_directory=folder) as cluster,
        Client(cluster) as made,
    ):
        yield made


def dying_once(marker, function):
    """`function`, whose third call in some worker kills that worker."""
    calls, consumer = [], os.getpid()

    def call(values):
        assert os.getpid() != consumer
        calls.append(1)
        if len(calls) == 3 and not os.path.exists(marker):
            open(marker, "x").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return function(values)

    return call


def test_decoding_on_a_cluster_gives_the_same_batches_though_a_worker_dies(client, s3, tmp_path, cache_folder):
    write_genrl(tmp_path / "data", [40] * 6)

    def batches(files, transform, **options):
        fields = {"frames": ep.Field("observation", 1), "reward": ep.Field("reward", transform=transform)}
        return files | ep.read_npz() | ep.segment(5) | ep.shuffle() | ep.batch(2) | ep.collate(fields, **options)

    local = batches(ep.list_files(tmp_path / "data"), np.negative)
    fatal = dying_once(str(tmp_path / "died"), np.negative)
    distant = batches(s3.files(s3.publish(tmp_path / "data")), fatal, executor=client.get_executor(), workers=2)
    for _ in range(2):
        assert plain(distant) == plain(local)
    assert (tmp_path / "died").exists()


@pytest.mark.parametrize("place", ["disk", "s3"])
def test_the_embedding_job_finishes_on_a_cluster_though_a_worker_dies(client, s3, tmp_path, place):
    write_genrl(tmp_path / "data", [10] * 8)
    url = s3.publish(tmp_path / "data") if place == "s3" else tmp_path / "data"
    weights = np.random.default_rng(0).random((3, 100_000))  # large enough not to be sent with every file
    encoder = dying_once(str(tmp_path / "died"), lambda frames: frames[:, :, 0, 0] @ weights[:, :4])
    client.wait_for_workers(2)
    report = genrl.add_embeddings(url, encoder, executor=client.get_executor(), storage_options=s3.options)
    assert len(report.written) + len(report.skipped) == 8 and (tmp_path / "died").exists()
    for episode in s3.files(url) | ep.read_npz():  # nothing else is left there
        assert np.array_equal(episode["clip_video"][:], episode["observation"][:][:, :, 0, 0] @ weights[:, :4])
