"""A virtual model, `auto`: short plain prompts go to a small model, and the rest to a large one."""

import hashlib
from datetime import UTC, datetime

from msgspec import structs

from moorage import sdk


class Settings(sdk.Settings, frozen=True, kw_only=True):
    small: str = "small"
    large: str = "large"
    characters: sdk.Count = 2000
    """A longer prompt goes to the large model."""


manifest = sdk.Manifest(requires=">=0.2", settings=Settings)

AUTO = sdk.Model(
    name="auto",
    files=(),
    digest=hashlib.sha256(b"auto").hexdigest(),
    size_bytes=0,
    modified=datetime.now(UTC),
    details=sdk.ModelDetails(format="router", capabilities=("completion", "tools")),
)


@sdk.hookimpl
def moorage_list_models() -> list[sdk.Model]:
    return [AUTO]


@sdk.hookimpl
def moorage_resolve_model(reference: str) -> sdk.Model | None:
    return AUTO if sdk.canonical_name(reference) == AUTO.name else None


@sdk.hookimpl
def moorage_wrap_request(host: sdk.Host, request: sdk.Request, call_next):
    if sdk.canonical_name(request.model) != AUTO.name:
        return None
    settings = host.config.plugin_settings("router", Settings)
    match getattr(request, "input", None):
        case sdk.Chat(messages=messages, tools=tools):
            is_hard = bool(tools) or sum(len(message.text) for message in messages) > settings.characters
        case sdk.Completion(text=text):
            is_hard = len(text) > settings.characters
        case _:
            is_hard = False
    return call_next(structs.replace(request, model=settings.large if is_hard else settings.small))
