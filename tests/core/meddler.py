"""A plugin that treats a request by the name of its model, and has one external model, `parrot`."""

from datetime import UTC, datetime

from msgspec.structs import replace

from moorage import sdk

DONE = sdk.Finished(reason="stop", usage=sdk.Usage())


class Keys(sdk.Settings):
    says: sdk.Bytes = 0

    def __post_init__(self):
        if self.says == 13:
            raise ValueError("that is unlucky")


manifest = sdk.Manifest(model_settings=Keys)


class Parrot(sdk.ExternalModel):
    def __init__(self, says, seen):
        self.says, self.seen = says, seen

    async def serve(self, request, caller):
        yield sdk.Started()
        yield sdk.Text(f"{self.says} for {len(request.input.messages)} messages")
        yield DONE

    async def close(self):
        self.seen.append("closed")


async def shout(request, call_next):
    yield sdk.Warned("seen", f"Saw {request.kind}.")
    async for event in call_next(request):
        yield sdk.Text(event.text.upper()) if isinstance(event, sdk.Text) else event


async def canned(request, call_next):
    yield sdk.Text("No.")
    yield DONE


async def again(request, call_next):
    for events in [call_next(replace(request, model="absent")), call_next(request), call_next(request)]:
        async for event in events:
            yield event


async def first_word(request, call_next):
    async for event in call_next(request):
        yield event
        if isinstance(event, sdk.Text):
            break
    yield DONE


async def mute(request, call_next):
    yield sdk.Heartbeat()


async def refuse(request, call_next):
    raise sdk.RateLimitError("Not now.", retry_after=7)


TREATMENTS = {
    "shout": shout,
    "canned": canned,
    "again": again,
    "first-word": first_word,
    "mute": mute,
    "refuse": refuse,
    "raise": lambda *_: 1 / 0,
}


@sdk.hookimpl
async def moorage_lifespan():
    yield []


@sdk.hookimpl
def moorage_wrap_request(request, call_next):
    treat = TREATMENTS.get(request.model)
    return treat and treat(replace(request, model="toy"), call_next)


@sdk.hookimpl
def moorage_resolve_model(reference):
    if reference != "parrot":
        return None
    details, then = sdk.ModelDetails(format="parrot"), datetime.fromtimestamp(0, UTC)
    return sdk.Model(name="parrot", files=(), digest="0" * 64, size_bytes=0, modified=then, details=details)


@sdk.hookimpl
def moorage_open_model(model, state):
    says = model.settings.plugin_settings(Keys).says
    return Parrot(says, state) if says else None


@sdk.hookimpl
def moorage_observe(event, state):
    state.append(event)


@sdk.hookimpl
def moorage_register_routes(state):
    from moorage.sdk.web import json_response

    async def seen(_):
        return json_response(state)

    return [sdk.Route(path="/seen", handler=seen)]
