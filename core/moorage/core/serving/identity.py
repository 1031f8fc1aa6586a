"""Which models are the same load, and so share one copy of their weights."""

import hashlib

from msgspec import json

from moorage.core.config.sharing import load_settings
from moorage.core.types.models import Model


def same_load(first: Model, second: Model) -> bool:
    """Whether one load serves both, if its engine can swap adapters."""
    return first == second or _identity(first) == _identity(second)


def same_adapters(first: Model, second: Model) -> bool:
    return _adapters(first) == _adapters(second)


def same_definition(first: Model, second: Model) -> bool:
    """Whether both are one name, with the same template, settings and adapters."""

    def definition(model: Model) -> object:
        return model.name, model.digest, model.template, model.settings, model.adapter_stamps

    return definition(first) == definition(second)


def is_rewritten(before: Model, after: Model) -> bool:
    """Whether the same files have new contents, which outdates every name that they were loaded for."""

    def sources(model: Model) -> object:
        return model.files, model.projector, model.draft, model.settings

    return before.stamps != after.stamps and sources(before) == sources(after)


def load_key(model: Model, *, with_adapters: bool = False) -> str:
    """Equal for models that are the `same_load`. It lasts across restarts."""
    facts = _identity(model), _adapters(model) if with_adapters else None
    return hashlib.sha256(json.encode(facts, order="deterministic")).hexdigest()[:32]


def _identity(model: Model) -> object:
    options = model.settings.options.over(model.options)
    pools = [each for each in model.details.capabilities if each in ("embedding", "rerank")]
    # These options are applied by a load. An encoder's context never grows, so its `num_ctx` is one of them.
    load_options = options.num_gpu, options.num_thread, options.num_batch, pools and options.num_ctx
    settings, overrides = load_settings(model.settings), [*model.metadata_overrides.values()]
    return model.stamps, model.details.format, pools, overrides, load_options, settings


def _adapters(model: Model) -> object:
    return model.adapter_stamps, [adapter.scale for adapter in model.all_adapters]
