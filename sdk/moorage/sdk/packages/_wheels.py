"""Wheels as plain archives: found through the user's own installer, downloaded, and never installed.

Every search for devices imports this package, so whatever needs httpx is imported only when it is used.
"""

import asyncio
import json
import re
import tempfile
import tomllib
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from packaging.tags import Tag, sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from moorage.sdk import MoorageError, Progress, Report
from moorage.sdk._locks import holding
from moorage.sdk.config import StoreSettings
from moorage.sdk.packages._cache import engine_cache
from moorage.sdk.packages._installers import Installer, installers
from moorage.sdk.store import hash_file

_ONLY_WHEELS = ("--only-binary", ":all:")


class Link(NamedTuple):
    """An archive that a package index lists."""

    url: str
    sha256: str
    """Empty where the index gives none."""

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path).rpartition("/")[2]

    async def download(self, settings: StoreSettings, report: Report) -> Path:
        """The archive, with its hash checked. It stays in the cache, as does any part that has arrived."""
        from moorage.sdk.packages._http import fetch

        if not re.fullmatch(r"[0-9a-fA-F]{64}", self.sha256):
            raise MoorageError(
                f"The index gives no SHA-256 for {self.name}, so it cannot be checked.",
                "Use an index whose links end in #sha256=...",
            )
        path = engine_cache() / "downloads" / f"{self.sha256.lower()}{Path(self.name).suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        async with holding(path.with_suffix(".lock")):
            if not path.exists():
                await fetch(self.url, self.name, path, settings, report)
            if (found := await hash_file(path)) != f"sha256:{path.stem}":
                path.unlink()
                raise MoorageError(
                    f"{self.name} was discarded: its hash is {found}, not sha256:{path.stem}.",
                    "Try again; if it happens again, suspect a proxy or the index.",
                )
        return path


async def find_wheel(page: str, version: str, settings: StoreSettings) -> Link | None:
    """The best wheel of `version` for this Python on a project's page of an index, if there is either."""
    from moorage.sdk.packages._http import read_page

    links = [Link(url, fragment.partition("sha256=")[2]) for url, fragment in await read_page(page, settings)]
    return best_link(links, version)


def best_link(
    links: Sequence[Link], version: str | None = None, supported: Sequence[Tag] = ()
) -> Link | None:
    """The wheel with the earliest of the `supported` tags, which by default are this Python's."""
    by_tag: dict[Tag, Link] = {}
    for link in links:
        try:
            _, found, _, tags = parse_wheel_filename(link.name)
        except InvalidWheelFilename:
            continue
        if version in (None, found.public):
            by_tag |= dict.fromkeys(tags, link)
    return next((by_tag[tag] for tag in supported or sys_tags() if tag in by_tag), None)


def locked_url(archive: dict[str, Any]) -> str:
    return archive.get("url") or Path(archive["path"]).resolve().as_uri()


def links_in_lock(lock: str, supported: Sequence[Tag] = ()) -> list[Link]:
    """The best wheel of each package in a `pylock.toml`."""

    def link(wheel: dict[str, Any]) -> Link:
        return Link(locked_url(wheel), wheel.get("hashes", {}).get("sha256", ""))

    def best(package: dict[str, Any]) -> Link:
        if found := best_link([*map(link, package.get("wheels", ()))], supported=supported):
            return found
        raise MoorageError(f"The package index has no wheel of {package['name']} for this platform.")

    return [best(package) for package in tomllib.loads(lock)["packages"]]


async def download_packages(requirement: str, settings: StoreSettings, report: Report) -> list[Path]:
    """An archive of `requirement`, and of each package that it depends on, from the user's package index."""
    archives = []
    for link in await resolve(requirement):
        try:
            archives.append(await link.download(settings, report))
        except MoorageError as error:
            if error.details.get("status") not in (401, 403):
                raise
            report(Progress(status=f"downloading {link.name} with the installer, which has the password"))
            archives.append(await _download_with_installer(link))
    return archives


async def resolve(requirement: str) -> list[Link]:
    """The wheels of it, and of what it depends on."""
    with _asking_for(requirement) as installer:
        if installer.name == "uv":
            return links_in_lock(await installer.lock(requirement, *_ONLY_WHEELS))
        options = ["--dry-run", "--ignore-installed", "--report", "-", *_ONLY_WHEELS]
        found = json.loads(await installer.run("install", *options, requirement))["install"]
    sources = (each["download_info"] for each in found)
    return [Link(each["url"], each["archive_info"].get("hashes", {}).get("sha256", "")) for each in sources]


async def _download_with_installer(link: Link) -> Path:
    """uv has no command that only downloads, so the wheel is installed in a scratch folder and repacked."""
    package, version, *_ = parse_wheel_filename(link.name)
    path = engine_cache() / "downloads" / f"{link.sha256.lower()}.zip"
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        wanted, files = Path(scratch, "requirements.txt"), Path(scratch, "files")
        await asyncio.to_thread(wanted.write_text, f"{package}=={version} --hash=sha256:{link.sha256}")
        options = ["--no-deps", "--require-hashes", "-r", str(wanted), "--target", str(files)]
        with _asking_for(package) as installer:
            await installer.run("install", *_ONLY_WHEELS, *options)
        await asyncio.to_thread(_pack, files, path)
    return path


def _pack(folder: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))


@contextmanager
def _asking_for(requirement: str) -> Iterator[Installer]:
    """Only the first installer is asked, as the other may be set to use another index."""
    if (installer := next(iter(installers()), None)) is None:
        raise MoorageError("Packages cannot be found without uv or pip.", "Install one.")
    try:
        yield installer
    except MoorageError as error:
        raise MoorageError(
            f"{installer.name} could not find {requirement}: {error.cause}",
            f"Check the network, and the package index that {installer.name} is set to use.",
        ) from error
