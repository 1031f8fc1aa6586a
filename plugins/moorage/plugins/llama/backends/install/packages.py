"""Wheels as plain archives: found through the user's own installer, downloaded, and never installed."""

import asyncio
import json
import re
import shutil
import sys
import tempfile
import tomllib
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit
from urllib.request import url2pathname

from filelock import AsyncFileLock
from packaging.tags import Tag, sys_tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from moorage.sdk import MoorageError, Progress, Report
from moorage.sdk.config import StoreSettings
from moorage.sdk.download import Client, Partial, SourceError, transfer
from moorage.sdk.packages import engine_cache, engine_installer, find_uv, pip_command
from moorage.sdk.store import hash_file

_TICK = 0.2


class Link(NamedTuple):
    url: str
    sha256: str
    """Empty where the index gives none."""

    @property
    def name(self) -> str:
        return unquote(urlsplit(self.url).path).rpartition("/")[2]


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


def links_in_lock(lock: str, supported: Sequence[Tag] = ()) -> list[Link]:
    """The best wheel of each package in a `pylock.toml`."""

    def link(wheel: dict[str, Any]) -> Link:
        url = wheel.get("url") or Path(wheel["path"]).resolve().as_uri()
        return Link(url, wheel.get("hashes", {}).get("sha256", ""))

    def best(package: dict[str, Any]) -> Link:
        if found := best_link([*map(link, package.get("wheels", ()))], supported=supported):
            return found
        raise MoorageError(f"The package index has no wheel of {package['name']} for this platform.")

    return [best(package) for package in tomllib.loads(lock)["packages"]]


async def download_packages(requirement: str, settings: StoreSettings, report: Report) -> list[Path]:
    """An archive of it, and one of each package that it depends on, from the user's package index."""
    archives = []
    for link in await resolve(requirement):
        try:
            archives.append(await download(link, settings, report))
        except SourceError as error:
            if error.details.get("status") not in (401, 403):
                raise
            report(Progress(status=f"downloading {link.name} with the installer, which has the password"))
            archives.append(await _download_with_installer(link))
    return archives


async def resolve(requirement: str) -> list[Link]:
    """The wheels of it, and of what it depends on."""
    name, command = _installer()
    if name == "uv":
        options = ["compile", "-", "--format", "pylock.toml", "--python", sys.executable]
        return links_in_lock(await _ask(name, [*command, *options], requirement))
    options = ["install", "--dry-run", "--ignore-installed", "--report", "-", requirement]
    found = json.loads(await _ask(name, [*command, *options], requirement))["install"]
    sources = (each["download_info"] for each in found)
    return [Link(each["url"], each["archive_info"].get("hashes", {}).get("sha256", "")) for each in sources]


async def download(link: Link, settings: StoreSettings, report: Report) -> Path:
    """The wheel, with its hash checked. It stays in the cache, as does any part of it that has arrived."""
    if not re.fullmatch(r"[0-9a-fA-F]{64}", link.sha256):
        raise MoorageError(
            f"The index gives no SHA-256 for {link.name}, so it cannot be checked.",
            "Use an index whose links end in #sha256=...",
        )
    path = engine_cache() / "downloads" / f"{link.sha256.lower()}.whl"
    path.parent.mkdir(parents=True, exist_ok=True)
    async with AsyncFileLock(path.with_suffix(".lock")):
        if not path.exists():
            await _fetch(link, path, settings, report)
        if (found := await hash_file(path)) != f"sha256:{link.sha256.lower()}":
            path.unlink()
            raise SourceError(
                f"{link.name} was discarded: its hash is {found}, and the index says sha256:{link.sha256}.",
                "Try again; if it happens again, suspect a proxy or the index.",
            )
    return path


async def _fetch(link: Link, path: Path, settings: StoreSettings, report: Report) -> None:
    address = urlsplit(link.url)
    if address.scheme == "file":
        await asyncio.to_thread(shutil.copyfile, url2pathname(address.path), path.with_suffix(".part"))
        path.with_suffix(".part").replace(path)
        return
    async with Client(link.url, settings) as client:

        async def size() -> int:
            async with client.open(link.url) as response:
                if "Content-Length" not in response.headers:
                    raise SourceError(f"{address.hostname} does not give the size of {link.name}.")
                return int(response.headers["Content-Length"])

        try:
            partial = Partial(path.with_suffix(".part"), await client.retry(size))
            await _follow(asyncio.create_task(transfer(client, link.url, partial)), link, partial, report)
        except SourceError as error:
            remedy = "Check the network and any proxy. The same command resumes the download."
            raise SourceError(error.cause, remedy, **error.details) from error
    partial.path.replace(path)
    partial.discard()


async def _follow(fetching: asyncio.Task[None], link: Link, partial: Partial, report: Report) -> None:
    status = f"downloading {'-'.join(link.name.split('-')[:2])}"
    try:
        while not fetching.done():
            await asyncio.wait([fetching], timeout=_TICK)
            partial.remember()
            report(Progress(status=status, completed=partial.completed, total=partial.size))
        fetching.result()
    finally:
        fetching.cancel()
        await asyncio.gather(fetching, return_exceptions=True)
        partial.remember()


async def _download_with_installer(link: Link) -> Path:
    """uv has no command that only downloads, so the wheel is installed in a scratch folder and repacked."""
    name, command = _installer()
    package, version, *_ = parse_wheel_filename(link.name)
    path = engine_cache() / "downloads" / f"{link.sha256.lower()}.zip"
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        wanted, files = Path(scratch, "requirements.txt"), Path(scratch, "files")
        await asyncio.to_thread(wanted.write_text, f"{package}=={version} --hash=sha256:{link.sha256}")
        options = ["install", "--no-deps", "--require-hashes", "-r", str(wanted), "--target", str(files)]
        options += ["--python", sys.executable] if name == "uv" else []
        await _ask(name, [*command, *options], package)
        await asyncio.to_thread(_pack, files, path)
    return path


def _pack(folder: Path, path: Path) -> None:
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for file in folder.rglob("*"):
            archive.write(file, file.relative_to(folder))


def _installer() -> tuple[str, list[str]]:
    """The one that brought the engine, whose settings name the user's index. The other may use another."""
    uv, pip = find_uv(), pip_command()
    if pip and (engine_installer() == "pip" or not uv):
        return "pip", [*pip, "--no-input"]
    if uv:
        return "uv", [uv, "pip"]
    raise MoorageError("Packages cannot be found without uv or pip.", "Install one.")


async def _ask(installer: str, command: Sequence[str], requirement: str) -> str:
    pipe, options = asyncio.subprocess.PIPE, ("--quiet", "--only-binary", ":all:")
    process = await asyncio.create_subprocess_exec(*command, *options, stdin=pipe, stdout=pipe, stderr=pipe)
    output, errors = await process.communicate(requirement.encode())
    if process.returncode:
        last_words = " ".join(errors.decode(errors="replace").split())[-300:]
        raise MoorageError(
            f"{installer} could not find {requirement}: {last_words}",
            f"Check the network, and the package index that {installer} is set to use.",
        )
    return output.decode()
