"""Loads plugins and calls their hooks, so that one that is broken never costs the others."""

import difflib
import inspect
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import cache, partial
from importlib.metadata import Distribution, EntryPoint, entry_points
from typing import Any

import msgspec
import pluggy

from moorage.core import SDK_VERSION, SDK_VERSIONS, hookspecs
from moorage.core.errors import MoorageError, Problem, describe
from moorage.core.files import check_not_exhausted
from moorage.core.guards import GUARD_HOOKS
from moorage.core.logs import log
from moorage.core.types.extensions import Manifest, PluginInfo
from moorage.core.types.settings import ModelSettings

HOOKS = tuple(name for name in vars(hookspecs) if name.startswith("moorage_"))

_WRAPPABLE = (
    "moorage_load_backend",
    "moorage_load_tokenizer",
    "moorage_load_chat_format",
    "moorage_fetch_model",
    "moorage_preview_model",
    "moorage_prepare_model",
    "moorage_check_template",
)
"""Those that go through `call_first`. The rest are called a plugin at a time: a wrapper would see nothing."""

PLUGIN_FAULTS = (Exception, SystemExit)
"""A plugin, or a library that it uses, may call `sys.exit`. That is a fault like any other."""

_MAX_PROBLEMS = 100  # an observer that raises something new each time must not fill memory


class PluginManager:
    def __init__(self, disabled: Collection[str] = ()) -> None:
        self._pluggy = pluggy.PluginManager("moorage")
        self._pluggy.add_hookspecs(hookspecs)
        self._callers: dict[tuple[str, str], pluggy.HookCaller] = {}
        self.problems: dict[Problem, str] = {}
        """What plugins did wrong, each with the plugin's name."""
        self.manifests: dict[str, Manifest] = {}
        self.request_fields: dict[str, type[msgspec.Struct]] = {}
        self.states: dict[str, object] = {}
        """What each plugin's lifespan yielded."""
        # The last to register is called first, so other people's plugins get their say before the built-ins.
        found = sorted(entry_points(group="moorage"), key=lambda p: (_owner(p.dist)[0] != "moorage", p.name))
        self.installed = [self._load(entry, entry.name in disabled) for entry in found]
        self.built_in = {plugin.name for plugin in self.installed if plugin.distribution == "moorage"}

    def manifest_of(self, name: str) -> Manifest | None:
        """A built-in that is disabled has one too, since other plugins may obey its settings."""
        disabled = any(plugin.name == name and plugin.state == "disabled" for plugin in self.installed)
        if disabled and name in self.built_in:
            return getattr(entry_points(group="moorage")[name].load(), "manifest", None)
        return self.manifests.get(name)

    def implementers(self, hook: str) -> list[str]:
        """The plugins that implement `hook`, in calling order."""
        return [impl.plugin_name for impl in reversed(getattr(self._pluggy.hook, hook).get_hookimpls())]

    def call(self, plugin: str, hook: str, **arguments: object) -> Any:
        """What one plugin answers, or None. An exception reaches the caller."""
        if (caller := self._callers.get((plugin, hook))) is None:
            others = self._pluggy.get_plugins() - {self._pluggy.get_plugin(plugin)}
            caller = self._callers[plugin, hook] = self._pluggy.subset_hook_caller(hook, others)
        try:
            answer = caller(**arguments, state=self.states.get(plugin))
        except OSError as error:
            check_not_exhausted(error)
            raise
        return answer if caller.spec and caller.spec.opts.get("firstresult") else next(iter(answer), None)

    def call_first(self, hook: str, **arguments: object) -> Any:
        """The first answer that is not None. An exception reaches the caller."""
        return getattr(self._pluggy.hook, hook)(**arguments)

    def call_each(
        self, hook: str, raising: type[Exception] | tuple[()] = (), **arguments: object
    ) -> Iterator[tuple[str, Any]]:
        """Each plugin's name and answer. An exception is recorded in `problems`, unless it is a `raising`."""
        for plugin in self.implementers(hook):
            try:
                if (answer := self.call(plugin, hook, **arguments)) is not None:
                    yield plugin, answer
            except raising:
                raise
            except PLUGIN_FAULTS as error:
                self.report_exception(plugin, hook, error)

    def collect(self, hook: str, kind: Any, **arguments: object) -> dict[str, list[Any]]:
        """Each plugin's list of `kind`, with the types checked, since a struct's constructor checks none."""
        collected = {}
        for plugin, answer in self.call_each(hook, (), **arguments):
            try:
                collected[plugin] = msgspec.convert(msgspec.to_builtins(answer), list[kind])
            except PLUGIN_FAULTS as error:
                self.report_exception(plugin, hook, error)
        return collected

    @contextmanager
    def blaming(self, plugin: str, hook: str) -> Iterator[None]:
        """Turn a plugin's bug into a problem, and into an error that a client may be told."""
        try:
            yield
        except MoorageError:
            raise
        except PLUGIN_FAULTS as error:
            self.report_exception(plugin, hook, error)
            cause = f'Plugin "{plugin}" failed in {hook}.'
            raise MoorageError(cause, "The server's log has the traceback.") from error

    def report_exception(self, plugin: str, hook: str, error: BaseException) -> None:
        if self.report(plugin, f"failed in {hook}: {describe(error)}"):
            log.error("hook_failed", hook=hook, plugin=plugin, exc_info=error)

    def report(self, plugin: str, fault: str) -> bool:
        """Record a plugin's fault, and say whether it is new."""
        problem = plugin_problem(plugin, fault)
        if is_new := problem not in self.problems and len(self.problems) < _MAX_PROBLEMS:
            self.problems[problem] = plugin
        return is_new

    def unregister(self, plugin: str) -> None:
        self._pluggy.unregister(name=plugin)
        self.request_fields.pop(plugin, None)

    def missing(self, hook: str, purpose: str) -> MoorageError:
        """The error for a hook that nobody answered."""
        return MoorageError(f"No plugin can {purpose}.", self.inactive() or f"Install one that has {hook}.")

    def inactive(self) -> str:
        """A sentence for any error that a disabled or failed plugin may be behind; empty if there is none."""
        names = ", ".join(f"{p.name} ({p.state})" for p in self.installed if p.state != "loaded")
        return names and f"These plugins are not running: {names}."

    def _load(self, entry: EntryPoint, disabled: bool) -> PluginInfo:
        distribution, version = _owner(entry.dist)
        info = partial(PluginInfo, name=entry.name, distribution=distribution, version=version)
        if disabled:
            return info(state="disabled")
        try:
            self._register(entry.name, entry.load())
        except PLUGIN_FAULTS as error:
            problem = plugin_problem(entry.name, f"was not loaded: {describe(error)}")
            self.problems[problem] = entry.name
            return info(state="failed", problem=problem)
        return info(state="loaded")

    def _register(self, name: str, plugin: object) -> None:
        if self._pluggy.has_plugin(name):
            raise MoorageError("another plugin has that name.")
        manifest = getattr(plugin, "manifest", None)
        manifest = manifest if isinstance(manifest, Manifest) else Manifest()
        self._check_manifest(manifest)
        for attribute in dir(plugin):
            if inspect.isfunction(inspect.getattr_static(plugin, attribute, None)):
                _check_hook(plugin, attribute, self._pluggy.parse_hookimpl_opts(plugin, attribute))
        try:
            self._pluggy.register(plugin, name)
        except pluggy.PluginValidationError:
            self.unregister(name)  # pluggy keeps the hooks that came before the bad one
            raise
        self.manifests[name] = manifest
        if manifest.request_fields:
            self.request_fields[name] = manifest.request_fields

    def _check_manifest(self, manifest: Manifest) -> None:
        if manifest.requires:
            from packaging.specifiers import SpecifierSet

            if not any(SpecifierSet(manifest.requires).filter(SDK_VERSIONS)):
                raise MoorageError(f"it needs SDK {manifest.requires}, and this is {SDK_VERSION}.")
        tables = {"core": ModelSettings} | {name: m.model_settings for name, m in self.manifests.items()}
        for key in manifest.model_settings.__struct_encode_fields__:
            if owners := [name for name, table in tables.items() if key in table.__struct_encode_fields__]:
                raise MoorageError(f'it declares the model key "{key}", which "{owners[0]}" already has.')
        if manifest.request_fields:
            self._check_request_fields(manifest.request_fields)

    def _check_request_fields(self, kind: type[msgspec.Struct]) -> None:
        try:
            names = kind.__struct_encode_fields__
            msgspec.to_builtins(msgspec.convert({}, kind))
        except (AttributeError, TypeError, msgspec.ValidationError) as error:
            remedy = "Use a msgspec.Struct of JSON types, with a default for each field."
            raise MoorageError(f"its request_fields cannot be read: {error}.", remedy) from error
        for owner, other in self.request_fields.items():
            if shared := [name for name in names if name in other.__struct_encode_fields__]:
                raise MoorageError(
                    f'it declares the request field "{shared[0]}", which "{owner}" already has.'
                )


def plugin_problem(plugin: str, fault: str) -> Problem:
    return Problem(
        code="plugin_failed",
        message=f'Plugin "{plugin}" {fault}',
        remedy=f'Mend or upgrade it, or add "{plugin}" to `disable` under [plugins] in the config.',
    )


def _check_hook(plugin: object, attribute: str, options: pluggy.HookimplOpts | None) -> None:
    """Catch what pluggy would accept in silence and then never call, or call wrongly."""
    if options is None:
        if attribute.startswith("moorage_"):
            raise MoorageError(f"{attribute} lacks the @hookimpl decorator.")
        return
    hook, function = options.get("specname") or attribute, getattr(plugin, attribute)
    if hook not in HOOKS:
        if options.get("optionalhook"):
            return
        nearest = difflib.get_close_matches(hook, HOOKS, n=1, cutoff=0)[0]
        raise MoorageError(f"there is no hook {hook}.", f"Did you mean {nearest}?")
    if inspect.iscoroutinefunction(function) and hook not in GUARD_HOOKS:
        raise MoorageError(f"{hook} is async, but that hook is never awaited.", "Use a plain def.")
    if (options.get("wrapper") or options.get("hookwrapper")) and hook not in _WRAPPABLE:
        raise MoorageError(
            f"{hook} is a wrapper, but that hook is called one plugin at a time, so it would see nothing.",
            "Use a plain @hookimpl. To see requests and replies, implement moorage_wrap_request.",
        )
    known = inspect.signature(getattr(hookspecs, hook)).parameters
    for parameter in inspect.signature(function).parameters.values():
        if parameter.name not in known or parameter.kind is parameter.KEYWORD_ONLY:
            raise MoorageError(
                f"{hook} would never be given {parameter.name!r}.",
                f"Its plain arguments are: {', '.join(known) or 'none'}.",
            )


@cache  # each look at a distribution's name parses its whole README again
def _owner(distribution: Distribution | None) -> tuple[str, str]:
    return (distribution.name, distribution.version) if distribution else ("", "")
