"""Rules for the hooks that run in the server and the command line."""

import inspect
import re
import socket
import tempfile
from argparse import ArgumentParser
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from moorage import sdk
from moorage.plugins.developer.conformance.rules import STRANGER, NotApplicableError, Subject, require, typed


async def passes_on_an_unknown_name(subject: Subject, _: sdk.Host) -> None:
    found = subject.call(reference="conformance-stranger", allow_paths=True)
    require(found is None, "it resolved a model that does not exist")


async def takes_no_path_from_a_client(subject: Subject, _: sdk.Host) -> None:
    with tempfile.NamedTemporaryFile(suffix=".gguf") as file:
        for path in (file.name, *(subject.model.files if subject.model else ())):
            found = subject.call(reference=path, allow_paths=False)
            require(found is None, "it took a path when allow_paths was false")


async def lists_only_what_resolves(subject: Subject, _: sdk.Host) -> None:
    for model in typed(subject.call() or [], list[sdk.Model]):
        require(
            re.fullmatch("[0-9a-f]{64}", model.digest), f'the digest of "{model.name}" is not 64 hex digits'
        )
        found = subject.answers("moorage_resolve_model", reference=model.name, allow_paths=False)
        require(found, f'"{model.name}" does not resolve')


async def finds_no_stranger(subject: Subject, host: sdk.Host) -> None:
    require(
        subject.call(host=host, key="conformance-stranger") is None, "it found a caller that it never named"
    )


async def accepts_a_sound_template(subject: Subject, _: sdk.Host) -> None:
    subject.call(template="{% for message in messages %}{{ message.content }}{% endfor %}")


async def keeps_to_the_allowed_hosts(subject: Subject, host: sdk.Host) -> None:
    with socket.socket() as unanswered, tempfile.TemporaryDirectory() as folder, suppress(sdk.ForbiddenError):
        unanswered.bind(("127.0.0.1", 0))
        reference = f"127.0.0.1:{unanswered.getsockname()[1]}/owner/model"
        work = subject.call(host=host, reference=reference, allowed_hosts=(), folder=folder)
        if work is not None:
            await (work if inspect.isawaitable(work) else anext(work))
        require(work is None, "it went to a host that is not allowed")


async def leaves_the_model_who_it_is(subject: Subject, host: sdk.Host) -> None:
    if (model := subject.model) is None:
        raise NotApplicableError("it needs a model")
    with tempfile.TemporaryDirectory() as folder:
        if work := subject.call(host=host, model=model, report=lambda _: None, folder=folder):
            prepared = typed(await work, sdk.Model)
            is_same = (prepared.name, prepared.settings) == (model.name, model.settings)
            require(is_same, "it changed the model's name or settings")


async def sets_nothing_from_an_empty_environment(subject: Subject, _: sdk.Host) -> None:
    defaults = typed(subject.call(environment={}) or sdk.DefaultSettings(), sdk.DefaultSettings)
    require(not defaults.problems, f"it reported {defaults.problems}")


async def gives_sound_routes(subject: Subject, host: sdk.Host) -> None:
    for route in subject.call(host=host) or ():
        require(isinstance(route, sdk.Route), f"{route!r} is not a Route")
        require(route.path.startswith("/"), f"{route.path!r} does not start with /")
        require(all(method.isupper() for method in route.methods), f"{route.methods} are not HTTP methods")
        require(callable(route.handler), f"{route.path} has no handler")
        if route.on_error:
            status = route.on_error(sdk.UnauthorizedError("No key.")).status_code
            require(
                status == sdk.UnauthorizedError.status, f"{route.path} answers a missing key with {status}"
            )


async def reads_back_what_it_wrote(subject: Subject, _: sdk.Host) -> None:
    if (shared := subject.call()) is None:
        raise NotApplicableError("it shares nothing from a command")
    await shared.write("conformance", {"a": b"1"}, 10)
    await shared.write("conformance", {"b": b"2"}, 10)
    require(await shared.read("conformance") == {"a": b"1", "b": b"2"}, "it lost or changed an entry")


async def gives_only_pages(subject: Subject, host: sdk.Host) -> None:
    for page in typed(subject.call(host=host) or [], list[sdk.Page]):
        require(
            re.search(r"\bexport\b.*\bdefault\b", page.script, re.S), f'"{page.title}" has no default export'
        )


async def gives_sound_commands(subject: Subject, _: sdk.Host) -> None:
    for command in subject.call() or ():
        require(isinstance(command, sdk.Command), f"{command!r} is not a Command")
        require(
            re.fullmatch(r"[a-z-]+( [a-z-]+)?", command.name), f"{command.name!r} is not one or two words"
        )
        require(command.help, f'"{command.name}" has no help')
        parser = ArgumentParser()
        parser.add_argument("--config")
        if command.configure:
            command.configure(parser)


async def hears_every_event_and_ignores_new_kinds(subject: Subject, _: sdk.Host) -> None:
    placement = sdk.Placement(layers=1, gpu_layers=0, context=1, devices=())
    for event in (
        sdk.RequestEnded(model="", kind="generate", key="", outcome="not_found", usage=sdk.Usage()),
        sdk.ModelLoaded(model="m", cause="request", placement=placement, seconds=0),
        sdk.ContextResized(model="m", cause="prompt", placement=placement),
        sdk.ModelUnloaded(model="m", cause="idle"),
        object(),
    ):
        subject.call(event=event)


async def its_backends_compute_right_answers(subject: Subject, host: sdk.Host) -> None:
    """Core's own validation, of what this plugin finds on this machine."""
    inventory = await host.inventory()
    names = {backend.name for backend in subject.call(devices=inventory.devices) or ()}
    backends = [backend for backend in inventory.backends if backend.name in names]
    devices = [
        d for d in inventory.devices if any(d.id in backend.devices for backend in backends) and d.wanted
    ]
    if not devices:
        raise NotApplicableError("it has no backend for a device of this machine")
    for backend in backends:
        for device in (device for device in devices if device.id in backend.devices):
            causes = " ".join(f"[{p.code}] {p.message}" for p in (*device.problems, *backend.problems))
            require(backend.name in device.backends, f'"{backend.name}" failed on {device.id}: {causes}')


async def starts_and_stops(subject: Subject, host: sdk.Host) -> None:
    life = subject.call(host=host, serving=True)
    if life is not None:
        async with asynccontextmanager(lambda: life)() if inspect.isasyncgen(life) else life:
            pass


async def makes_no_stranger_an_admin(subject: Subject, host: sdk.Host) -> None:
    with suppress(sdk.UnauthorizedError, sdk.ForbiddenError):
        caller = await _settled(subject.call(host=host, headers={}, address="192.0.2.1"))
        require(
            caller is None or not typed(caller, sdk.Caller).admin, "a request with no headers is an admin's"
        )


async def ends_each_kind_of_request_as_it_must(subject: Subject, host: sdk.Host) -> None:
    chat = sdk.Chat(messages=(sdk.Message(role="user", content=("Hello",)),))
    reply = [sdk.Heartbeat(), sdk.Started(), sdk.Text("Hi"), sdk.Finished(reason="stop", usage=sdk.Usage())]
    exchanges: list[tuple[sdk.Request, Sequence[object]]] = [
        (sdk.GenerateRequest(model="m", input=chat), reply),
        (sdk.EmbedRequest(model="m", inputs=("Hello",)), [sdk.Embeddings(vectors=(bytes(4),))]),
        (sdk.Request(model="m"), [sdk.Result()]),
    ]
    for request, events in exchanges:

        async def call_next(_: sdk.Request, events: Sequence[object] = events) -> AsyncIterator[object]:
            for event in events:
                yield event

        with suppress(sdk.MoorageError):
            given = {"request": request, "caller": sdk.Caller(), "call_next": call_next}
            if (answer := await _settled(subject.call(host=host, **given))) is not None:
                ending = type(events[-1])
                ended = any([isinstance(event, ending | sdk.Failed) async for event in answer])
                require(ended, f'it gave no {ending.__name__} for a "{request.kind}" request')


async def opens_only_its_own_models(subject: Subject, host: sdk.Host) -> None:
    require(subject.call(host=host, model=STRANGER) is None, "it opened a model that it cannot know")
    opened = subject.model and subject.call(host=host, model=subject.model)
    require(not opened or isinstance(opened, sdk.ExternalModel), f"{opened!r} is not an ExternalModel")


async def _settled(answer: Any) -> Any:
    return await answer if inspect.isawaitable(answer) else answer


RULES: dict[str, Sequence[Callable[[Subject, sdk.Host], Awaitable[None]]]] = {
    "moorage_lifespan": [starts_and_stops],
    "moorage_authenticate": [makes_no_stranger_an_admin],
    "moorage_find_caller": [finds_no_stranger],
    "moorage_wrap_request": [ends_each_kind_of_request_as_it_must],
    "moorage_share_state": [reads_back_what_it_wrote],
    "moorage_open_model": [opens_only_its_own_models],
    "moorage_find_backends": [its_backends_compute_right_answers],
    "moorage_check_template": [accepts_a_sound_template],
    "moorage_resolve_model": [passes_on_an_unknown_name, takes_no_path_from_a_client],
    "moorage_list_models": [lists_only_what_resolves],
    "moorage_fetch_model": [keeps_to_the_allowed_hosts],
    "moorage_preview_model": [keeps_to_the_allowed_hosts],
    "moorage_prepare_model": [leaves_the_model_who_it_is],
    "moorage_default_settings": [sets_nothing_from_an_empty_environment],
    "moorage_register_routes": [gives_sound_routes],
    "moorage_register_pages": [gives_only_pages],
    "moorage_register_commands": [gives_sound_commands],
    "moorage_observe": [hears_every_event_and_ignores_new_kinds],
}
