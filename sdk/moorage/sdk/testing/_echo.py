"""A plugin with one model, `echo`, that needs no weights. It repeats a prompt, a character at a time."""

from collections.abc import AsyncIterator
from datetime import UTC, datetime

from moorage import sdk

_MODEL = sdk.Model(
    name="echo",
    files=(),
    digest="ec40" * 16,
    size_bytes=0,
    modified=datetime.fromtimestamp(0, UTC),
    details=sdk.ModelDetails(format="echo", capabilities=("completion",)),
)


class _Echo(sdk.ExternalModel):
    async def serve(self, request: sdk.Request, caller: sdk.Caller) -> AsyncIterator[sdk.Event]:
        if type(request) is not sdk.GenerateRequest:
            raise sdk.BadRequestError('Model "echo" only generates text.')
        source = request.input
        text = "\n".join(m.text for m in source.messages) if isinstance(source, sdk.Chat) else source.text
        yield sdk.Started(prompt_tokens=len(text))
        for character in text:
            yield sdk.Text(character)
        yield sdk.Finished(
            reason="stop", usage=sdk.Usage(prompt_tokens=len(text), completion_tokens=len(text))
        )


@sdk.hookimpl
def moorage_list_models() -> list[sdk.Model]:
    return [_MODEL]


@sdk.hookimpl
def moorage_resolve_model(reference: str) -> sdk.Model | None:
    return _MODEL if sdk.canonical_name(reference) == _MODEL.name else None


@sdk.hookimpl
def moorage_open_model(model: sdk.Model) -> sdk.ExternalModel | None:
    return _Echo() if model.details.format == "echo" else None
