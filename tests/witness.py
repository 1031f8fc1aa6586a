"""A plugin whose model says what it was sent, so that two clients' requests can be compared.

`think` has it think first, `warn` earns a warning, `endless` never ends, `muse` never ends its
thinking, a first line of `fail` is refused, and `say TEXT` says just that.
"""

import asyncio
from datetime import UTC, datetime

from moorage import sdk


def model(name, *capabilities):
    details = sdk.ModelDetails(format="witness", context_length=4096, capabilities=capabilities)
    when = datetime.fromtimestamp(0, UTC)
    return sdk.Model(
        name=name,
        files=(),
        digest=name.encode().hex().ljust(64, "0"),
        size_bytes=0,
        modified=when,
        details=details,
    )


MODELS = {
    "witness": model("witness", "completion", "vision", "thinking"),
    "blind": model("blind", "completion"),
}


def testimony(request):
    chat, options = request.input, request.options
    turns = [
        f"{m.role}{'+image' * sum(isinstance(part, sdk.Image) for part in m.content)}={m.text.strip()!r}"
        for m in chat.messages
        if m.role != "assistant"
    ]
    settings = {"temperature": options.temperature, "stop": options.stop, "effort": chat.effort}
    flags = {"nothink": chat.think is False, "json": request.format}
    return " ".join(
        [*turns, *(f"{k}={v}" for k, v in settings.items() if v is not None), *filter(flags.get, flags)]
    )


class Witness(sdk.ExternalModel):
    async def serve(self, request, caller):
        last = request.input.messages[-1].text
        if last.startswith("fail\n"):
            raise sdk.BadRequestError("It was told to fail.", "Tell it otherwise.")
        yield sdk.Started(prompt_tokens=40)
        if last == "think":
            yield sdk.Thinking("Let me see.")
        while last in ("endless", "muse"):
            yield sdk.Text("on ") if last == "endless" else sdk.Thinking("hm ")
            await asyncio.sleep(0.05)
        if last == "warn":
            yield sdk.Warned("doubt", "<b>Mind</b> the gap.")
        text = last.removeprefix("say ") if last.startswith("say ") else testimony(request)
        for start in range(0, len(text), 3):
            yield sdk.Text(text[start : start + 3])
        counts = {"prompt_tokens": 40, "cached_tokens": 30, "completion_tokens": 5}
        seconds = {"prompt_seconds": 0.1, "completion_seconds": 0.25}
        yield sdk.Finished(reason="stop", usage=sdk.Usage(**counts, **seconds))


@sdk.hookimpl
def moorage_list_models():
    return list(MODELS.values())


@sdk.hookimpl
def moorage_resolve_model(reference):
    return MODELS.get(sdk.canonical_name(reference))


@sdk.hookimpl
def moorage_open_model(model):
    return Witness() if model.details.format == "witness" else None
