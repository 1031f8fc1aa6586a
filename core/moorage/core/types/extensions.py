"""How a plugin describes itself, and the routes, commands and settings that it adds."""

from argparse import ArgumentParser, Namespace
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Annotated, Any, Literal, Protocol

from msgspec import Meta, Struct

from moorage.core.errors import MoorageError, Problem
from moorage.core.types.host import Host
from moorage.core.types.requests import Caller
from moorage.core.types.settings import Config, Settings

if TYPE_CHECKING:
    import httpx
    from starlette.requests import Request
    from starlette.responses import Response
else:  # `help(Route)` evaluates its annotations
    Request = Response = Any


class Manifest(Struct, frozen=True, kw_only=True):
    """What a plugin declares about itself, as its module's attribute `manifest`."""

    requires: str = ""
    """The SDK versions that it works with, as in `>=0.1`."""
    settings: type[Settings] | None = None
    """The type of its `[plugins.NAME]` table."""
    model_settings: type[Settings] = Settings
    """The keys that it adds to `[models.NAME]` and `[defaults]`. Each needs a default."""
    request_fields: type[Struct] | None = None
    """The fields that it adds to the top level of a request's body, in every API. Each needs a default."""


class Route(Struct, frozen=True, kw_only=True):
    """An HTTP route. Core has authenticated the request and put a `Caller` in `request.state.caller`.

    `request.state.routes` has every route that is being served, by path.
    """

    path: str
    """As Starlette spells it: `/v1/models/{name:path}`."""
    handler: "Callable[[Request], Awaitable[Response]]"
    methods: tuple[str, ...] = ("GET",)
    access: Literal["open", "user", "admin"] = "user"
    when: "Callable[[Mapping[str, str]], bool] | None" = None
    """Shares the path: takes the requests whose headers pass this test, and leaves the rest."""
    on_error: "Callable[[MoorageError], Response] | None" = None
    """Puts a failure in the dialect's own shape, those that core raises before the handler included."""
    uploads: bool = False
    """Frees the body from the size limit, for a handler that streams it to disk."""
    scope: str = ""
    """Also admits the callers that are kept to this scope."""
    body: type | None = None
    """The struct that its JSON body is read as, for `/openapi.json`."""
    plugin_fields: bool = False
    """Whether the body also takes every plugin's `request_fields`."""


class Page(Struct, frozen=True, kw_only=True):
    """A page of the dashboard."""

    title: Annotated[str, Meta(min_length=1)]
    """The text of its link."""
    script: str
    """A JavaScript module, which anyone may read. Its default export draws the page when it is opened."""


class PluginInfo(Struct, frozen=True, kw_only=True):
    """An installed plugin, and whether it runs."""

    name: str
    distribution: str
    version: str
    state: Literal["loaded", "disabled", "failed"]
    problem: Problem | None = None


class Invocation(Protocol):
    """One run of a command."""

    @property
    def args(self) -> Namespace: ...

    @property
    def config(self) -> Config: ...

    @property
    def caller(self) -> Caller: ...

    @property
    def plugins(self) -> Sequence[PluginInfo]: ...

    @property
    def manifests(self) -> Mapping[str, Manifest]:
        """Those of the plugins that are running."""
        ...

    @property
    def hook_order(self) -> Mapping[str, Sequence[str]]:
        """For each hook, the plugins that implement it, in the order in which they are called."""
        ...

    @property
    def config_layout(self) -> type[Settings]:
        """The struct that the top of the config file is read as, before plugins add their keys."""
        ...

    @property
    def default_config_path(self) -> str:
        """The config file that is read when none is named."""
        ...

    def start_problems(self, *, running: bool) -> Iterable[Problem]:
        """What would stop a server here, apart from its plugins. If one is `running`, its port is excused."""
        ...

    def host(self) -> AbstractAsyncContextManager[Host]:
        """A host of this command's own, which needs no server."""
        ...

    def routes(self, host: Host, plugin: str) -> Sequence[Route]:
        """The routes that one plugin makes for `host`; none if it is not running."""
        ...

    def server(self) -> "AbstractAsyncContextManager[httpx.AsyncClient | None]":
        """A client for the running server, with its address and key set; None if there is none."""
        ...


class Command(Struct, frozen=True, kw_only=True):
    """A subcommand. A `MoorageError` that it raises is printed, and gives exit status 1."""

    name: str
    """One word, or a group and a word: `backend build`."""
    help: str
    run: Callable[[Invocation], Awaitable[int]]
    configure: Callable[[ArgumentParser], object] | None = None
    reports: bool = False
    """Adds `--json`."""
    shows_problems: bool = False
    """Whether it tells of broken plugins itself. Otherwise core warns of them first."""
    uses_whole_config: bool = False
    """Whether every variable in the config must be set, those that only the server reads included."""


class DefaultSettings(Struct, frozen=True, kw_only=True):
    """Settings from outside the config file."""

    values: dict[str, dict[str, Any]] = {}
    """By the variable that gave them, and spelt as in the file: `{"PORT": {"server": {"listen": ":80"}}}`."""
    variables: tuple[str, ...] = ()
    """Other environment variables that this plugin honours, so that they are not reported as unknown."""
    prefixes: tuple[str, ...] = ()
    """A variable that starts with one of these, and that no plugin honours, is reported as unknown."""
    problems: tuple[Problem, ...] = ()
