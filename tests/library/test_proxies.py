"""Downloads behind proxies, which are mocks on loopback."""

import asyncio
import contextlib

import httpx
import pytest

from moorage.sdk import ConfigError
from moorage.sdk.download import SourceError
from moorage.sdk.download._proxies import proxy_scheme
from tests.library.samples import content
from tests.library.sources import Server


@pytest.mark.parametrize(
    ("entries", "url", "is_direct"),
    [
        ("127.0.0.1,fd00::/8", "https://[fd12::1]/", True),
        ("127.0.0.1,fd00::/8", "https://hub.test/", False),
        ("10.0.0.0/8", "http://10.1.2.3:5000/", True),
        ("10.0.0.0/8", "http://11.1.2.3/", False),
        ("[::1]", "http://[::1]:80/", True),
        ("[::1]:81", "http://[::1]:81/", True),
        ("[::1]:81", "http://[::1]:82/", False),
        ("other.test HUB.test", "https://cdn.hub.test/", True),
        ("*.hub.test", "https://cdn.hub.test/", True),
        (".hub.test", "https://hub.test/", True),
        ("hub.test", "https://github.test/", False),
        ("hub.test:443", "https://hub.test/", True),
        ("hub.test:5000", "https://hub.test/", False),
        ("http://hub.test", "https://hub.test/", False),
        ("<local>,[,a:b,,10.*", "https://hub.test/", False),
        ("a.test,*", "https://hub.test/", True),
    ],
)
def test_no_proxy_takes_domains_ports_and_ranges(entries, url, is_direct):
    assert (proxy_scheme(httpx.URL(url), {"all": "proxy.test", "no": entries}) is None) == is_direct


async def test_a_range_in_no_proxy_breaks_no_pull(machine, registry, small, monkeypatch):
    with contextlib.closing(Server()) as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url)
        monkeypatch.setenv("HTTPS_PROXY", f"socks4://{proxy.host}")  # no request needs it
        monkeypatch.setenv("NO_PROXY", "127.0.0.1,fd00::/8")
        await machine.pull(name := registry.publish("m:latest", ("model", small)))
    assert (content(await machine.find(name)), proxy.requests) == (small, [])


@contextlib.asynccontextmanager
async def listening(handle):
    async def serve(reader, writer):
        with contextlib.closing(writer):
            await handle(reader, writer)

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        yield f"127.0.0.1:{server.sockets[0].getsockname()[1]}"


@pytest.mark.parametrize("scheme", ["socks5", "socks5h", "socks"])
async def test_a_pull_goes_through_a_socks_proxy(machine, registry, cdn, small, monkeypatch, scheme):
    reached = set()

    async def copy(reader, writer):
        with contextlib.closing(writer):
            while data := await reader.read(65536):
                writer.write(data)

    async def socks(reader, writer):
        await reader.readexactly(3)
        writer.write(b"\5\0")
        request = await reader.readexactly(10)  # to an IPv4 address
        port = int.from_bytes(request[8:])
        reached.add(f"{'.'.join(map(str, request[4:8]))}:{port}")
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(b"\5\0\0\1" + bytes(6))
        await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async with listening(socks) as address:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://{address}")
        await machine.pull(name := registry.publish("m:latest", ("model", small)))
    assert (content(await machine.find(name)), reached) == (small, {registry.host, cdn.host})


async def test_a_proxy_that_cannot_work_is_named_without_its_password(machine, registry, small, monkeypatch):
    async def not_socks(reader, writer):
        await reader.read(3)
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")

    name = registry.publish("m:latest", ("model", small))
    async with listening(not_socks) as address:
        for scheme, kind in (("socks5", SourceError), ("socks4", ConfigError)):
            monkeypatch.setenv("HTTP_PROXY", f"{scheme}://me:secret@{address}")
            with pytest.raises(kind, match="HTTP_PROXY") as caught:
                await machine.pull(name)
            assert "secret" not in str(caught.value)
