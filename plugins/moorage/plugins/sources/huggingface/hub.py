"""A repository on the hub, pinned to the revision that was current when it was opened."""

import asyncio
import contextlib
import hashlib
import os
from collections.abc import AsyncIterator, Iterator
from typing import Annotated, TypeVar
from urllib.parse import quote

import msgspec
from msgspec import Meta, Struct, structs

from moorage.plugins.sources.huggingface.cache import HubCache
from moorage.plugins.sources.huggingface.settings import HubSettings
from moorage.sdk import MIB, Config, ForbiddenError, NotFoundError, Progress, Report
from moorage.sdk.config import StoreSettings
from moorage.sdk.download import Client, RefusedError, Remote, SourceError
from moorage.sdk.store import DIGEST, Name, digest_of

_T = TypeVar("_T")
_MAX_SMALL_FILE = 64 * MIB
_MAX_PAGES = 20


class _Info(Struct):
    sha: Annotated[str, Meta(pattern=r"\A[0-9a-f]{40,64}\Z")]


class _Large(Struct):
    oid: str


class _Entry(Struct):
    type: str
    path: str
    oid: str
    size: Annotated[int, Meta(ge=0, le=2**62)] = 0
    lfs: _Large | None = None


class Repository:
    def __init__(self, config: Config, name: Name, client: Client) -> None:
        self.name, self.client = name, client
        self.title = f"{name.host}/{name.owner}/{name.model}"
        self.files: dict[str, _Entry] = {}
        self._cache, self._revision = HubCache(config), ""

    @classmethod
    @contextlib.asynccontextmanager
    async def open(
        cls, config: Config, name: Name, report: Report = lambda _: None
    ) -> AsyncIterator["Repository"]:
        """Within it, the hub's refusals are explained."""
        token = await asyncio.to_thread(_token)
        async with Client(HubSettings.of(config).address(), _download_settings(config), token) as client:
            client.on_wait = lambda status: report(Progress(status=status))
            if not token:
                client.when_limited = "Set HF_TOKEN for a higher rate limit"
            repository = cls(config, name, client)
            with repository._explained():
                await repository._list()
                yield repository

    async def remote(self, path: str) -> Remote:
        """How to fetch a file. The hub gives a SHA-256 only for large ones, so a small one is read for it."""
        if path not in self.files:
            raise NotFoundError(f"{self.title} lacks the file {path}.", "Choose another quantisation.")
        entry = self.files[path]
        digest = f"sha256:{entry.lfs.oid}" if entry.lfs else digest_of(await self.read(path))
        if not DIGEST.fullmatch(digest):
            raise self._gated()  # the hub masks the hashes of files that the caller may not have
        copies = self._cache.copies(self.name, digest.removeprefix("sha256:"))
        return Remote(url=self._url(path), digest=digest, size=entry.size, label=path, copies=copies)

    async def read(self, path: str) -> bytes:
        """A small file, checked against its hash."""
        entry = self.files[path]
        data, _ = await self.client.read(self._url(path), _MAX_SMALL_FILE)
        if entry.lfs:
            is_sound = hashlib.sha256(data).hexdigest() == entry.lfs.oid
        else:
            as_git_has_it = b"blob %d\0%b" % (len(data), data)
            is_sound = hashlib.sha1(as_git_has_it, usedforsecurity=False).hexdigest() == entry.oid
        if not is_sound:
            raise SourceError(f"{path} of {self.title} arrived damaged: its hash is wrong.", "Pull again.")
        return data

    async def _list(self) -> None:
        api = f"{self.client.origin}/api/models/{self.name.owner}/{self.name.model}"
        self._revision = (await self._json(api, _Info))[0].sha
        page: str | None = f"{api}/tree/{self._revision}?recursive=true"
        for _ in range(_MAX_PAGES):
            if page is None:
                return
            entries, page = await self._json(page, list[_Entry])
            self.files |= {entry.path: entry for entry in entries if entry.type == "file"}
        raise SourceError(f"{self.title} has too many files to look through.", "Download the GGUF by hand.")

    async def _json(self, url: str, kind: type[_T]) -> tuple[_T, str | None]:
        """The answer, and the address of its next page."""
        data, response = await self.client.read(url, 16 * MIB)
        try:
            return msgspec.json.decode(data, type=kind), response.links.get("next", {}).get("url")
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = f"{self.client.origin} does not answer as Hugging Face does: {error}."
            raise SourceError(cause, "Check HF_ENDPOINT, and any proxy or captive portal.") from error

    def _url(self, path: str) -> str:
        return (
            f"{self.client.origin}/{self.name.owner}/{self.name.model}/resolve/{self._revision}/{quote(path)}"
        )

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except RefusedError as error:
            status = error.details["status"]
            if not self._revision and status in (401, 403, 404):  # the hub does not admit to private ones
                raise NotFoundError(
                    f"{self.title} was not found: the hub answered {status}.",
                    "Check the name. For a private repository, set HF_TOKEN or run `hf auth login`.",
                ) from error
            if status in (401, 403):
                raise self._gated() from error
            raise

    def _gated(self) -> ForbiddenError:
        page = f"{self.client.origin}/{self.name.owner}/{self.name.model}"
        then = "with the account that the token is for" if self.client.token else "then set HF_TOKEN"
        return ForbiddenError(f"{self.title} is gated.", f"Accept its terms at {page}, {then}.")


def _token() -> str | None:
    from huggingface_hub import get_token

    return get_token()


def _download_settings(config: Config) -> StoreSettings:
    """Someone who has told the hub's own client to be more patient has a slow mirror."""
    settings, asked = StoreSettings.of(config), os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT", "")
    patience = max(settings.stall_timeout, int(asked) if asked.isdecimal() else 0)
    return structs.replace(settings, stall_timeout=patience)
