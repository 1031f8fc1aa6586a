"""Pulls in processes that are killed, or whose disk fills."""

import asyncio
import itertools
import multiprocessing
import os
import shutil
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from moorage.plugins.sources.registry.pulling import pull
from moorage.sdk import Config
from moorage.sdk.store import DiskError, Name, StoreReader
from tests.library.samples import write_gguf
from tests.library.sources import sha256

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs signals and resource limits")

_CHANGES = ("os.rename", "os.remove", "os.link", "os.rmdir")


def pull_now(home, reference):
    name = Name.require(reference)
    asyncio.run(
        pull(SimpleNamespace(config=Config(home=str(home))), f"http://{name.host}", name, lambda step: None)
    )


def pull_until_killed(home, reference, moment):
    """Die just before the `moment`th thing that could change the store."""
    moments = itertools.count()

    def on_event(event, arguments):
        is_change = event in _CHANGES or (event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR))
        if is_change and str(home) in str(arguments[0]) and next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)
    pull_now(home, reference)


def pull_onto_a_small_disk(home, reference, limit):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(DiskError, match="Free some space"):
        pull_now(home, reference)


def exit_code_of(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "pytest", "httpcore", "anyio._backends._asyncio"])
    process = context.Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode


def whole_models(home):
    models = StoreReader(home / "models").models()
    assert [model.problems for model in models] == [()] * len(models)
    return {model.name: sha256(Path(model.files[0]).read_bytes()) for model in models}


@pytest.mark.parametrize("stride", [9, pytest.param(1, marks=pytest.mark.slow)])
def test_a_kill_at_any_point_leaves_only_whole_models(machine, registry, small, tmp_path, stride):
    old, new = (write_gguf(tmp_path / "m.gguf", kib=4200, seed=seed).read_bytes() for seed in (3, 4))
    pull_now(machine.home, other := registry.publish("other:latest", ("model", small)))
    pull_now(machine.home, reference := registry.publish("m:latest", ("model", old), ("system", b"old")))
    registry.publish("m:latest", ("model", new), ("system", b"new"))
    before, after = ({other: sha256(small), reference: sha256(data)} for data in (old, new))

    for moment in itertools.count(0, stride):
        home = shutil.copytree(machine.home, tmp_path / f"home-{moment}")
        code = exit_code_of(pull_until_killed, home, reference, moment)
        assert whole_models(home) in (before, after)
        pull_now(home, reference)
        assert whole_models(home) == after
        assert list(home.glob("models/work/*")) == []
        shutil.rmtree(home)
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert moment >= 30


def test_a_disk_that_fills_loses_nothing(machine, registry, cdn, small, weights):
    pull_now(machine.home, other := registry.publish("other:latest", ("model", small)))
    reference = registry.publish("m:latest", ("model", weights))
    assert exit_code_of(pull_onto_a_small_disk, machine.home, reference, 6 * 2**20) == 0
    assert whole_models(machine.home) == {other: sha256(small)}
    pull_now(machine.home, reference)
    assert whole_models(machine.home) == {other: sha256(small), reference: sha256(weights)}
