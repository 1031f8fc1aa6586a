"""`moorage_prepare_model`, and what an engine has to say of its load."""

import httpx
import pytest

from moorage.sdk.testing import LiveServer, install_plugin, wait_until
from tests.core import talk

PREPARER = """
import asyncio
from pathlib import Path
from msgspec import structs
from moorage.sdk import Progress, hookimpl

@hookimpl
def moorage_prepare_model(model, report, folder):
    source = Path(model.files[0])

    async def prepare():
        if folder is None:
            report(Progress(status="mending"))
            source.with_name("begun").touch()
            while not source.with_name("go").exists():
                await asyncio.sleep(0.02)
        target = Path(folder or source.parent, "mended.toy")
        target.write_text('{"doubts": ["It was mended."]}')
        return structs.replace(model, files=(str(target),))

    return prepare()
"""


@pytest.fixture
def server(toy, tmp_path):
    install_plugin(toy.folder, "preparer", PREPARER)
    with LiveServer(talk.LEAN + talk.TOY_ONLY + toy.model("raw"), tmp_path, toy.env) as server:
        yield server


def test_a_plan_needs_only_a_stand_in_and_run_shows_the_work(server, toy):
    assert server.http.post("/moorage/plan", json={"model": "raw"}).json()["fits"]
    assert not (toy.folder / "begun").exists()
    (toy.folder / "go").touch()
    assert server.cli("run", "raw", "hi").stderr.startswith("mending\n")
    for _ in range(2):
        assert talk.until(talk.chat(server, "raw", "hi"), "warning")["message"] == "It was mended."


def test_the_work_outlives_its_request(server, toy):
    with server.http.stream("POST", "/moorage/prepare", json={"model": "raw"}):
        wait_until((toy.folder / "begun").exists)
    with pytest.raises(httpx.ReadTimeout):
        server.http.post("/api/generate", json={"model": "raw", "stream": False}, timeout=0.2)
    talk.wait_for_requests(server, 0)
    (toy.folder / "go").touch()
    assert wait_until((toy.folder / "mended.toy").exists, 30)
