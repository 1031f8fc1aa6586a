"""The dashboard in headless Chromium, over simulated GPUs and weightless models."""

import json

import pytest
from playwright.sync_api import expect, sync_playwright

from moorage.sdk import GIB
from moorage.sdk.testing import LiveServer
from moorage.sdk.testing.hollow import write_hollow
from moorage.sdk.testing.rig import Card, Rig

HOSTILE = "<img src=x onerror=alert(1)>"
KEY = "dashboard-key"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("rig"))
    rig.plug(Card(total=24 * GIB), Card(total=24 * GIB), weightless=True)
    rig.add_backend()
    return rig


@pytest.fixture(scope="module")
def server(machine, chat_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    config = f"""
[server]
spare_child = false
api_keys = ["{KEY}"]
{machine.config}
[models.{json.dumps(HOSTILE)}]
source = "{chat_model}"
context = 2048
preload = true
[models.large]
source = "{write_hollow(home / "large.gguf", "qwen2-32b")}"
"""
    with LiveServer(config, home, machine.environment | {"USE_GPU": "1"}) as live:
        live.wait_for("model_loaded")
        yield live


@pytest.fixture(scope="module")
def browser(tools):
    expect.set_options(timeout=60_000)
    quiet = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-sync",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tools("chromium"), args=quiet)


@pytest.fixture
def page(browser, server):
    page, troubles = browser.new_page(), []
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("dialog", lambda dialog: troubles.append(dialog.message))
    page.on("request", lambda request: request.url.startswith(server.url) or troubles.append(request.url))
    page.goto(server.url)
    page.get_by_label("API key").fill(KEY)
    page.keyboard.press("Enter")
    yield page
    page.close()
    assert troubles == []


def test_other_clients_get_the_plain_root(server):
    assert "<html" not in server.http.get("/").text
    assert "<html" in server.http.get("/", headers={"Accept": "text/html,*/*"}).text


def test_a_name_that_holds_html_stays_text(page):
    expect(page.get_by_role("status").first).to_have_text("healthy")
    expect(page.locator("#models")).to_contain_text(HOSTILE)
    expect(page.locator("#models")).to_contain_text("31/31 layers on GPUs")
    card = page.locator("#devices li", has_text=HOSTILE).filter(has_text="cuda:")
    for part in ("weights", "kv", "compute"):
        expect(card.locator(f".bar .{part}")).to_have_count(1)
    assert page.locator("main img").count() == 0


def test_will_it_fit_works_by_keyboard_on_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    page.get_by_label("Model", exact=True).fill("large")
    page.keyboard.press("Enter")
    expect(page.locator("#plan")).to_contain_text("65/65 layers on GPUs")
    page.keyboard.press("Tab")
    page.keyboard.press("End")
    expect(page.locator("#fit-tokens")).to_have_text("131,072 tokens")
    expect(page.locator("#plan")).to_contain_text("kv_cache =")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_it_follows_the_colour_scheme(page):
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_fault_appears_with_its_remedy(page, server, machine):
    expect(page.locator("#health")).to_have_text("healthy")
    machine.add_backend(damage="empty")
    server.http.get("/moorage/devices", headers={"x-api-key": KEY})
    expect(page.locator("#health")).to_have_text("degraded")
    expect(page.locator("#problems")).to_contain_text("backend_incomplete")
    expect(page.locator("#problems")).to_contain_text("moorage backend build cuda")
    expect(page.locator("#problems li").first).to_contain_class("fault")
    expect(page.locator("#problems li").last).to_contain_class("notice")
    page.reload()  # which reads the devices again
    expect(page.locator("#devices .bad").first).to_have_text("unused: backend_incomplete")
