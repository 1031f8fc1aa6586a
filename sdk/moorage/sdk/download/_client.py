"""HTTP for model sources: retries with backoff, redirects that leave credentials behind, and a rate limit."""

import asyncio
import contextlib
import math
import os
import random
import re
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from functools import cache
from typing import Self, TypeVar

import httpx

from moorage.sdk import KIB, VERSION, ConfigError, ForbiddenError, MoorageError, log
from moorage.sdk.config import StoreSettings
from moorage.sdk.download._proxies import ProxyTransport
from moorage.sdk.store._names import canonical_host

_T = TypeVar("_T")
_TRANSIENT_STATUSES = frozenset({408, 425, 429, 500, 502, 503, 504})
_MAX_REDIRECTS = 10
_FIRST_WAIT, _LONGEST_WAIT, _LONGEST_ASKED_WAIT = 0.25, 30, 300


class SourceError(MoorageError):
    """A hub or registry failed, or sent something wrong."""

    code, status = "source_failed", 502


class RefusedError(SourceError):
    """An answer that asking again will not change. Its detail is the HTTP `status`."""

    code = "source_refused"


class TransientError(Exception):
    """A failure that is worth another try, after at least `wait` seconds."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


class _LimitedError(TransientError):
    """The source is sound, and has had too many requests."""


def check_host(host: str, allowed: Sequence[str] | None) -> None:
    """Raise unless a pull from `host` is allowed. An entry with no port allows every port."""
    if allowed is not None and not {host, host.partition(":")[0]} & set(map(canonical_host, allowed)):
        raise ForbiddenError(
            f"This server does not pull from {host} for its clients.",
            "Add it to `pull_hosts` under [server], or run `moorage pull` on the server's machine.",
        )


class Client:
    """Talks to one source. Proxies and certificates are taken from the environment."""

    def __init__(self, origin: str, settings: StoreSettings, token: str | None = None) -> None:
        self.origin, self.settings = origin.rstrip("/"), settings
        self.token = token
        """Sent to the origin alone."""
        self.authenticate: Callable[[str], Awaitable[str]] | None = None
        """Gives a new token, for the challenge in a 401."""
        self.when_limited = "Wait for its rate limit to pass"
        """The start of the remedy for 429."""
        self.on_wait: Callable[[str], None] = lambda _: None
        """Is told, in a sentence, when the source asks for a wait."""
        patience = settings.stall_timeout if 0 < settings.stall_timeout < math.inf else None
        try:
            self._origin = httpx.URL(self.origin)
            self._http = httpx.AsyncClient(
                headers={"User-Agent": f"moorage/{VERSION}", "Accept-Encoding": "identity"},
                timeout=httpx.Timeout(patience, connect=15),
                transport=ProxyTransport(_trust(*map(os.environ.get, ("SSL_CERT_FILE", "SSL_CERT_DIR")))),
            )
        except (ValueError, OSError, httpx.InvalidURL) as error:
            remedy = "Check the address, and the variables SSL_CERT_FILE and SSL_CERT_DIR."
            raise ConfigError(f"Cannot connect to {origin}: {error}.", remedy) from error

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._http.aclose()

    def is_origin(self, url: httpx.URL) -> bool:
        return (url.scheme, url.host, url.port) == (self._origin.scheme, self._origin.host, self._origin.port)

    async def read(
        self, url: str, limit: int, headers: Mapping[str, str] | None = None
    ) -> tuple[bytes, httpx.Response]:
        """A whole body of at most `limit` bytes, and the closed response that it came in."""

        async def attempt() -> tuple[bytes, httpx.Response]:
            body = bytearray()
            async with self.open(url, headers) as response:
                async for chunk in self.chunks(response):
                    body += chunk
                    if len(body) > limit:
                        raise SourceError(
                            f"{_shown(response.url)} is over {limit:,} bytes.", "Check the name."
                        )
            return bytes(body), response

        return await self.retry(attempt)

    async def retry(self, attempt: Callable[[], Awaitable[_T]], done: Callable[[], int] | None = None) -> _T:
        """Repeat `attempt` through transient failures. One after which `done` has grown is not counted."""
        failures, best = 0, done() if done else 0
        while True:
            try:
                return await attempt()
            except (TransientError, httpx.RequestError) as error:
                if done and done() > best:
                    failures, best = 0, done()
                failures += 1
                # Before any download, a host that cannot be reached is most likely no network: say so soon.
                unreachable = done is None and isinstance(error, httpx.ConnectError | httpx.ConnectTimeout)
                asked = error.wait if isinstance(error, TransientError) else 0
                if failures > (1 if unreachable else self.settings.retries) or asked > _LONGEST_ASKED_WAIT:
                    raise self._given_up(error, failures) from error
                backoff = min(_FIRST_WAIT * 2**failures, _LONGEST_WAIT) * random.uniform(0.5, 1)
                log.info("download_retrying", source=self._origin.host, reason=_reason(error))
                if asked:
                    advice = f" {self.when_limited}." if isinstance(error, _LimitedError) else ""
                    self.on_wait(f"waiting for {self._origin.host}: {_reason(error)}.{advice}")
                await asyncio.sleep(max(asked, backoff))

    @contextlib.asynccontextmanager
    async def open(self, url: str, headers: Mapping[str, str] | None = None) -> AsyncIterator[httpx.Response]:
        """One try at a successful response, its body unread. Use it within `retry`."""
        response = await self._follow(url, headers or {})
        if response.status_code == 401 and self.authenticate and self.is_origin(response.url):
            await response.aclose()
            self.token = await self.authenticate(response.headers.get("WWW-Authenticate", ""))
            response = await self._follow(url, headers or {})
        async with contextlib.aclosing(response):
            await _check_status(response)
            yield response

    async def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        """The body, at the allowed rate. Only reads are timed, so a slow rate is never taken for a stall."""
        pacer = _pacer(self.settings.rate_limit) if self.settings.rate_limit else None
        async for chunk in response.aiter_bytes(16 * KIB if pacer else None):
            if pacer:
                await pacer.take(len(chunk))
            yield chunk

    async def _follow(self, url: str, headers: Mapping[str, str]) -> httpx.Response:
        target, at_home = httpx.URL(url), True
        for _ in range(_MAX_REDIRECTS):
            at_home = at_home and self.is_origin(target)
            secret = {"Authorization": f"Bearer {self.token}"} if self.token and at_home else {}
            request = self._http.build_request("GET", target, headers={**headers, **secret})
            response = await self._http.send(request, stream=True)
            if response.next_request is None:
                return response
            await response.aclose()
            source, target = target, response.next_request.url
            if target.scheme not in ("https", source.scheme):
                cause = f"{_shown(source)} redirects to {_shown(target)}, which is not secure."
                raise SourceError(cause, "Tell whoever runs that server.")
        raise SourceError(
            f"{_shown(httpx.URL(url))} redirects without end.", "Tell whoever runs that server."
        )

    def _given_up(self, error: Exception, tries: int) -> SourceError:
        advice = self.when_limited if isinstance(error, _LimitedError) else "Check the network and any proxy"
        return SourceError(
            f"Cannot download from {self._origin.netloc.decode()}: {_reason(error)} (tries: {tries}).",
            f"{advice}, and pull again: what has arrived is kept.",
        )


class _Pacer:
    def __init__(self, rate: int) -> None:
        self._rate, self._free_at = rate, 0.0

    async def take(self, count: int) -> None:
        now = time.monotonic()
        # A little credit makes up for sleeps that overrun, without allowing a burst.
        self._free_at = max(self._free_at, now - 0.05) + count / self._rate
        await asyncio.sleep(self._free_at - now)


_pacer = cache(_Pacer)  # one for the process, so that the limit holds for all its downloads together


@cache
def _trust(*_variables: str | None) -> ssl.SSLContext:
    """Loading the certificates holds up the event loop, so it is done once for each setting of them."""
    return httpx.create_ssl_context()


async def _check_status(response: httpx.Response) -> None:
    if response.is_success:
        return
    code = response.status_code
    status = f"{code} {httpx.codes.get_reason_phrase(code)}".strip()
    if code in _TRANSIENT_STATUSES:
        wait = _asked_wait(response)
        asks = f", and asks for a wait of {wait} s" if wait else ""
        raise (_LimitedError if code == 429 else TransientError)(f"it answered {status}{asks}", wait)
    said = await _stated_reason(response)
    cause = f"{_shown(response.url)} answered {status}" + (f': "{said}"' if said else "")
    raise RefusedError(f"{cause}.", "Check the name, or try later.", status=code)


def _asked_wait(response: httpx.Response) -> int:
    """In seconds. `RateLimit` has, for each quota, what remains of it and the time until it is renewed."""
    waits = re.findall(r"^([0-9]{1,9})$", response.headers.get("Retry-After", ""))
    if response.status_code == 429:
        quotas = response.headers.get("RateLimit", "").split(",")
        spent = [quota for quota in quotas if re.search(r"\br=0\b", quota)] or quotas
        waits += re.findall(r"\bt=([0-9]{1,9})", ",".join(spent))
    return max(map(int, waits), default=0)


async def _stated_reason(response: httpx.Response) -> str:
    """From the start of the body: a registry's message, the hub's error, or plain text. Never a web page."""
    text = (await anext(response.aiter_bytes(4 * KIB), b"")).decode(errors="replace").strip()
    if text.startswith(("{", "<")):
        text = " ".join(re.findall(r'"(?:message|error)": *"((?:[^"\\]|\\.)*)"', text)).replace("\\n", " ")
    return "".join(filter(str.isprintable, " ".join(text.split())))[:300]


def _reason(error: Exception) -> str:
    if isinstance(error, httpx.TimeoutException):
        return "it stopped answering"
    return str(error).rstrip(".") or "the connection was lost"


def _shown(url: httpx.URL) -> str:
    """Without the query or user, which may be secrets."""
    return f"{url.scheme}://{url.netloc.decode()}{url.path}"
