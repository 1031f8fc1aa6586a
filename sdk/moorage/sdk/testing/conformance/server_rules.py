"""Rules for the hooks that run in the server and the command line."""

import inspect
import re
import socket
import tempfile
from argparse import ArgumentParser
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from moorage import sdk
from moorage.sdk.testing.conformance.rules import NotApplicableError, Subject, require, typed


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
        arguments = {"config": subject.config, "reference": model.name, "allow_paths": False}
        require(
            subject.registry.first("moorage_resolve_model", **arguments), f'"{model.name}" does not resolve'
        )


async def keeps_to_the_allowed_hosts(subject: Subject, host: sdk.Host) -> None:
    with socket.socket() as unanswered, tempfile.TemporaryDirectory() as folder, suppress(sdk.ForbiddenError):
        unanswered.bind(("127.0.0.1", 0))
        reference = f"127.0.0.1:{unanswered.getsockname()[1]}/owner/model"
        work = subject.call(host=host, reference=reference, allowed_hosts=(), folder=folder)
        if work is not None:
            await (work if inspect.isawaitable(work) else anext(work))
        require(work is None, "it went to a host that is not allowed")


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


RULES: dict[str, Sequence[Callable[[Subject, sdk.Host], Awaitable[None]]]] = {
    "moorage_find_backends": [its_backends_compute_right_answers],
    "moorage_resolve_model": [passes_on_an_unknown_name, takes_no_path_from_a_client],
    "moorage_list_models": [lists_only_what_resolves],
    "moorage_fetch_model": [keeps_to_the_allowed_hosts],
    "moorage_preview_model": [keeps_to_the_allowed_hosts],
    "moorage_default_settings": [sets_nothing_from_an_empty_environment],
    "moorage_register_routes": [gives_sound_routes],
    "moorage_register_commands": [gives_sound_commands],
    "moorage_observe": [hears_every_event_and_ignores_new_kinds],
}
