"""The model of a request that names none, as those of llama-server's clients do."""

from contextlib import suppress

from moorage.sdk import BadRequestError, Caller, Capability, ForbiddenError, Host, NotFoundError

__all__ = ["implied_model"]


async def implied_model(host: Host, caller: Caller, capability: Capability) -> str:
    """Of the models that have `capability`: the first that the config preloads, or else the only one."""
    for name in (name for name, settings in host.config.models.items() if settings.preload):
        with suppress(NotFoundError, ForbiddenError):
            if capability in (await host.resolve(name, caller)).details.capabilities:
                return name
    able = [model.name for model in await host.models(caller) if capability in model.details.capabilities]
    if len(able) == 1:
        return able[0]
    raise BadRequestError(
        f'"model" is required, as {len(able) or "no"} models here have the capability "{capability}".',
        "Name one, or give one `preload = true` in the config.",
        field="model",
    )
