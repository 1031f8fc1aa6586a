"""The keys that this plugin adds to a model's table."""

import shlex
import sys
from urllib.parse import urlsplit

from moorage.sdk import Bytes, Capability, Seconds, Settings


class UpstreamSettings(Settings, frozen=True, kw_only=True):
    command: tuple[str, ...] = ()
    """A program that serves the model, and its arguments. `{port}` stands for a free port."""
    url: str | None = None
    """A running server that has the model."""
    upstream_model: str | None = None
    """The model's name there. Unset, the same as here."""
    upstream_key: str | None = None
    """The API key that it wants. Clients' own keys never reach it."""
    capabilities: tuple[Capability, ...] = ("completion", "tools")
    """What clients are told that it can do."""
    routes: tuple[str, ...] = ()
    """More of its `/v1` routes to pass through, beside those for audio, images and scoring."""
    env: dict[str, str] = {}  # noqa: RUF012
    """More environment variables for the program."""
    memory: Bytes | None = None
    """What the program takes on its cards. Set, it shares them; unset, it gets them to itself."""
    ready_path: str | None = None
    """Answers 200 once the program is ready. Unset, `/health`, if the program has it."""
    ready_timeout: Seconds = 600
    """How long the program may take to become ready."""

    def __post_init__(self) -> None:
        if self.command and self.url:
            raise ValueError('it has both `command` and `url`. Keep one, or set url = "" or command = []')
        if self.command and not any("{port}" in word for word in (*self.arguments, *self.env.values())):
            raise ValueError('`command` has no {port}. Tell the program to listen there: "--port", "{port}"')
        if self.url and not _is_base_url(self.url):
            raise ValueError('`url` is not like "http://gpu-box:8000/v1". Put any key in `upstream_key`')
        if self.ready_path and not self.ready_path.startswith("/"):
            raise ValueError("`ready_path` must start with a slash")
        if not all(route.startswith("/v1/") for route in self.routes):
            raise ValueError('each of `routes` must start with "/v1/"')
        if not all("!" <= letter <= "~" for letter in self.upstream_key or ""):
            raise ValueError("`upstream_key` could never be sent in a header. Use ASCII, with no space")
        if self.memory == 0:
            raise ValueError("`memory` is 0. Give what the program takes, or remove it")

    @property
    def is_set(self) -> bool:
        return bool(self.command or self.url)

    @property
    def needs_file(self) -> bool:
        return any("{model}" in word for word in self.command)

    @property
    def arguments(self) -> list[str]:
        """A command that is one string is split as a shell would split it, but no shell runs it."""
        if len(self.command) != 1 or "{port}" not in self.command[0]:
            return list(self.command)
        lexer = shlex.shlex(self.command[0].replace("\\\n", " "), posix=True)
        lexer.whitespace_split = True
        lexer.escape = "" if sys.platform == "win32" else lexer.escape  # there it separates folders
        return list(lexer)


def _is_base_url(url: str) -> bool:
    parts = urlsplit(url.strip())
    plain = not (parts.username or parts.query or parts.fragment)
    return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and plain
