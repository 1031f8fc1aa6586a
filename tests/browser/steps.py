"""What a person does on the pages, and what they can see there."""

from contextlib import contextmanager

from playwright.sync_api import expect

from moorage.sdk.testing import wait_until
from moorage.sdk.testing.hollow import Blueprint

KEY, GUEST_KEY = "dashboard-key", "guest-key"
KEYS = f'api_keys = ["{KEY}", {{ key = "{GUEST_KEY}", name = "guest" }}]\n'
TINY = Blueprint(
    architecture="llama",
    blocks=1,
    width=256,
    feed_forward=256,
    heads=2,
    kv_heads=2,
    vocabulary=512,
    context=8192,
)
IS_IN_VIEW = """async (node) => {
  await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  const { left, right, top, bottom } = node.getBoundingClientRect();
  const points = [left + 4, (left + right) / 2, right - 4].flatMap((x) => [[x, top + 4], [x, bottom - 4]]);
  const isNarrow = document.documentElement.scrollWidth <= innerWidth;
  return isNarrow && points.every((point) => node.contains(document.elementFromPoint(...point)));
}"""


@contextmanager
def opened(browser, url, **options):
    context, troubles = browser.new_context(**options), []
    context.on("weberror", lambda event: troubles.append(event.error))
    context.on("dialog", lambda dialog: troubles.append(dialog.message))
    context.on("request", lambda sent: sent.url.startswith((url, "data:")) or troubles.append(sent.url))
    page = context.new_page()
    page.goto(url)
    try:
        yield page
    finally:
        context.close()
    assert troubles == []


def is_in_view(locator):
    """Whether all of it is inside the window and covered by nothing."""
    return locator.evaluate(IS_IN_VIEW)


def expect_in_view(locator, text=""):
    expect(locator).to_contain_text(text)
    wait_until(lambda: is_in_view(locator))


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def turn_to(page, name):
    page.locator("nav").get_by_role("link", name=name).click()


def button(holder, name):
    return holder.get_by_role("button", name=name, exact=True)


def check(page, model):
    page.get_by_label("Model", exact=True).fill(model)
    page.keyboard.press("Enter")
    return page.locator("#plan")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".reply").last
