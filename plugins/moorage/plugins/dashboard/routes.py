"""Serves the page and its files."""

from collections.abc import Callable, Mapping
from importlib.resources import files

from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import Route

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


def routes() -> list[Route]:
    assets = [file.name for file in _STATIC.iterdir() if file.name != "index.html"]
    return [
        _file("/", "index.html", when=lambda headers: "text/html" in headers.get("accept", "")),
        *(_file(f"/moorage/dashboard/{name}", name) for name in assets),
    ]


def _file(path: str, name: str, when: Callable[[Mapping[str, str]], bool] | None = None) -> Route:
    async def send(_: Request) -> Response:
        media_type = _MEDIA_TYPES[name.rpartition(".")[2]]
        return Response((_STATIC / name).read_bytes(), headers=_HEADERS, media_type=media_type)

    return Route(path=path, handler=send, access="open", when=when)
