"""The worker's cache of weights. Writing a file into the tray is what ggml's server does."""

import os
import shutil

import pytest

from moorage.plugins.llama.backends.rpc.worker.cache import Tray, WeightCache


@pytest.fixture
def cache(tmp_path):
    return WeightCache(tmp_path, limit=10)


def send(tray, content_hash, written, announced=None):
    tray.asked_for(content_hash)
    tray.sending(announced or len(written))
    (tray.folder / f"{content_hash:016x}").write_bytes(written)


def look_up(cache, content_hash):
    tray = Tray(cache)
    tray.asked_for(content_hash)
    found = [file.read_bytes() for file in tray.folder.iterdir()]
    tray.settle()
    assert list(tray.folder.iterdir()) == []
    return found


def test_one_childs_weights_reach_another_only_once_they_are_whole(cache):
    tray = Tray(cache)
    send(tray, 1, b"abcd")
    assert look_up(cache, 1) == []
    tray.settle()
    assert look_up(cache, 1) == [b"abcd"]


def test_a_file_cut_short_by_a_full_disk_is_never_served(cache):
    tray = Tray(cache)
    send(tray, 1, b"ab", announced=4)
    tray.settle()
    assert look_up(cache, 1) == list(tray.folder.iterdir()) == []


def test_a_tensor_that_is_asked_for_twice_running_is_kept(cache):
    tray = Tray(cache)
    send(tray, 1, b"abcd")
    tray.asked_for(1)
    tray.sending(3)  # some small tensor, which is not cached
    tray.settle()
    assert look_up(cache, 1) == [b"abcd"]


def test_beyond_the_limit_the_least_recently_used_goes(cache):
    tray = Tray(cache)
    for content_hash in (1, 2):
        send(tray, content_hash, b"abcd")
        tray.settle()
        os.utime(cache.folder / f"{content_hash:016x}", (content_hash, content_hash))
    look_up(cache, 1)
    send(tray, 3, b"efgh")
    tray.settle()
    assert [look_up(cache, content_hash) for content_hash in (1, 2, 3)] == [[b"abcd"], [], [b"efgh"]]


def test_a_full_cache_frees_a_margin_so_that_it_is_not_measured_for_every_file(tmp_path):
    cache = WeightCache(tmp_path, limit=64)
    tray = Tray(cache)
    counts = []
    for content_hash in range(70):
        send(tray, content_hash, b"a")
        tray.settle()
        counts.append(len(list(cache.folder.glob("[0-9a-f]*"))))
    assert counts[63:] == [64, 60, 61, 62, 63, 64, 60]


def test_a_tray_left_by_a_killed_worker_is_cleared_but_not_one_in_use_however_old(cache, tmp_path):
    (cache.folder / ".tray-abandoned").mkdir()
    (cache.folder / ".tray-abandoned.lock").touch()
    in_use = Tray(cache)
    os.utime(in_use.folder, (0, 0))
    WeightCache(tmp_path, limit=10)
    assert in_use.folder.is_dir()
    in_use.remove()
    assert list(cache.folder.iterdir()) == []


def test_the_cache_may_be_deleted_under_a_running_worker(cache):
    shutil.rmtree(cache.folder)
    tray = Tray(cache)
    send(tray, 1, b"abcd")
    tray.settle()
    assert look_up(cache, 1) == [b"abcd"]


def test_a_child_goes_without_a_cache_that_cannot_be_written(cache):
    cache.folder.rmdir()
    cache.folder.touch()
    tray = Tray(cache)
    tray.asked_for(1)
    tray.sending(4)
    assert not tray.enabled
    assert not tray.unsettled
    tray.remove()
