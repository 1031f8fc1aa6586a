from contextlib import closing
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from moorage.sdk.testing import install_plugin
from tests.library.sources import Cdn, Registry


@pytest.fixture(scope="module")
def browser(tools):
    expect.set_options(timeout=45_000)
    flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    flags.append("--host-resolver-rules=MAP proxy.test 127.0.0.1")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tools("chromium"), args=flags)


@pytest.fixture(scope="module")
def registry():
    with closing(Cdn()) as cdn, closing(Registry(cdn)) as server:
        yield server


@pytest.fixture(scope="module")
def witness(tmp_path_factory):
    source = Path(__file__).parents[1].joinpath("witness.py").read_text()
    return install_plugin(tmp_path_factory.mktemp("witness"), "witness", source)


@pytest.fixture(
    params=[pytest.param((1280, 720), marks=pytest.mark.slow), (360, 640)], ids=["desktop", "phone"]
)
def viewport(request):
    return dict(zip(("width", "height"), request.param, strict=True))
