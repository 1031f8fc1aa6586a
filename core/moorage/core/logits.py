"""Plugins' logits processors: making them in a runner, containing their faults, and reporting a skip."""

import math
import signal
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from msgspec import structs

from moorage.core.errors import BadRequestError, Failed, MoorageError
from moorage.core.plugins import PluginManager
from moorage.core.types.engine import Floats, LogitsProcessor
from moorage.core.types.events import Warned
from moorage.core.types.models import Model
from moorage.core.types.prompts import Tokenizer
from moorage.core.types.requests import GenerateRequest
from moorage.core.types.settings import Config

HOOK = "moorage_logits_processor"

PluginTables = dict[str, dict[str, Any]]
"""The plugins that have the hook, in calling order, each with its `[plugins.NAME]` table."""

_LARGEST_LOGIT = 1e30
"""A sampler divides by the temperature, which would overflow a float32 that is much larger."""
_MOST_SECONDS = 10
"""For one token. Every reply of the model waits meanwhile."""


def plugin_tables(plugins: PluginManager, config: Config) -> PluginTables:
    """The server sends these with each request, because a runner's own config dates from its load."""
    return {plugin: config.plugins.get(plugin, {}) for plugin in plugins.implementers(HOOK)}


class ProcessorFactory:
    """Asks the plugins of a runner for each reply's logits processors."""

    def __init__(self, plugins: PluginManager, config: Config, model: Model) -> None:
        self._plugins, self._config, self._model = plugins, config, model

    def create(
        self, request: GenerateRequest, tokenizer: Tokenizer, tables: PluginTables
    ) -> Mapping[str, LogitsProcessor]:
        """The processors by plugin. Each raises only `MoorageError`, and leaves a row that can be sampled."""
        processors, seconds = {}, min(_MOST_SECONDS, self._config.server.stall_timeout / 4)
        for plugin, table in tables.items():
            if plugin not in self._plugins.implementers(HOOK):
                raise MoorageError(
                    f'Plugin "{plugin}" did not load in the runner of model "{self._model.name}".',
                    "Check it with `moorage plugin list`, and then restart the server.",
                )
            process = _contained(plugin, self._ask, plugin, table, request, tokenizer)
            if process is not None:
                processors[plugin] = partial(_process, plugin, partial(_within, seconds, plugin, process))
        return processors

    def _ask(
        self, plugin: str, table: dict[str, Any], request: GenerateRequest, tokenizer: Tokenizer
    ) -> object:
        kind = self._plugins.request_fields.get(plugin)
        return self._plugins.call(
            plugin,
            HOOK,
            fields=kind and request.plugin_fields(kind),
            request=request,
            tokenizer=tokenizer,
            config=structs.replace(self._config, plugins=self._config.plugins | {plugin: table}),
            model=self._model,
        )


def skip_processors(
    plugins: PluginManager, skipped: Iterable[str], request: GenerateRequest, model: Model
) -> list[Warned]:
    """For a model that cannot apply processors: refuse a request that set their fields, and warn the rest."""
    warnings = []
    for plugin in skipped:
        cause = f'Model "{model.name}" does not expose its logits, so plugin "{plugin}" cannot change them.'
        kind = plugins.request_fields.get(plugin)
        for name in kind.__struct_encode_fields__ if kind else ():
            if name in request.extra:
                raise BadRequestError(cause, f'Leave out "{name}", or use another model.', field=name)
        warnings.append(Warned("logits_processor_skipped", cause))
    return warnings


def _process(plugin: str, process: Callable[..., object], tokens: list[int], logits: Floats) -> None:
    if not math.isfinite(logits.max()):
        raise MoorageError("The model gave logits that are not numbers.", "Check its file and its backend.")
    row = logits.view()  # The plugin may change this array's shape or flags; the sampler's must stay.
    if (returned := _contained(plugin, process, tokens, row)) is not None and returned is not row:
        raise MoorageError(f'Plugin "{plugin}" returned a value.', "It must change the logits in place.")
    top = float(logits.max())
    if math.isnan(top):
        raise MoorageError(f'Plugin "{plugin}" set a logit to NaN.', "It must use -inf to ban a token.")
    if top < -_LARGEST_LOGIT:
        raise MoorageError(f'Plugin "{plugin}" banned every token.', "It must leave at least one.")
    if top > _LARGEST_LOGIT:
        logits.clip(None, _LARGEST_LOGIT, out=logits)


def _within(seconds: float, plugin: str, process: Callable[..., object], *arguments: object) -> object:
    """A signal interrupts Python code and waiting, but only on the main thread, where a runner decodes."""
    if not hasattr(signal, "setitimer") or threading.current_thread() is not threading.main_thread():
        return process(*arguments)

    def interrupt(*_: object) -> None:
        raise MoorageError(f'Plugin "{plugin}" took over {seconds:g} s for one token.', "Mend or disable it.")

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)  # again, if the plugin catches the error
    try:
        return process(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


def _contained(plugin: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Unlike `PluginManager.blaming`, this sends the traceback to the server, which logs it."""
    try:
        return function(*arguments)
    except MoorageError as error:
        details = {key: value if type(value) is int else _text(value) for key, value in error.details.items()}
        failed = Failed(
            code=error.code, cause=_text(error.cause), remedy=_text(error.remedy), details=details
        )
        raise failed.error() from error
    except BaseException as error:  # `sys.exit` and a Rust extension's panic raise no `Exception`
        cause, trace = f'Plugin "{plugin}" failed in {HOOK}.', _text(traceback.format_exc())
        raise MoorageError(cause, "The server's log has the traceback.", traceback=trace) from error


def _text(value: object) -> str:
    """A value that the wire cannot carry would end the runner, and every reply in it."""
    return str(value).encode(errors="replace").decode()
