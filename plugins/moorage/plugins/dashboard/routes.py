"""Serves the dashboard's files, the pages that other plugins add, and the parsing of Markdown."""

import asyncio
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Annotated

from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import BadRequestError, Host, Page, Route
from moorage.sdk.web import Exchange, Wire, caller_of, json_response, json_route

_BASE = "/moorage/dashboard"
_STATIC = files("moorage.plugins.dashboard") / "static"
_MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    # Replies, names and warnings are others' text: nothing inline or foreign may run, whatever they hold.
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; "
        "form-action 'none'; frame-ancestors 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}
_PARSING = ThreadPoolExecutor(1, "markdown")
"""One thread of its own, so that long texts never hold the threads that other requests need."""


class MarkdownBody(Wire):
    text: Annotated[str, Meta(max_length=250_000)]


def routes(host: Host) -> list[Route]:
    assets = {file.name: file.read_bytes() for file in _STATIC.iterdir()}
    index = assets.pop("index.html")
    links = []
    for name, page in _added_pages(host).items():
        assets[f"pages/{name}.js"] = page.script.encode()
        links.append({"name": name, "title": page.title})

    async def list_pages(_: Request) -> Response:
        return json_response(links)

    return [
        _file("/", index, "html", when=lambda headers: "text/html" in headers.get("accept", "")),
        *(_file(f"{_BASE}/{name}", content, name.rpartition(".")[2]) for name, content in assets.items()),
        Route(path=f"{_BASE}/pages", handler=list_pages),
        Route(path=f"{_BASE}/caller", handler=_describe_caller),
        json_route(host, f"{_BASE}/markdown", _parse_markdown, body=MarkdownBody),
    ]


def _added_pages(host: Host) -> dict[str, Page]:
    """By a name for its address: the plugin's, and the page's number among those of that plugin."""
    return {
        re.sub(r"[^\w.-]", "-", f"{plugin}-{number}", flags=re.ASCII): page
        for plugin, pages in host.plugins.collect("moorage_register_pages", Page, host=host).items()
        for number, page in enumerate(pages, 1)
    }


async def _describe_caller(request: Request) -> Response:
    """The page keeps a chat under the key's name, so that it stores nothing of the key itself."""
    caller = caller_of(request)
    return json_response({"key": caller.key, "admin": caller.admin})


async def _parse_markdown(exchange: Exchange) -> Response:
    from moorage.plugins.dashboard.markdown import parse

    body = exchange.read(MarkdownBody)
    try:
        return json_response(await asyncio.wrap_future(_PARSING.submit(parse, body.text)))
    except RecursionError:
        raise BadRequestError("The Markdown is nested too deeply.", "Show it as plain text.") from None


def _file(
    path: str, content: bytes, suffix: str, when: Callable[[Mapping[str, str]], bool] | None = None
) -> Route:
    async def send(_: Request) -> Response:
        return Response(content, headers=_HEADERS, media_type=_MEDIA_TYPES[suffix])

    return Route(path=path, handler=send, access="open", when=when)
