"""The worker's cache of weights. Writing a file into the staging folder is what ggml's server does."""

import os
import shutil

import pytest

from moorage.plugins.llama.backends.rpc.worker.cache import StagingFolder, WeightCache


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path, limit=10)


def send(staging, content_hash, written, announced=None):
    staging.asked_for(content_hash)
    staging.sending(announced or len(written))
    (staging.folder / f"{content_hash:016x}").write_bytes(written)


def look_up(cache, content_hash):
    staging = StagingFolder(cache)
    staging.asked_for(content_hash)
    found = [file.read_bytes() for file in staging.folder.iterdir()]
    staging.settle()
    assert list(staging.folder.iterdir()) == []
    return found


def test_one_childs_weights_reach_another_only_once_they_are_whole(cache):
    staging = StagingFolder(cache)
    send(staging, 1, b"abcd")
    assert look_up(cache, 1) == []
    staging.settle()
    assert look_up(cache, 1) == [b"abcd"]


def test_a_file_cut_short_by_a_full_disk_is_never_served(cache):
    staging = StagingFolder(cache)
    send(staging, 1, b"ab", announced=4)
    staging.settle()
    assert look_up(cache, 1) == list(staging.folder.iterdir()) == []


def test_a_tensor_that_is_asked_for_twice_running_is_kept(cache):
    staging = StagingFolder(cache)
    send(staging, 1, b"abcd")
    staging.asked_for(1)
    staging.sending(3)  # some small tensor, which is not cached
    staging.settle()
    assert look_up(cache, 1) == [b"abcd"]


def test_beyond_the_limit_the_least_recently_used_goes(cache):
    staging = StagingFolder(cache)
    for content_hash in (1, 2):
        send(staging, content_hash, b"abcd")
        staging.settle()
        os.utime(cache.folder / f"{content_hash:016x}", (content_hash, content_hash))
    look_up(cache, 1)
    send(staging, 3, b"efgh")
    staging.settle()
    assert [look_up(cache, content_hash) for content_hash in (1, 2, 3)] == [[b"abcd"], [], [b"efgh"]]


def test_a_full_cache_frees_a_margin_so_that_it_is_not_measured_for_every_file(tmp_path):
    cache = WeightCache(tmp_path, limit=64)
    staging = StagingFolder(cache)
    counts = []
    for content_hash in range(70):
        send(staging, content_hash, b"a")
        staging.settle()
        counts.append(len(list(cache.folder.glob("[0-9a-f]*"))))
    assert counts[63:] == [64, 60, 61, 62, 63, 64, 60]


def test_a_killed_workers_staging_folder_is_cleared_but_not_one_in_use_however_old(cache, tmp_path):
    (cache.folder / ".tray-abandoned").mkdir()
    (cache.folder / ".tray-abandoned.lock").touch()
    in_use = StagingFolder(cache)
    os.utime(in_use.folder, (0, 0))
    WeightCache(tmp_path, limit=10)
    assert in_use.folder.is_dir()
    in_use.remove()
    assert list(cache.folder.iterdir()) == []


def test_the_cache_may_be_deleted_under_a_running_worker(cache):
    shutil.rmtree(cache.folder)
    staging = StagingFolder(cache)
    send(staging, 1, b"abcd")
    staging.settle()
    assert look_up(cache, 1) == [b"abcd"]


def test_a_child_goes_without_a_cache_that_cannot_be_written(cache):
    cache.folder.rmdir()
    cache.folder.touch()
    staging = StagingFolder(cache)
    staging.asked_for(1)
    staging.sending(4)
    assert not staging.enabled
    assert not staging.unsettled
    staging.remove()
