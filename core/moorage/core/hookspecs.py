"""Every hook. A docstring is the contract: where it runs, how results combine, what an exception does."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from typing import Any

import pluggy

from moorage.core.types.engine import Engine, LogitsProcessor
from moorage.core.types.events import Event, Result
from moorage.core.types.extensions import Command, DefaultSettings, Page, Route
from moorage.core.types.external import ExternalModel
from moorage.core.types.hardware import Backend, Device, Discovery
from moorage.core.types.host import Events, Host, SharedState
from moorage.core.types.models import Model, Progress
from moorage.core.types.placement import Demand, Measure, Plan, Predict
from moorage.core.types.prompts import ChatFormat, Tokenizer
from moorage.core.types.requests import Caller, GenerateRequest, Request
from moorage.core.types.settings import Config
from moorage.core.types.status import Observation
from moorage.core.types.syntaxes import Syntax

hookspec = pluggy.HookspecMarker("moorage")
hookimpl = pluggy.HookimplMarker("moorage")
"""The decorator that marks a function as implementing a hook."""


@hookspec
def moorage_lifespan(host: Host, serving: bool) -> AsyncIterator[Any] | None:
    """Start up, yield once, and shut down. What it yields is the `state` of this plugin's other hooks.

    Runs on the event loop: in the server before it listens and after its last request, and in each command
    that makes a host, where `serving` is false. An async context manager does as well. A plugin that raises
    at the start is reported and left out; if it authenticates or wraps requests, the server does not start.
    Added in 0.2.
    """


@hookspec(firstresult=True)
def moorage_authenticate(host: Host, state: Any, headers: Mapping[str, str], address: str) -> Caller | None:
    """Say who sent a request, or return None to pass, or raise `UnauthorizedError` to refuse it.

    Runs in the server, on the event loop, before any body is read. It may be async. `address` is the IP
    address of the connection's other end. The first answer wins. If all pass, the request gets 401, unless
    the server has neither API keys nor another's plugin with this hook. Any exception refuses the request.
    Added in 0.2.
    """


@hookspec(firstresult=True)
def moorage_find_caller(host: Host, state: Any, key: str) -> Caller | None:
    """Give the caller that `moorage_authenticate` would now give for the name `key`, or return None to pass.

    Runs in the server, on the event loop, several times a second while work goes on after its request has
    ended, as a batch does: do not block. The first answer wins. If all pass, the caller counts as revoked.
    An exception holds that work up. Added in 0.3.
    """


@hookspec(firstresult=True)
def moorage_wrap_request(
    host: Host, state: Any, request: Request, caller: Caller, call_next: Callable[[Request], Events]
) -> AsyncIterator[Event | Result] | None:
    """Return or yield the events that the caller is to get, or return None to leave the request alone.

    Runs on the event loop for every request that needs a model, from any dialect or command, before the
    model is resolved. It may be async. `call_next` hands a request, changed or not, to the next plugin and
    at last to the model; a second call waits for the first to end. Raise a `MoorageError` to refuse. Any
    other exception, or making no progress for `stall_timeout`, fails this request and is reported as
    `plugin_failed`. A request that another server has handed on (see `Caller.via`) was wrapped there, and is
    not wrapped again. Added in 0.2.
    """


@hookspec(firstresult=True)
def moorage_share_state(state: Any) -> SharedState | None:
    """Give the state that this server shares with others, or return None to pass.

    Runs on the event loop whenever a plugin reads `Host.shared_state`. Mark your `moorage_lifespan` with
    `trylast`, so that it starts before those of such plugins and ends after them. The first answer wins.
    An exception is reported as `plugin_failed`, and the next plugin is asked. Added in 0.3.
    """


@hookspec(firstresult=True)
def moorage_open_model(host: Host, state: Any, model: Model) -> ExternalModel | None:
    """Give a model that takes whole requests, in place of an engine; or return None to pass.

    Runs on the event loop, for each load and each plan: start nothing yet. Core makes room, starts it,
    schedules it like any model, and closes it when it is unloaded. The first answer wins. An exception
    fails this load only. Added in 0.2.
    """


@hookspec
def moorage_discover_devices(config: Config) -> Discovery | None:
    """List this provider's devices, with their free memory as it is now.

    Runs in a probe, with a deadline: at the start, and whenever free memory must be read again.
    All results count. Absent hardware is no problem: return None. An exception, crash or hang is
    reported, and costs no other provider its devices. A discovery that is marked `harmless` may be
    repeated in the server, on a worker thread. Added in 0.1.
    """


@hookspec
def moorage_find_backends(config: Config, devices: Sequence[Device]) -> Sequence[Backend] | None:
    """List candidate backends, each with the discovered devices that it claims.

    Runs in a probe, after discovery. Look at files, but load nothing: core validates each claim.
    All results count. An exception is reported as `plugin_failed`. Added in 0.1.
    """


@hookspec(firstresult=True)
def moorage_load_backend(config: Config, backend: Backend) -> Engine | None:
    """Open `backend`, or return None if it is for another engine.

    Runs in a probe or a runner, once in the life of the process. The first answer wins. Raise
    `BackendError` to give the verdict a problem code; any exception rejects the backend. Added in 0.1.
    """


@hookspec(firstresult=True)
def moorage_plan_memory(
    demand: Demand, devices: Sequence[Device], measure: Measure, predict: Predict
) -> Plan | None:
    """Lay a model out over `devices`, or return None to pass.

    Runs in a probe, once for each candidate backend. `devices` are those that validated with it and that
    the config allows, the CPU always among them; their `free_bytes` is the budget, before the reserve.
    The first answer wins, and core checks it by a dry run of its own. An exception fails this load only.
    Core predicts the plan's own speed; `predict` is for its alternatives. Added in 0.1; `predict` in 0.2.
    """


@hookspec(firstresult=True)
def moorage_load_tokenizer(config: Config, model: Model) -> Tokenizer | None:
    """Give a tokenizer for `model`, or return None to pass.

    Runs in the runner, once after the load. The first answer wins; with none, the engine's own is used.
    An exception fails this load only. Added in 0.1.
    """


@hookspec(firstresult=True)
def moorage_load_chat_format(
    config: Config,
    model: Model,
    metadata: Mapping[str, str],
    tokenizer: Tokenizer,
    syntaxes: Mapping[str, Sequence[Syntax]],
) -> ChatFormat | None:
    """Give the way to render prompts and parse replies for `model`, or return None to pass.

    Runs in the runner, once after a model that can generate is loaded. `metadata` is the model's own.
    `syntaxes` has what each plugin gave to `moorage_register_syntaxes`, in calling order.
    The first answer wins. An exception fails this load only. Added in 0.1; `syntaxes` in 0.3.
    """


@hookspec
def moorage_register_syntaxes() -> Sequence[Syntax] | None:
    """Describe ways in which models write tool calls or thinking.

    Runs in the server at the start, and in each runner after its load: give the same answer each time. All
    results count, and where two fit a model, another plugin's wins over a built-in one. An exception or an
    answer of the wrong type is reported as `plugin_failed`, and that answer is left out. Added in 0.3.
    """


@hookspec
def moorage_logits_processor(
    fields: Any, request: GenerateRequest, tokenizer: Tokenizer, config: Config, model: Model
) -> LogitsProcessor | None:
    """Return `process(tokens, logits)` to change this reply's logits, or None to leave the reply alone.

    Runs in the runner for each reply, on several threads at once. `fields` is this plugin's own
    `request_fields`, with defaults for what the request left out; None if it declares none. All results
    count, in calling order. `process` runs on the decode thread, once for each token, before the samplers:
    keep it quick. `tokens` is the reply so far, and `logits` a numpy row to change in place. Raise a
    `MoorageError` to refuse. Any other exception, a NaN, or banning every token fails this request only,
    and names the plugin. A model that does not expose its logits refuses a request that sets the plugin's
    fields, and serves any other with the warning `logits_processor_skipped`. Added in 0.3.
    """


@hookspec
def moorage_check_template(template: str) -> None:
    """Raise `BadRequestError` for a chat template that does not parse.

    Runs in the server or the CLI, on a worker thread, before a template is stored with a model. Every plugin
    is asked, and any exception refuses the template. Added in 0.2.
    """


@hookspec(firstresult=True)
def moorage_resolve_model(
    config: Config, reference: str, allow_paths: bool, state: Any = None
) -> Model | None:
    """Find a model that is on this machine, or return None to pass.

    Runs in the server, on a worker thread, for each request: keep it quick, and use no network. Unless
    `allow_paths`, the reference came from an HTTP client and must never be taken for a path.
    The first answer wins. A `MoorageError` fails this request; any other exception is reported as
    `plugin_failed`, and the next plugin is asked. Added in 0.1; `state` in 0.3.
    """


@hookspec
def moorage_list_models(config: Config, state: Any = None) -> Sequence[Model] | None:
    """List the models that `moorage_resolve_model` would find by name.

    Runs in the server, on a worker thread. All results count; of two with one name, the first is kept.
    An exception is logged, and the other plugins' models are listed. Added in 0.1; `state` in 0.3.
    """


@hookspec(firstresult=True)
def moorage_fetch_model(
    host: Host, reference: str, allowed_hosts: Sequence[str] | None
) -> AsyncIterator[Progress] | None:
    """Return an iterator that brings `reference` to this machine, or None to pass.

    Runs in the server or the CLI, on the event loop: do not block. Raise `ForbiddenError` for a source
    outside `allowed_hosts`, which is None on the command line. Core shares one fetch among all who ask
    for the same reference. The first answer wins. An exception fails this fetch only. Added in 0.1.
    """


@hookspec(firstresult=True)
def moorage_preview_model(
    host: Host, reference: str, allowed_hosts: Sequence[str] | None, folder: str
) -> Awaitable[Model] | None:
    """Return an awaitable stand-in for a model that is not downloaded, or None to pass.

    The stand-in need only survive a dry run. Write its files in `folder`, which core deletes afterwards.
    In all else it is like `moorage_fetch_model`. Added in 0.1.
    """


@hookspec(firstresult=True)
def moorage_prepare_model(
    host: Host, model: Model, report: Callable[[Progress], None], folder: str | None
) -> Awaitable[Model] | None:
    """Return an awaitable of `model` with files that the engine can load, or None if it has those.

    Runs in the server or the CLI, on the event loop, for each request and plan: do not block. With `folder`,
    a stand-in that survives a dry run is enough: write it there. The work outlives the request that began
    it, and others may ask for the same model meanwhile. The first answer wins. An exception fails this
    request only. Added in 0.2.
    """


@hookspec
def moorage_default_settings(environment: Mapping[str, str]) -> DefaultSettings | None:
    """Give settings that come from elsewhere. The config file wins over them.

    Runs in the server and the CLI, each time the config is read. All results count.
    An exception is reported as `plugin_failed`. Added in 0.1.
    """


@hookspec
def moorage_register_routes(host: Host, state: Any) -> Sequence[Route] | None:
    """Add HTTP routes.

    Runs in the server, once at the start. All results count; a route that is already claimed is reported
    and left out. An exception is reported as `plugin_failed`. Added in 0.1.
    """


@hookspec
def moorage_register_pages(host: Host, state: Any) -> Sequence[Page] | None:
    """Add pages to the dashboard.

    Runs in the server, once at the start. All results count. An exception or an answer of the wrong type
    is reported as `plugin_failed`, and that answer is left out. Added in 0.3.
    """


@hookspec
def moorage_register_commands() -> Sequence[Command] | None:
    """Add subcommands.

    Runs on every use of the command line, `--help` included: import nothing heavy until a command runs.
    Results and exceptions are treated as those of `moorage_register_routes` are. Added in 0.1.
    """


@hookspec
def moorage_observe(event: Observation, state: Any) -> None:
    """Hear of something that happened.

    Runs in the server, on the event loop: do not block. An exception is logged, and the other plugins
    still hear. Added in 0.1.
    """


@hookspec
def moorage_prepare_child() -> None:
    """Import what a load will need, so that it need not wait.

    Runs in the spare child, before that has a task or knows its devices: touch no driver. An exception is
    ignored here, to be met again by whatever needs the import. Added in 0.1.
    """
