"""Reads a package index over HTTP."""

import asyncio
import shutil
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import urldefrag, urljoin, urlsplit
from urllib.request import url2pathname

from moorage.sdk import MIB, Progress, Report
from moorage.sdk.config import StoreSettings
from moorage.sdk.download import Client, SourceError
from moorage.sdk.download._partial import Partial
from moorage.sdk.download._transfer import transfer


class _Anchors(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.targets: list[str] = []

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.targets += [value for name, value in attrs if (tag, name) == ("a", "href") and value]


async def read_page(url: str, settings: StoreSettings) -> list[tuple[str, str]]:
    """The address and the fragment of each link on a PEP 503 page; none if there is no such page."""
    try:
        async with Client(url, settings) as client:
            body, response = await client.read(url, 16 * MIB)
    except SourceError as error:
        if error.details.get("status") == 404:
            return []
        raise
    anchors = _Anchors()
    anchors.feed(body.decode(errors="replace"))
    return [urldefrag(urljoin(str(response.url), target)) for target in anchors.targets]


async def fetch(url: str, name: str, path: Path, settings: StoreSettings, report: Report) -> None:
    address = urlsplit(url)
    if address.scheme == "file":
        await asyncio.to_thread(shutil.copyfile, url2pathname(address.path), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
        return
    async with Client(url, settings) as client:

        async def size() -> int:
            async with client.open(url) as response:
                if "Content-Length" not in response.headers:
                    raise SourceError(f"{address.hostname} does not give the size of {name}.")
                return int(response.headers["Content-Length"])

        def show() -> None:
            status = f"downloading {'-'.join(name.split('-')[:2])}"
            report(Progress(status=status, completed=partial.completed, total=partial.size))

        try:
            partial = Partial(path.with_suffix(".part"), await client.retry(size))
            await transfer(client, url, partial, show)
        except SourceError as error:
            remedy = "Check the network and any proxy. The same command resumes the download."
            raise SourceError(error.cause, remedy, **error.details) from error
    partial.path.replace(path)
    partial.discard()
