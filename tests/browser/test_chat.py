"""The Chat page at both widths: what must be read is in view, and what was typed is never lost."""

import base64
import io
import signal

import pytest
from PIL import Image
from playwright.sync_api import expect

from moorage.sdk.testing import LiveServer
from tests.browser.steps import (
    GUEST_KEY,
    KEY,
    KEYS,
    button,
    expect_in_view,
    is_in_view,
    opened,
    say,
    turn_to,
    unlock,
)
from tests.core import talk

SIX_LINES = "fail\n" + "\n".join(f"line {number}" for number in range(2, 7))
LONG = "say " + "\n\n".join(f"Paragraph {number}." for number in range(40))
CARRY = """(node, [kind, name, type, data]) => {
  const carried = new DataTransfer();
  carried.items.add(new File([Uint8Array.from(atob(data), (each) => each.charCodeAt())], name, { type }));
  const init = { bubbles: true, cancelable: true, clipboardData: carried, dataTransfer: carried };
  return !node.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, init));
}"""
STORED = """() => new Promise((resolve) => {
  indexedDB.open("moorage-chat").onsuccess = ({ target: { result: database } }) => {
    const all = database.transaction("records").objectStore("records").getAll();
    all.onsuccess = () => (database.close(), resolve([database.version, JSON.stringify(all.result)]));
  };
})"""
UPGRADE = """() => new Promise((resolve) => {
  indexedDB.open("moorage-chat", 2).onsuccess = ({ target }) => resolve(target.result.close());
})"""


@pytest.fixture(scope="module")
def server(witness, tmp_path_factory):
    config = f'{talk.LEAN}{KEYS}hosts = ["proxy.test"]\n{talk.TOY_ONLY}'
    with LiveServer(config, tmp_path_factory.mktemp("home"), witness) as live:
        yield live


@pytest.fixture
def page(browser, server, viewport):
    with opened(browser, server.url, viewport=viewport) as page:
        enter(page, KEY)
        yield page


def enter(page, key):
    unlock(page, key)
    turn_to(page, "Chat")
    page.get_by_label("Chat with").select_option("witness")


def answered(page, text):
    reply = say(page, text)
    expect(reply.locator("footer button").first).to_be_visible()
    expect(reply).not_to_have_attribute("aria-busy", "true")
    return reply


def carry_image(page, kind):
    """Whether the page kept the browser from acting on the event."""
    file = io.BytesIO()
    Image.new("RGB", (80, 60), "teal").save(file, "PNG")
    image = [kind, "pic.png", "image/png", base64.b64encode(file.getvalue()).decode()]
    return page.locator("#message" if kind == "paste" else "nav").evaluate(CARRY, image)


def test_an_error_and_a_warning_are_in_view_under_a_long_chat(page):
    answered(page, LONG)
    reply = say(page, SIX_LINES)
    expect(page.get_by_label("Message")).to_have_value(SIX_LINES)
    expect_in_view(reply.get_by_role("alert"), "It was told to fail. Tell it otherwise.")
    expect_in_view(button(reply, "Retry"))
    expect_in_view(answered(page, "warn").locator(".warn"), "the gap")
    assert not is_in_view(page.locator(".asked").first)


@pytest.mark.slow
def test_a_reader_who_scrolls_up_is_left_there_until_the_reply_fails(page, server):
    answered(page, LONG)
    reply = say(page, "endless")
    expect(reply).to_contain_text("on on")
    page.locator("#transcript").evaluate("(node) => node.scrollTo(0, 0)")
    expect(reply).to_contain_text("on " * 20)
    assert page.locator("#transcript").evaluate("(node) => node.scrollTop") == 0
    turn_to(page, "Machine")
    headers = {"x-api-key": KEY}
    for request in server.http.get("/moorage/requests", headers=headers).json()["requests"]:
        server.http.delete(f"/moorage/requests/{request['id']}", headers=headers)
    expect_in_view(page.locator("nav .unread"), "Chat")
    turn_to(page, "Chat")
    expect_in_view(reply.get_by_role("alert"), "cancelled")


@pytest.mark.slow
def test_a_hung_server_is_reported_in_view_under_a_long_chat(page, server):
    answered(page, LONG)
    page.get_by_label("Message").fill(SIX_LINES)
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect_in_view(page.locator("#trouble"), "The server does not answer")
        expect_in_view(page.get_by_label("Message"))
        expect_in_view(page.locator(".reply .facts"))
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#trouble")).to_be_hidden()


def test_a_file_is_attached_or_the_page_says_why_not(page):
    notes = page.locator("#composer .notes")
    page.locator("#images").set_input_files(
        {"name": "a.pdf", "mimeType": "application/pdf", "buffer": b"%PDF"}
    )
    expect_in_view(notes, "a.pdf is not an image, so it was not attached.")
    page.get_by_label("Chat with").select_option("blind")
    carry_image(page, "paste")
    expect_in_view(notes, "blind cannot see images.")
    expect(say(page, "What is this?")).to_have_count(0)
    page.get_by_label("Chat with").select_option("witness")
    turn_to(page, "Machine")
    assert carry_image(page, "dragover") and carry_image(page, "drop")
    expect_in_view(page.locator("#attachments img").nth(1))
    button(page, "Send").click()
    expect(page.locator(".reply")).to_contain_text("user+image+image='What is this?'")
    page.get_by_label("Chat with").select_option("blind")
    reply = answered(page, "And now?")
    expect(reply).to_contain_text("user='What is this?' user='And now?'")
    expect_in_view(reply.locator(".warn"), "it was not sent the earlier ones")


def test_a_reload_keeps_the_conversation_the_draft_and_the_settings(page):
    page.get_by_text("Options").click()
    page.get_by_label("System prompt").fill("Be brief.")
    answered(page, "warn")
    answered(page, SIX_LINES)
    expect(say(page, "endless")).to_contain_text("on on")
    carry_image(page, "paste")
    expect(page.locator("#attachments img")).to_be_visible()
    page.get_by_label("Message").fill("half a thought")
    page.reload()
    expect(page.get_by_label("Message")).to_have_value("half a thought")
    expect(page.get_by_label("Chat with")).to_have_value("witness")
    expect_in_view(page.locator(".chat-options summary"), "a system prompt")
    expect(page.locator(".reply .notes")).to_contain_text(["the gap", "It was told to fail."])
    expect(page.locator(".reply").last).to_contain_text("on on")
    expect_in_view(page.locator(".reply .facts").last, "cut off")
    button(page, "Send").click()
    sent = "system='Be brief.' user='warn' user='endless' user+image='half a thought'"
    expect(page.locator(".reply").last).to_contain_text(sent)


def test_each_key_has_its_own_chat_which_can_be_erased(page):
    answered(page, "say A secret.")
    page.get_by_label("Message").fill("A secret draft.")
    button(page, "Change key").click()
    enter(page, GUEST_KEY)
    expect(page.get_by_label("Message")).to_have_value("")
    assert "secret" not in page.content()
    answered(page, "say A guest's word.")
    button(page, "Clear chat").click()
    expect_in_view(button(page, "Undo"))
    button(page, "Undo").click()
    expect(page.locator(".reply")).to_contain_text("A guest's word.")
    button(page, "Clear chat").click()
    version, stored = page.evaluate(STORED)
    assert version == 1 and "A secret." in stored and "A guest's word." not in stored and KEY not in stored
    button(page, "Change key").click()
    enter(page, KEY)
    expect(page.locator(".reply")).to_contain_text("A secret.")


@pytest.mark.slow
def test_two_tabs_add_to_one_chat(page, server):
    other = page.context.new_page()
    other.goto(server.url)
    enter(other, KEY)
    answered(page, "one")
    expect(other.locator(".reply")).to_contain_text("user='one'")
    answered(other, "two")
    page.reload()
    expect(page.locator(".reply .markdown p")).to_have_text(["user='one'", "user='one' user='two'"])


@pytest.mark.slow
def test_a_chat_that_a_newer_version_kept_is_left_alone(page):
    answered(page, "one")
    page.evaluate(UPGRADE)
    before = page.evaluate(STORED)
    page.reload()
    expect(page.locator("#chat-model option")).to_have_count(2)
    expect(answered(page, "two")).to_contain_text("user='two'")
    expect_in_view(page.locator("#storage-note"), "A reload will lose this chat.")
    assert page.evaluate(STORED) == before


@pytest.mark.slow
def test_only_stop_or_escape_on_the_chat_page_ends_a_reply(page):
    page.get_by_label("Message").fill("endless")
    button(page, "Send").dblclick()
    turn_to(page, "Models")
    page.keyboard.press("Escape")
    turn_to(page, "Chat")
    expect(say(page, "next")).to_contain_text("on " * 10)
    expect_in_view(page.locator("#composer .notes"), "Wait for this reply to end")
    button(page, "Stop").dblclick()
    expect(page.locator(".reply .facts")).to_contain_text("stopped")
    expect(page.get_by_label("Message")).to_have_value("next")
    expect(page.locator("#composer .notes")).to_have_text("")


@pytest.mark.slow
@pytest.mark.parametrize("host", ["127.0.0.1", "proxy.test"])
def test_a_failed_message_is_retried_and_its_reply_is_copied_whole(browser, server, viewport, host):
    """Only the first host is a secure context, where the browser offers `navigator.clipboard`."""
    text = "**Bold**, and code:\n\n```py\nprint(1)\n```"
    with opened(browser, server.url.replace("127.0.0.1", host), viewport=viewport) as page:
        enter(page, KEY)
        page.route("**/moorage/chat", lambda route: route.abort(), times=1)
        reply, box = answered(page, f"say {text}"), page.get_by_label("Message")
        button(reply, "Retry").click()
        expect(page.locator(".reply strong")).to_have_text("Bold")
        expect(page.locator(".asked")).to_have_count(1)
        expect(box).to_have_value("")
        expect(reply).not_to_have_attribute("aria-busy", "true")
        for place, copied in {"footer": text, "figcaption": "print(1)"}.items():
            reply.locator(f"{place} button").click()
            expect(reply.locator(f"{place} button")).to_have_text("Copied")
            box.clear()
            box.press("Control+V")
            expect(box).to_have_value(copied)


@pytest.mark.slow
def test_a_reply_is_commonmark(page):
    link = "https://knots.example/Knot_(rope)"
    text = f"Call f(*args, **kwargs) with **kwargs, __boldly__ ([see]({link}), or {link})."
    reply = answered(page, f"say ## Use\n{text}\n\n    a *b* c")
    expect(reply).to_contain_text("Call f(*args, **kwargs) with **kwargs, boldly (see, or ")
    assert [each.get_attribute("href") for each in reply.locator("a").all()] == [link, link]
    assert reply.locator("h4, strong, em, pre").all_text_contents() == ["Use", "boldly", "a *b* c"]
