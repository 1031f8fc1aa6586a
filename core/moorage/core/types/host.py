"""What core offers to a plugin's routes, commands and model sources."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from msgspec import Struct

from moorage.core.errors import Problem
from moorage.core.types.engine import Engine
from moorage.core.types.events import Embeddings, Event, Result, Scores
from moorage.core.types.hardware import Backend, Inventory
from moorage.core.types.models import Model, Progress
from moorage.core.types.placement import Plan
from moorage.core.types.requests import Caller, EmbedRequest, GenerateRequest, Request, RerankRequest
from moorage.core.types.settings import CacheType, Config
from moorage.core.types.status import Status

_A = TypeVar("_A")
_R = TypeVar("_R")


class Reply(Protocol):
    """The events of one reply. Reading never raises: the last event is `Finished` or `Failed`."""

    def __aiter__(self) -> AsyncIterator[Event]: ...

    async def __anext__(self) -> Event: ...

    @property
    def ready(self) -> bool:
        """Whether the next event is already here, so that it can share a write with this one."""
        ...

    def close(self) -> None:
        """Cancel the request if it is unfinished. Whoever asked for the reply must call this."""
        ...


class Events(Protocol):
    """The events of a request of any kind. One that has no stream gives any warnings, then a `Result`."""

    def __aiter__(self) -> AsyncIterator[Event | Result]: ...

    async def __anext__(self) -> Event | Result: ...

    def close(self) -> None: ...


class Hooks(Protocol):
    """The plugins of this process, for a tool that calls one plugin's hook by itself."""

    @property
    def request_fields(self) -> Mapping[str, type[Struct]]:
        """The `Manifest.request_fields` of each running plugin that has any."""
        ...

    def implementers(self, hook: str) -> list[str]:
        """The plugins that implement `hook`, in calling order."""
        ...

    def call(self, plugin: str, hook: str, **arguments: object) -> Any:
        """What one plugin answers, or None. An exception reaches the caller."""
        ...

    def collect(self, hook: str, kind: Any, **arguments: object) -> Mapping[str, Sequence[Any]]:
        """Each plugin's list of structs of the type `kind`, in calling order.

        A plugin that raises, or gives anything else, is reported as `plugin_failed` and left out.
        """
        ...


class SharedState(Protocol):
    """Small tables that several servers share. Any may be lost, so keep what matters here too. Added in 0.3.

    Begin a table's name with your plugin's. While the store cannot be reached, each method promptly raises
    `UnavailableError`.
    """

    async def read(self, table: str) -> dict[str, bytes]: ...

    async def write(self, table: str, entries: Mapping[str, bytes], seconds: float) -> None:
        """Set these entries at once, and leave the others. The whole table expires after `seconds`."""
        ...

    async def admit(self, window: str, name: str, limit: int, seconds: float) -> float:
        """Count `name` among at most `limit` in any `seconds`, and return 0; or say how long it must wait."""
        ...


class Probe(Protocol):
    """What a function has at hand when it runs in a child process."""

    @property
    def config(self) -> Config: ...

    @property
    def plugins(self) -> Hooks: ...

    def open_engine(self, backend: Backend) -> Engine:
        """A process can open one backend only."""
        ...

    def report(self, progress: Progress) -> None: ...


class Host(Protocol):
    """What core offers to a plugin's routes, commands and model sources.

    Use it on the event loop. Failures are raised as `MoorageError`; cancelling a call cancels its work.
    """

    @property
    def config(self) -> Config:
        """The settings in force now; a reload replaces them."""
        ...

    @property
    def plugins(self) -> Hooks: ...

    @property
    def url(self) -> str:
        """Where this server listens. Empty in a command's own host. Added in 0.3."""
        ...

    @property
    def shared_state(self) -> SharedState | None:
        """What this server shares with others, as in a pool. None if it stands alone. Added in 0.3."""
        ...

    @property
    def routes(self) -> Mapping[str, Sequence[Any]]:
        """Every `Route` that is being served, by path; none until all are registered. Added in 0.3."""
        ...

    def find_caller(self, key: str) -> Caller | None:
        """What the key with this name may do now; None if it has been revoked. Added in 0.3."""
        ...

    def submit(self, request: Request, caller: Caller) -> Events:
        """Send any request, even of a plugin's own kind, which only that plugin's models will take."""
        ...

    async def ask(self, request: Request, caller: Caller) -> Result:
        """As `submit`, but wait for the request's `result_type`, which holds any warnings."""
        ...

    def generate(self, request: GenerateRequest, caller: Caller) -> Reply: ...

    async def embed(self, request: EmbedRequest, caller: Caller) -> Embeddings: ...

    async def rerank(self, request: RerankRequest, caller: Caller) -> Scores: ...

    async def count_tokens(self, request: GenerateRequest, caller: Caller) -> Result:
        """Render and tokenize the prompt, however long; the count is in `usage`."""
        ...

    async def tokenize(self, model: str, text: str, caller: Caller) -> Sequence[int]: ...

    async def detokenize(self, model: str, tokens: Sequence[int], caller: Caller) -> str: ...

    async def load(self, request: Request, caller: Caller) -> Result: ...

    async def unload(self, model: str, caller: Caller) -> Sequence[str]:
        """Unload a model once its running requests end. If it must stay, returns warnings that say why."""
        ...

    async def resolve(self, reference: str, caller: Caller) -> Model:
        """Find a model by name, alias or (for a local caller) path, with its settings filled in."""
        ...

    async def models(self, caller: Caller | None = None) -> Sequence[Model]:
        """Those that `caller` may use. The default is as for `status`."""
        ...

    async def check_template(self, template: str) -> None:
        """Raise `BadRequestError` for a chat template that does not parse."""
        ...

    def fetch(self, reference: str, caller: Caller) -> AsyncIterator[Progress]:
        """Bring a model to this machine, after which `reference` resolves."""
        ...

    def prepare(self, reference: str, caller: Caller) -> AsyncIterator[Progress]:
        """Do now, with progress, whatever the model's first request would wait for: mostly nothing."""
        ...

    async def plan(
        self,
        reference: str,
        caller: Caller,
        *,
        context: int | None = None,
        parallel: int | None = None,
        kv_cache: CacheType | None = None,
        held: Mapping[str, int] | None = None,
    ) -> Plan:
        """Say where a model would go, even one that is not downloaded. Loads and evicts nothing.

        `held` is bytes by device to count as taken; or, where negative, as free. Without it, the plan's
        `advice` may name a draft model from among those that the caller may use.
        """
        ...

    async def inventory(self, *, kernels: bool = False) -> Inventory:
        """The validated machine, with free memory as it is now. The first look at `kernels` takes seconds."""
        ...

    async def validate(self, backend: Backend) -> Inventory:
        """Try a backend that is not installed on every device that it shows. Nothing is remembered."""
        ...

    def status(self, caller: Caller | None = None) -> Status:
        """What `caller` may see. By default, the sender of the request being served; or else an admin."""
        ...

    def set_problems(self, topic: str, problems: Sequence[Problem]) -> None:
        """Show these in `/health`, in place of those that were last set for `topic`."""
        ...

    def cancel(self, request_id: str, caller: Caller) -> bool:
        """End a request with an error. False if there is none that `caller` may see."""
        ...

    async def in_child(
        self,
        function: Callable[[Probe, _A], _R],
        argument: _A,
        *,
        seconds: float | None = None,
        on_progress: Callable[[Progress], None] | None = None,
    ) -> _R:
        """Run a module-level function in a child process, for at most `seconds`.

        The argument and the result travel by msgspec, as the function's annotations describe them.
        """
        ...
