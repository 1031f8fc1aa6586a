"""Loads plugins and calls their hooks, so that one that is broken never costs the others."""

import difflib
import inspect
from collections.abc import Collection, Iterator
from functools import cache, partial
from importlib.metadata import Distribution, EntryPoint, entry_points
from typing import Any

import pluggy

from moorage.core import SDK_VERSION, hookspecs
from moorage.core.errors import MoorageError, Problem
from moorage.core.logs import log
from moorage.core.types.extensions import Manifest, PluginInfo

HOOKS = tuple(name for name in vars(hookspecs) if name.startswith("moorage_"))
_MAX_PROBLEMS = 100  # an observer that raises something new each time must not fill memory


class Registry:
    def __init__(self, disabled: Collection[str] = ()) -> None:
        self._manager = pluggy.PluginManager("moorage")
        self._manager.add_hookspecs(hookspecs)
        self.problems: list[Problem] = []
        """Plugins that could not load, or that raised in a hook whose results all count."""
        self.manifests: dict[str, Manifest] = {}
        # The last to register is called first, so other people's plugins get their say before the built-ins.
        found = sorted(entry_points(group="moorage"), key=lambda p: (_owner(p.dist)[0] != "moorage", p.name))
        self.plugins = [self._load(entry, entry.name in disabled) for entry in found]

    def implementers(self, hook: str) -> list[str]:
        """The plugins that implement `hook`, in calling order."""
        return [impl.plugin_name for impl in reversed(self._caller(hook).get_hookimpls())]

    def first(self, hook: str, **arguments: object) -> Any:
        """The first answer that is not None. An exception reaches the caller."""
        return self._caller(hook)(**arguments)

    def one(self, plugin: str, hook: str, **arguments: object) -> Any:
        """What one plugin answers, or None. An exception reaches the caller."""
        others = self._manager.get_plugins() - {self._manager.get_plugin(plugin)}
        answer = self._manager.subset_hook_caller(hook, others)(**arguments)
        spec = self._caller(hook).spec
        return answer if spec and spec.opts.get("firstresult") else next(iter(answer), None)

    def each(self, hook: str, **arguments: object) -> Iterator[tuple[str, Any]]:
        """Each plugin's name and answer. One that raises is recorded in `problems` and passed over."""
        for plugin in self.implementers(hook):
            try:
                answer = self.one(plugin, hook, **arguments)
            except Exception as error:
                self.raised(plugin, hook, error)
            else:
                if answer is not None:
                    yield plugin, answer

    def raised(self, plugin: str, hook: str, error: Exception) -> None:
        if self.report(plugin, f"failed in {hook}: {describe(error)}"):
            log.error("hook_failed", hook=hook, plugin=plugin, exc_info=error)

    def report(self, plugin: str, fault: str) -> bool:
        """Record a plugin's fault, and say whether it is news."""
        problem = plugin_problem(plugin, fault)
        if problem in self.problems or len(self.problems) >= _MAX_PROBLEMS:
            return False
        self.problems.append(problem)
        return True

    def missing(self, hook: str, purpose: str) -> MoorageError:
        """The error for a hook that nobody answered."""
        return MoorageError(f"No plugin can {purpose}.", self.absentees() or f"Install one that has {hook}.")

    def absentees(self) -> str:
        """A sentence for any error that a disabled or failed plugin may be behind; empty if there is none."""
        absent = ", ".join(f"{p.name} ({p.state})" for p in self.plugins if p.state != "loaded")
        return absent and f"These plugins are not running: {absent}."

    def _caller(self, hook: str) -> pluggy.HookCaller:
        caller: pluggy.HookCaller = getattr(self._manager.hook, hook)
        return caller

    def _load(self, entry: EntryPoint, disabled: bool) -> PluginInfo:
        distribution, version = _owner(entry.dist)
        info = partial(PluginInfo, name=entry.name, distribution=distribution, version=version)
        if disabled:
            return info(state="disabled")
        try:
            self._register(entry.name, entry.load())
        except (Exception, SystemExit) as error:
            problem = plugin_problem(entry.name, f"was not loaded: {describe(error)}")
            self.problems.append(problem)
            return info(state="failed", problem=problem)
        return info(state="loaded")

    def _register(self, name: str, plugin: object) -> None:
        if self._manager.has_plugin(name):
            raise MoorageError("another plugin has that name.")
        manifest = getattr(plugin, "manifest", None)
        manifest = manifest if isinstance(manifest, Manifest) else Manifest()
        _check_version(manifest)
        for attribute in dir(plugin):
            self._check_hook(plugin, attribute)
        try:
            self._manager.register(plugin, name)
        except pluggy.PluginValidationError:
            self._manager.unregister(name=name)  # pluggy keeps the hooks that came before the bad one
            raise
        self.manifests[name] = manifest

    def _check_hook(self, plugin: object, attribute: str) -> None:
        """Catch what pluggy would accept in silence and then never call, or call wrongly."""
        function = inspect.getattr_static(plugin, attribute, None)
        if not inspect.isfunction(function):
            return
        marked = self._manager.parse_hookimpl_opts(plugin, attribute)
        if marked is None:
            if attribute.startswith("moorage_"):
                raise MoorageError(f"{attribute} lacks the @hookimpl decorator.")
            return
        hook = marked.get("specname") or attribute
        if hook not in HOOKS:
            if marked.get("optionalhook"):
                return
            nearest = difflib.get_close_matches(hook, HOOKS, n=1, cutoff=0)[0]
            raise MoorageError(f"there is no hook {hook}.", f"Did you mean {nearest}?")
        if inspect.iscoroutinefunction(function):
            raise MoorageError(f"{hook} is async, but hooks are never awaited.", "Use a plain def.")
        known = inspect.signature(getattr(hookspecs, hook)).parameters
        for parameter in inspect.signature(getattr(plugin, attribute)).parameters.values():
            if parameter.name not in known or parameter.kind is parameter.KEYWORD_ONLY:
                raise MoorageError(
                    f"{hook} would never be given {parameter.name!r}.",
                    f"Its plain arguments are: {', '.join(known) or 'none'}.",
                )


def plugin_problem(plugin: str, fault: str) -> Problem:
    return Problem(
        code="plugin_failed",
        message=f'Plugin "{plugin}" {fault}',
        remedy=f'Mend or upgrade it, or add "{plugin}" to `disable` under [plugins] in the config.',
    )


def describe(error: BaseException) -> str:
    """One line for a person: our own errors as they are, others with their type."""
    return str(error) if isinstance(error, MoorageError) else f"{type(error).__name__}: {error}"


def unexpected(error: BaseException, **details: int | str) -> MoorageError:
    """What a user is told of an exception that was not meant for them. Its traceback must reach the log."""
    return MoorageError(describe(error), "The log, on standard error, has the traceback.", **details)


@cache  # each look at a distribution's name parses its whole README again
def _owner(distribution: Distribution | None) -> tuple[str, str]:
    return (distribution.name, distribution.version) if distribution else ("", "")


def _check_version(manifest: Manifest) -> None:
    if not manifest.requires:
        return
    from packaging.specifiers import SpecifierSet

    if SDK_VERSION not in SpecifierSet(manifest.requires):
        raise MoorageError(f"it needs SDK {manifest.requires}, and this is {SDK_VERSION}.")
