"""Finds models by name, in the config and through the plugins, and lays the config over them."""

import difflib
import hashlib
from fnmatch import fnmatchcase

from msgspec import structs

from moorage.core.errors import MoorageError, NotFoundError, Problem
from moorage.core.registry import Registry
from moorage.core.types.models import Model
from moorage.core.types.settings import Config, ModelSettings

_LONGEST_NAME = 4096


def canonical(name: str) -> str:
    """Names ignore case, and `:latest` is optional."""
    return name.strip().lower().removesuffix(":latest")


class Catalog:
    """Its methods read the disk: call them on a worker thread."""

    def __init__(self, config: Config, registry: Registry) -> None:
        self._config = config
        self._registry = registry

    def resolve(self, reference: str, *, allow_paths: bool) -> Model:
        if not reference.strip() or len(reference) > _LONGEST_NAME or "\0" in reference:
            raise NotFoundError("That is not a model's name.", "Name one from `moorage list`.")
        name = self._configured(reference)
        model = None if name else self._find(reference, self._config.defaults, allow_paths=allow_paths)
        name = name or (self._configured(model.name) if model else self._by_pattern(reference))
        if name:
            return self._from_config(name)
        if model is None:
            raise self._not_found(reference)
        return model

    def models(self) -> tuple[list[Model], list[Problem]]:
        """Every model by its own name, and a problem for each configured one that cannot be found."""
        listed: dict[str, Model] = {}
        problems = []
        for name in self._config.models:
            try:
                listed[canonical(name)] = self._from_config(name)
            except MoorageError as error:
                problems.append(Problem(code="model_missing", message=error.cause, remedy=error.remedy))
        for _, models in self._registry.each("moorage_list_models", config=self._config):
            for model in models:
                listed.setdefault(
                    canonical(model.name), structs.replace(model, settings=self._config.defaults)
                )
        return list(listed.values()), problems

    def source_of(self, reference: str) -> str:
        """What must be fetched for `reference` to resolve."""
        name = self._configured(reference)
        return (self._config.models[name].source or name) if name else reference

    def settings_for(self, reference: str) -> ModelSettings:
        name = self._configured(reference)
        return self._config.models[name] if name else self._config.defaults

    def _configured(self, reference: str) -> str | None:
        wanted = canonical(reference)
        tables = self._config.models.items()
        return next(
            (name for name, table in tables if wanted in map(canonical, (name, *table.aliases))), None
        )

    def _by_pattern(self, reference: str) -> str | None:
        """A pattern comes last, so that it never hides a model that exists."""
        for name, table in self._config.models.items():
            if any(fnmatchcase(canonical(reference), canonical(alias)) for alias in table.aliases):
                return name
        return None

    def _from_config(self, name: str) -> Model:
        settings = self._config.models[name]
        source = settings.source or name
        model = self._find(source, settings, allow_paths=settings.source is not None)
        if model is None:
            raise NotFoundError(
                f'Model "{name}" is in the config, but "{source}" is not on this machine.',
                f"Correct its `source`, or pull it. {self._registry.absentees()}".strip(),
            )
        if settings.source is None:
            return model
        # Clients take equal digests for one model, and two tables may give one file different settings.
        digest = hashlib.sha256(f"{model.digest} {name}".encode()).hexdigest()
        return structs.replace(model, name=name, digest=digest)

    def _find(self, reference: str, settings: ModelSettings, *, allow_paths: bool) -> Model | None:
        model = self._ask(reference, allow_paths)
        if model is None:
            return None
        draft = model.draft
        if settings.draft:
            found = self._ask(settings.draft, allow_paths=True)
            if found is None:
                raise NotFoundError(
                    f'The draft model "{settings.draft}" is not on this machine.',
                    "Correct `draft`, or pull it.",
                )
            draft = found.files[0]
        projector, details = settings.projector or model.projector, model.details
        capabilities = [c for c in details.capabilities if c != "vision"]
        sees = (projector or "vision" in details.capabilities) and settings.vision
        details = structs.replace(details, capabilities=(*capabilities, *(["vision"] if sees else [])))
        return structs.replace(model, settings=settings, draft=draft, projector=projector, details=details)

    def _ask(self, reference: str, allow_paths: bool) -> Model | None:
        """A resolver that is broken, unlike one that refuses a model, must not hide the others' models."""
        hook = "moorage_resolve_model"
        for plugin in self._registry.implementers(hook):
            try:
                model: Model | None = self._registry.one(
                    plugin, hook, config=self._config, reference=reference, allow_paths=allow_paths
                )
            except MoorageError:
                raise
            except Exception as error:
                self._registry.raised(plugin, hook, error)
            else:
                if model is not None:
                    return model
        return None

    def _not_found(self, reference: str) -> MoorageError:
        if not self._registry.implementers("moorage_resolve_model"):
            return self._registry.missing("moorage_resolve_model", f'find model "{reference}"')
        names = {canonical(model.name): model.name for model in self.models()[0]}
        near = difflib.get_close_matches(canonical(reference), names, n=1, cutoff=0.75)
        guess = f'Did you mean "{names[near[0]]}"? ' if near else ""
        return NotFoundError(
            f'Model "{reference}" not found.',
            f"{guess}`moorage list` shows what is here; `moorage pull` gets more.",
        )
