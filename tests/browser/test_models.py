"""The pages at both widths, over the real engine: verdicts, loads, pulls and a chat that overflows."""

import signal
import threading
from contextlib import closing, contextmanager

import pytest
from playwright.sync_api import expect

from moorage.sdk import GIB
from moorage.sdk.testing import LiveServer
from moorage.sdk.testing.hollow import write_hollow
from moorage.sdk.testing.random_model import write_random
from moorage.sdk.testing.rig import Card, Rig
from tests.browser.steps import KEY, KEYS, TINY, button, check, expect_in_view, opened, say, turn_to, unlock
from tests.core import talk
from tests.library.sources import Hub, Reply
from tests.proxy import nginx

pytestmark = pytest.mark.slow

CARD = Card(total=24 * GIB)
MINUTES_LATER = "{ let now = performance.now.bind(performance); performance.now = () => now() + 2e5; 0 }"
PLAIN_PROXY = "location /llm/ {{ proxy_pass {}/; proxy_set_header Host $http_host; }}"


@pytest.fixture(scope="module")
def machine(tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("rig"))
    rig.plug(CARD, weightless=True)
    rig.add_backend()
    return rig


@pytest.fixture(scope="module")
def hub(registry):
    with closing(Hub(registry.cdn)) as server:
        yield server


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny.gguf"
    write_random(path, TINY)
    return path


@pytest.fixture(scope="module")
def server(machine, registry, hub, tiny, chat_model, embedding_model, tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "torn.gguf").write_bytes(tiny.read_bytes()[:100])
    large = write_hollow(home / "large.gguf", "llama-8b")
    rows = "".join(f'[models.row{number}]\nsource = "{tiny}"\n' for number in range(8))
    config = f"""{talk.LEAN}{KEYS}
pull_hosts = ["{registry.host}", "hf.co"]
{machine.config}
[defaults]
threads = 1
{rows}
[models.large]
source = "{large}"
placement = "gpu"
aliases = ["big"]
[models.wide]
source = "{write_hollow(home / "wide.gguf", "qwen2-32b")}"
placement = "gpu"
context = "128k"
[models.short]
source = "{chat_model}"
placement = "cpu"
context = 256
options = {{ num_predict = 8 }}
[models.embedder]
source = "{embedding_model}"
aliases = ["minilm"]
[models.torn]
source = "{home / "torn.gguf"}"
"""
    with LiveServer(config, home, machine.environment | {"HF_ENDPOINT": hub.url}) as live:
        yield live


@pytest.fixture
def page(browser, server, viewport):
    with opened(browser, server.url, viewport=viewport) as page:
        unlock(page, KEY)
        turn_to(page, "Models")
        expect(page.locator("#catalog")).to_contain_text("row7")
        yield page


@pytest.fixture
def remote(registry, tiny, request):
    """The name of a model that no other test has pulled any of."""
    tag = request.node.name[-40:].replace("[", "-").strip("]_")
    return registry.publish(f"tiny:{tag}", ("model", tiny.read_bytes() + tag.encode()))


@contextmanager
def stalled(registry):
    release = threading.Event()
    registry.cdn.fault = lambda _, reply: release.wait(120) and reply
    try:
        yield
    finally:
        release.set()


def test_a_verdict_is_for_the_model_as_configured(page):
    verdict = page.locator("#plan .title").first
    check(page, "wide")
    expect_in_view(verdict, "wide does not fit at a context of 131,072")
    page.get_by_role("slider", name="Context").fill("2048")
    expect_in_view(verdict, "wide fits at a context of 2,048")
    expect(page.locator("#plan")).to_contain_text("This supposes context = 2048 in the model's table")
    plan = check(page, "embedder")
    expect_in_view(verdict, "embedder fits at a context of 512")
    expect(plan).not_to_contain_text("context =")
    expect(plan).not_to_contain_text("replies")
    expect(page.get_by_role("slider", name="Context")).to_have_attribute("max", "512")
    page.get_by_label("Model", exact=True).fill("minilm")
    page.get_by_role("slider", name="Context").fill("8192")
    expect(plan).to_contain_text("reads at most 512 tokens, so a larger context has no effect")


def test_a_verdict_follows_the_cards_and_then_lapses(page, machine):
    plan = check(page, "large")
    expect(plan).to_contain_text("large fits")
    machine.plug(Card(total=CARD.total, free=2 * GIB), weightless=True)
    try:
        expect_in_view(plan.locator(".title").first, "large does not fit")
    finally:
        machine.plug(CARD, weightless=True)
    expect(plan).to_contain_text("large fits")
    page.evaluate(MINUTES_LATER)
    expect_in_view(plan, "Check again.")


def test_load_keeps_the_focus_on_its_row_and_reports_there(page):
    row = page.locator("#catalog tr", has_text="row6")
    button(row, "Load row6").press("Enter")
    expect(button(row, "Unload row6")).to_be_focused()
    expect_in_view(button(row, "Unload row6"))
    page.keyboard.press("Enter")
    expect(button(row, "Load row6")).to_be_focused()
    button(page, "Load wide").click()
    row = page.locator("#catalog tr", has_text="wide")
    expect_in_view(row.get_by_role("alert"), "Could not load wide.")
    expect(button(row, "Load wide")).to_be_focused()


def test_a_chat_that_overflows_says_so_in_view_and_its_model_shows_its_kernels(page):
    turn_to(page, "Chat")
    page.get_by_label("Chat with").select_option("short")
    for _ in range(3):
        reply = say(page, "The tide is high. " * 20)
        expect(reply.locator(".facts")).to_contain_text("cached")
    expect_in_view(reply.locator(".warn"), "oldest")
    expect_in_view(say(page, "The tide is low.\n" * 100).get_by_role("alert"), "256")
    turn_to(page, "Machine")
    row = page.locator("#loaded tr", has_text="short")
    row.scroll_into_view_if_needed()
    expect_in_view(row, "CPU kernels (")


def test_a_hung_server_is_reported_in_view_under_a_long_list(page, server):
    button(page, "Load wide").scroll_into_view_if_needed()
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect_in_view(page.locator("#trouble"), "The server does not answer")
    finally:
        server.process.send_signal(signal.SIGCONT)


def test_pull_is_offered_only_for_what_a_pull_can_bring(page, hub):
    unplannable = hub.publish(
        "crew/odd",
        {
            "config.json": b'{"architectures": ["Odd"]}',
            "model.safetensors": (2).to_bytes(8, "little") + b"{}",
        },
    )
    offer = page.locator("#offer button")
    for name, answer, offers in [
        ("big", "big fits", 0),
        ("torn", "torn.gguf", 0),
        (unplannable, "Pull it", 1),
    ]:
        expect(check(page, name)).to_contain_text(answer)
        expect(offer).to_have_count(offers)
        expect_in_view(page.locator("#plan > *").first)


def test_a_pull_outlasts_a_reload_and_is_not_offered_twice(page, registry, remote):
    card = page.locator("#pulls li", has_text=remote)
    expect(check(page, remote)).to_contain_text(" fits at ")
    with stalled(registry):
        button(page, f"Pull {remote}").dblclick()
        expect_in_view(card.locator("progress"))
        page.reload()
        expect(button(card, "Cancel")).to_be_visible()
        registry.cdn.fault = lambda _, reply: reply  # the pull's own request is still held
        expect(check(page, remote)).to_contain_text(" fits at ")
        expect(page.locator("#offer")).to_be_empty()
    expect_in_view(card, "Pulled.")
    expect(page.locator("#catalog")).to_contain_text(remote)
    button(card, "Dismiss").click()
    expect(card).to_have_count(0)


def test_a_pull_that_is_cancelled_or_fails_can_be_retried(page, registry, remote):
    card = page.locator("#pulls li", has_text=remote)
    expect(check(page, remote)).to_contain_text(" fits at ")
    with stalled(registry):
        button(page, f"Pull {remote}").click()
        button(card, "Cancel").dblclick()
        expect_in_view(card, "Cancelled.")
    registry.cdn.fault = lambda *_: Reply(404)
    button(card, "Retry").click()
    expect_in_view(card.locator(".bad"), "404")
    registry.cdn.fault = lambda _, reply: reply
    button(card, "Retry").click()
    expect_in_view(card, "Pulled.")
    button(card, "Dismiss").click()
    expect(card).to_have_count(0)


def test_a_pull_whose_server_is_killed_behind_nginx_is_no_success(
    browser, viewport, serve, registry, remote, tools, tmp_path
):
    config = f'{talk.LEAN}pull_hosts = ["{registry.host}"]\n{talk.TOY_ONLY}'
    first = serve(config)
    with (
        nginx(tools("nginx"), PLAIN_PROXY.format(first.url), tmp_path) as port,
        opened(browser, f"http://127.0.0.1:{port}/llm/", viewport=viewport) as page,
    ):
        card = page.locator("#pulls li")
        turn_to(page, "Models")
        with stalled(registry):
            first.http.post("/moorage/pulls", json={"model": remote}).raise_for_status()
            expect(card.locator("progress")).to_be_visible()
            first.process.kill()
            expect_in_view(page.locator("#trouble"), "The server does not answer")
            expect(card).to_contain_text("this pull may have ended")
        second = serve(config)
        page.route("**/moorage/pulls", lambda route: route.fulfill(response=forward(route, second)))
        page.route("**/moorage/status", lambda route: route.fulfill(response=forward(route, second)))
        expect_in_view(card, "The server no longer knows of this pull")
        button(card, "Retry").click()
        expect_in_view(card, "Pulled.")
        page.unroute_all(behavior="ignoreErrors")


def forward(route, server):
    """A restarted server has another port here, which nginx does not know."""
    url = server.url + route.request.url.partition("/llm")[2]
    return route.fetch(url=url, headers={"content-type": "application/json"})
