"""The pages in headless Chromium, over simulated GPUs and weightless models."""

import json
import os
import re
import signal
import threading
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from moorage.sdk import GIB
from moorage.sdk.testing import LiveServer, install_plugin
from moorage.sdk.testing.hollow import write_hollow
from moorage.sdk.testing.random_model import write_random
from moorage.sdk.testing.rig import Card, Rig
from tests.browser.steps import GUEST_KEY, KEY, KEYS, TINY, check, opened, say, turn_to, unlock
from tests.core import talk
from tests.proxy import proxy

HOSTILE = "<img src=x onerror=alert(1)>"
ENDLESS_PROBE = """
const real = fetch;
window.fetch = (url, ...rest) => (url.endsWith("devices") ? new Promise(() => {}) : real(url, ...rest));
"""
MARKDOWN = f"""\
# Knots
A **bowline** is *sound*, but snake_case_name and 2 * 3 * 4 stay as they are. <script>alert(2)</script>

1. Make a loop
   - with `<b>rope</b>`
2. Pull

```html
{HOSTILE}
```

| Knot | Use |
|---|---|
| Cleat | [dock](https://knots.example/a) |

> ![seen](https://knots.example/beacon.png) [run](javascript:alert(3))

See main.py, https://knots.example/Knot_(rope) and [the __list__][1].

    indented

[1]: https://knots.example/all
"""
PAGES = '''
from starlette.responses import JSONResponse
from moorage import sdk

SCRIPT = """
export default async function (page, { ask, element, table }) {
  const rows = await ask("/berths");
  page.append(element("div.card", table({ Berth: (row) => row.berth, Key: (row) => row.key }, rows)));
}
"""

async def berths(request):
    return JSONResponse([{"berth": "<b>North</b>", "key": request.state.caller.key}])

@sdk.hookimpl
def moorage_register_routes():
    return [sdk.Route(path="/berths", handler=berths)]

@sdk.hookimpl
def moorage_register_pages():
    return [sdk.Page(title="Berths", script=SCRIPT), sdk.Page(title="Torn", script="export default (")]
'''
STREAM = """async ([opening, piece, count]) => {
  const { Markdown } = await import("./moorage/dashboard/markdown.js");
  const [realFetch, realTimeout] = [fetch, setTimeout];
  let [sent, parsed, lagged] = [0, null, false];
  window.setTimeout = (resume, delay) => (delay === 100 ? resume() : realTimeout(resume, delay));
  window.fetch = (url, options) => {
    if (url.endsWith("markdown")) {
      sent += JSON.parse(options.body).text.length;
      parsed = Promise.withResolvers();
    }
    return realFetch(url, options);
  };
  const view = new Markdown((change) => (change(), parsed.resolve()));
  for (let number = 0; number < count; number++) {
    view.append((number ? "" : opening) + piece.replace("N", `n${number}`));
    view.showUnparsed();
    lagged ||= !view.node.textContent.includes(`n${number}`);
    await null;
    await parsed.promise;
    await new Promise((resolve) => realTimeout(resolve));
  }
  const [first, blocks] = [view.node.firstChild, view.node.querySelectorAll(":scope > :not(span)").length];
  await view.end();
  const cost = sent / view.text.length;
  return { cost, lagged, blocks: [blocks, view.node.children.length], kept: view.node.contains(first) };
}"""


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("rig"))
    rig.plug(Card(total=24 * GIB), Card(total=24 * GIB, free=20 * GIB), weightless=True)
    rig.add_backend()
    return rig


@pytest.fixture(scope="module")
def plugins(witness):
    return install_plugin(Path(witness["PYTHONPATH"].split(os.pathsep)[0]), "berths", PAGES)


@pytest.fixture(scope="module")
def server(machine, registry, plugins, chat_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    config = f"""
[server]
spare_child = false
{KEYS}
pull_hosts = ["{registry.host}"]
{machine.config}
[defaults]
threads = 1
[models.{json.dumps(HOSTILE)}]
source = "{chat_model}"
context = 2048
preload = true
[models.large]
source = "{write_hollow(home / "large.gguf", "qwen2-32b")}"
"""
    with LiveServer(config, home, machine.environment | plugins | {"USE_GPU": "1"}) as live:
        live.wait_for("model_loaded")
        yield live


@pytest.fixture
def page(browser, server):
    with opened(browser, server.url) as page:
        unlock(page, KEY)
        yield page


def test_other_clients_get_the_plain_root(server):
    assert "<html" not in server.http.get("/").text
    assert "<html" in server.http.get("/", headers={"Accept": "text/html,*/*"}).text


def test_the_machine_is_shown_by_the_servers_clock_in_both_schemes(page):
    page.clock.set_system_time("2001-01-01")
    expect(page.locator("#health")).to_have_text("healthy")
    expect(page.locator("#loaded")).to_contain_text(HOSTILE)
    expect(page.locator("#loaded")).to_contain_text("31/31 layers on GPUs")
    card = page.locator("#devices li", has_text=HOSTILE).filter(has_text="cuda:")
    expect(card).to_contain_text("free of")
    expect(page.locator("#loaded [data-label=Stays]")).to_have_text(re.compile(r"^\d min$"))
    for part in ("weights", "kv", "compute"):
        expect(card.locator(f".bar .{part}")).to_have_count(1)
    assert page.locator("main img").count() == 0
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2


def test_a_reply_is_markdown_whose_html_stays_text(page):
    page.set_viewport_size({"width": 360, "height": 740})
    turn_to(page, "Chat")
    page.get_by_label("Chat with").select_option("witness")
    reply = say(page, f"say {MARKDOWN}")
    expect(reply.locator(".facts")).to_contain_text(
        "5 tokens at 20.0 tokens/s · 30 of 40 prompt tokens cached"
    )
    expect(reply).not_to_have_attribute("aria-busy", "true")
    for selector, texts in {
        "h3": ["Knots"],
        "strong": ["bowline", "list"],
        "em": ["sound"],
        "ol > li > ul code": ["<b>rope</b>"],
        "pre": [HOSTILE, "indented"],
        "td": ["Cleat", "dock"],
        "a": ["dock", "seen", "https://knots.example/Knot_(rope)", "the list"],
        "img, script, b": [],
    }.items():
        assert reply.locator(selector).all_text_contents() == texts
    expect(reply).to_contain_text("snake_case_name and 2 * 3 * 4 stay as they are. <script>alert(2)</script>")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


@pytest.mark.parametrize(
    ("opening", "piece", "blocks", "cost"),
    [("", "**N** is a knot.\n\n", 150, 6), ("", "    N = 1\n", 1, 35), ("```py\n", "N = 1\n", 1, 1.1)],
)
@pytest.mark.slow
def test_a_long_reply_shows_each_piece_at_once_and_is_parsed_at_linear_cost(
    page, opening, piece, blocks, cost
):
    """Parsing the whole text after each piece would cost 75 times its length."""
    streamed = page.evaluate(STREAM, [opening, piece, 150])
    assert streamed["cost"] < cost and not streamed["lagged"]
    assert streamed["blocks"] == [blocks, blocks]
    assert streamed["kept"] or blocks == 1


@pytest.mark.parametrize("text", ["*" * 3000 + "a" + "*" * 3000, "a" * 250_001], ids=["deep", "long"])
def test_markdown_that_is_too_deep_or_too_long_is_refused(server, text):
    response = server.http.post(
        "/moorage/dashboard/markdown", json={"text": text}, headers={"x-api-key": KEY}
    )
    assert response.status_code == 400


def test_a_reply_stays_readable_when_it_cannot_be_parsed(page):
    page.route("**/markdown", lambda route: route.abort())
    turn_to(page, "Chat")
    page.get_by_label("Chat with").select_option("witness")
    reply = say(page, f"say **Knots** {HOSTILE}")
    expect(reply).not_to_have_attribute("aria-busy", "true")
    expect(reply.locator(".markdown").last).to_have_text(f"**Knots** {HOSTILE}")


def test_a_plugins_page_shares_the_key_and_the_style_and_a_broken_one_harms_no_other(browser, server):
    assert server.http.get("/berths", headers={"x-api-key": "guess"}).status_code == 401
    with opened(browser, server.url) as page:
        unlock(page, GUEST_KEY)
        turn_to(page, "Torn")
        expect(page.get_by_role("alert")).to_contain_text("This page failed: ")
        turn_to(page, "Berths")
        page.reload()
        expect(page.get_by_role("cell")).to_have_text(["<b>North</b>", "guest"])
        expect(page.locator("[data-page=berths-1] .card")).to_have_css("border-radius", "8px")
        expect(page.locator("nav [aria-current]")).to_have_text("Berths")
        expect(page.locator("#health")).to_have_text("healthy")


def test_a_chat_thinks_sees_warns_and_stops(page, server, tmp_path):
    Image.new("RGB", (8, 8)).save(tmp_path / "pic.png")
    turn_to(page, "Chat")
    page.get_by_label("Chat with").select_option("witness")
    expect(say(page, "think").locator(".thinking")).to_contain_text("Let me see.")
    expect(page.locator("#send")).to_be_visible()
    expect(say(page, "endless")).to_contain_text("on on")
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".reply .facts").last).to_contain_text("stopped")
    expect(say(page, "muse").locator(".thinking")).to_contain_text("hm hm")
    page.locator("h1").click()
    page.keyboard.press("Escape")
    expect(page.get_by_label("Message")).to_have_value("muse")
    page.locator("#images").set_input_files(tmp_path / "pic.png")
    expect(page.locator("#attachments img")).to_be_visible()
    page.get_by_text("Options").click()
    page.locator("#chat-think").select_option("off")
    reply = say(page, "warn")
    expect(reply).to_contain_text("user='think' user='endless' user+image='warn' nothink")
    expect(reply.locator(".warn")).to_have_text("Warning: <b>Mind</b> the gap.")
    expect(page.locator("#running")).to_have_text("0")


def test_a_verdict_names_its_question_and_goes_with_it(page):
    page.set_viewport_size({"width": 360, "height": 740})
    turn_to(page, "Models")
    plan = check(page, "large")
    expect(plan).to_contain_text("large fits at a context of 8,192")
    page.get_by_role("slider", name="Context").press("End")
    expect(plan).to_contain_text("at a context of 131,072")
    expect(plan).to_contain_text("kv_cache =")
    expect(plan).to_contain_text("other programs hold 4.0 GiB")
    expect(plan).to_contain_text("loaded models hold")
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.get_by_label("Model", exact=True).fill("larg")
    expect(plan).to_be_empty()
    expect(check(page, "larg")).to_contain_text('Did you mean "large"?')
    expect(plan).not_to_contain_text("pull_hosts")


def test_a_model_is_planned_pulled_loaded_and_unloaded(page, registry, tmp_path):
    write_random(tmp_path / "tiny.gguf", TINY)
    name = registry.publish("tiny:latest", ("model", (tmp_path / "tiny.gguf").read_bytes()))
    release = threading.Event()
    turn_to(page, "Models")
    expect(check(page, name)).to_contain_text(" fits at ")
    registry.cdn.fault = lambda _, reply: release.wait(60) and reply
    page.get_by_role("button", name="Pull ").click()
    expect(page.locator("#pulls progress")).to_be_visible()
    release.set()
    expect(page.locator("#pulls")).to_contain_text("Pulled.")
    state = page.locator("#catalog tr", has_text=name).locator("[data-label=State]")
    page.get_by_role("button", name=f"Load {name}", exact=True).click()
    expect(state).to_contain_text("on cuda:")
    page.get_by_role("button", name=f"Unload {name}").click()
    expect(state).to_have_text("not loaded")


def test_a_wrong_key_is_called_so_and_a_guest_gets_no_buttons(browser, server):
    with opened(browser, server.url) as page:
        for wrong in ("“ключ”", "guess"):
            unlock(page, wrong)
            expect(page.locator("#key-form")).to_be_visible()
            expect(page.locator("#trouble")).to_contain_text("Wrong key")
            expect(page.get_by_label("API key")).to_have_value("")
        unlock(page, GUEST_KEY)
        turn_to(page, "Models")
        expect(page.locator("#catalog")).to_contain_text("need an admin key")
        assert page.locator("#catalog button").count() == 0


def test_behind_a_proxy_it_works_or_says_what_to_set(browser, server):
    with proxy(server.url, "/llm") as port:
        with opened(browser, f"http://proxy.test:{port}/llm/") as page:
            expect(page.locator("#trouble")).to_contain_text(f'origins = ["http://proxy.test:{port}"]')
        with opened(browser, f"http://127.0.0.1:{port}/llm/") as page:
            unlock(page, KEY)
            expect(page.locator("#health")).to_have_text("healthy")
            turn_to(page, "Berths")
            expect(page.get_by_role("cell", name="North")).to_be_visible()


def test_each_part_shows_when_it_can(browser, serve, witness):
    server = serve(talk.LEAN + talk.TOY_ONLY.replace('"llama"', '"llama", "library"'), witness)
    with opened(browser, server.url) as page:
        page.add_init_script(ENDLESS_PROBE)
        page.reload()
        expect(page.locator("#devices")).to_contain_text("reading free memory")
        turn_to(page, "Models")
        expect(page.locator("#catalog")).to_contain_text("witness")


@pytest.mark.slow
def test_a_hung_server_or_a_broken_backend_leaves_nothing_looking_current(page, server, machine):
    turn_to(page, "Models")
    expect(check(page, "large")).to_contain_text("large fits")
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#health")).to_have_text("unreachable")
        expect(page.locator("main")).to_have_class("stale")
        expect(page.locator("#plan")).to_contain_text("The server was lost")
        machine.add_backend(damage="empty")
    finally:
        server.process.send_signal(signal.SIGCONT)
    turn_to(page, "Machine")
    expect(page.locator("#health")).to_have_text("degraded")
    assert page.locator("#devices .bad").first.text_content() == "unused: backend_incomplete"
    expect(page.locator("#problems li").first).to_contain_text("Fault: backend_incomplete")
    expect(page.locator("#problems li").first).to_contain_text("moorage backend install cuda")
    expect(page.locator("#problems li").last).to_contain_text("Notice: ")
