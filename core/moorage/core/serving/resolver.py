"""Finds models by name, in the config and through the plugins, and lays the config over them."""

import difflib
import hashlib
from collections.abc import Mapping
from fnmatch import fnmatchcase

from msgspec import structs

from moorage.core.config.document import Key
from moorage.core.errors import ConfigError, MoorageError, NotFoundError, OverloadedError, Problem
from moorage.core.plugins import PLUGIN_FAULTS, PluginManager
from moorage.core.serving.stamps import stamped
from moorage.core.types.models import Model
from moorage.core.types.requests import Caller, canonical_name
from moorage.core.types.settings import Config, ModelSettings

_LONGEST_NAME = 4096
_RESOLVE = "moorage_resolve_model"


class Resolver:
    """`resolve` and `list_models` read the disk: call them on a worker thread. A reload does not reach it."""

    def __init__(self, config: Config, plugins: PluginManager, unset: Mapping[Key, str]) -> None:
        """`unset` is as in `Startup`."""
        self._config, self._plugins, self._unset = config, plugins, unset

    def resolve(self, reference: str, caller: Caller) -> Model:
        if not reference.strip() or len(reference) > _LONGEST_NAME or "\0" in reference:
            raise NotFoundError("That is not a model's name.", "Name one from `moorage list`.")
        name = self._configured(reference)
        model = None if name else self._find(reference, self._config.defaults, caller.local)
        name = name or (self._configured(model.name) if model else self._by_pattern(reference))
        if name:
            return self._from_config(name)
        if model is None:
            raise self._not_found(reference, caller)
        return model

    def list_models(self) -> tuple[list[Model], list[Problem]]:
        """Every model by its own name, and a problem for each configured one that is missing."""
        config, listed, problems = self._config, dict[str, Model](), []
        for name in config.models:
            try:
                listed[canonical_name(name)] = self._from_config(name)
            except OverloadedError:
                raise
            except MoorageError as error:
                problems.append(
                    Problem(code="model_missing", message=error.cause, remedy=error.remedy, model=name)
                )
        for _, models in self._plugins.call_each(
            "moorage_list_models", config=config, raising=OverloadedError
        ):
            for model in (model for model in models if canonical_name(model.name) not in listed):
                listed[canonical_name(model.name)] = _with_settings(model, config.defaults)
        return list(listed.values()), problems

    def stand_in_for(self, reference: str) -> Model | None:
        """What a plugin lists in place of a configured model that is missing, such as another server's."""
        if (name := self._configured(reference)) is None:
            return None
        listed = (
            model for model in self.list_models()[0] if canonical_name(model.name) == canonical_name(name)
        )
        return next((model for model in listed if not model.files), None)

    def settings_for(self, reference: str) -> ModelSettings:
        name = self._configured(reference)
        return self._config.models[name] if name else self._config.defaults

    def source_of(self, reference: str) -> str:
        """What must be fetched for `reference` to resolve."""
        return self.settings_for(reference).source or self._configured(reference) or reference

    def _configured(self, reference: str) -> str | None:
        wanted, tables = canonical_name(reference), self._config.models.items()
        return next((name for name, t in tables if wanted in map(canonical_name, (name, *t.aliases))), None)

    def _by_pattern(self, reference: str) -> str | None:
        """A pattern comes last, so that it never hides a model that exists."""
        for name, table in self._config.models.items():
            if any(fnmatchcase(canonical_name(reference), canonical_name(alias)) for alias in table.aliases):
                return name
        return None

    def _from_config(self, name: str) -> Model:
        if error := next((error for key, error in self._unset.items() if key[:2] == ("models", name)), None):
            raise ConfigError(error)
        settings = self._config.models[name]
        model = self._find(settings.source or name, settings, settings.source is not None)
        if model is None:
            raise NotFoundError(
                f'Model "{name}" is in the config, but "{settings.source or name}" is not on this machine.',
                f"Correct its `source`, or pull it. {self._plugins.inactive()}".strip(),
            )
        if settings.source is None:
            return model
        # Clients take equal digests for one model, and two tables may give one file different settings.
        digest = hashlib.sha256(f"{model.digest} {name}".encode()).hexdigest()
        return structs.replace(model, name=name, digest=digest)

    def _find(self, reference: str, settings: ModelSettings, allow_paths: bool) -> Model | None:
        if (model := self._ask_plugins(reference, allow_paths)) is None:
            return None
        if settings.draft:
            draft = self._ask_plugins(self.source_of(settings.draft), allow_paths=True)
            if draft is None or not draft.files:
                cause = f'The draft model "{settings.draft}" is not on this machine.'
                raise NotFoundError(cause, "Correct `draft`, or pull it.")
            model = structs.replace(model, draft=draft.files[0])
        model, tables = _with_settings(model, settings), self._plugins.manifests.values()
        return stamped(model, (table.model_settings for table in tables))

    def _ask_plugins(self, reference: str, allow_paths: bool) -> Model | None:
        """A resolver that is broken, unlike one that refuses a model, must not hide the others' models."""
        given = {"config": self._config, "reference": reference, "allow_paths": allow_paths}
        for plugin in self._plugins.implementers(_RESOLVE):
            try:
                model: Model | None = self._plugins.call(plugin, _RESOLVE, **given)
                if model is not None:
                    return model
            except MoorageError:
                raise
            except PLUGIN_FAULTS as error:
                self._plugins.report_exception(plugin, _RESOLVE, error)
        return None

    def _not_found(self, reference: str, caller: Caller) -> MoorageError:
        names = {canonical_name(m.name): m.name for m in self.list_models()[0] if caller.may_use(m.name)}
        near = difflib.get_close_matches(canonical_name(reference), names, n=1, cutoff=0.75)
        guess = f'Did you mean "{names[near[0]]}"? ' if near else ""
        remedy = f"{guess}`moorage list` shows what is here; `moorage pull` gets more."
        return NotFoundError(f'Model "{reference}" not found.', remedy)


def _with_settings(model: Model, settings: ModelSettings) -> Model:
    projector, details = settings.projector or model.projector, model.details
    capabilities = [c for c in details.capabilities if c != "vision"]
    if settings.pooling:
        capabilities = ["rerank" if settings.pooling == "rank" else "embedding"]
    sees = (projector or "vision" in details.capabilities) and settings.vision
    details = structs.replace(details, capabilities=(*capabilities, *(["vision"] if sees else [])))
    return structs.replace(model, settings=settings, projector=projector, details=details)
