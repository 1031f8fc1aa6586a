"""Ollama's routes for managing models, and the two by which the command line reads another machine's."""

import asyncio
import contextlib
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from msgspec import field
from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.sources.library import upkeep
from moorage.plugins.sources.library.cards import FullCard, cards_of
from moorage.plugins.sources.library.model_spec import NOT_HONOURED, ModelSpec
from moorage.plugins.sources.library.progress import progress_response
from moorage.plugins.sources.library.uploads import has_blob, upload_blob
from moorage.plugins.sources.translation.renderers import RENDERERS
from moorage.sdk import BadRequestError, Host, MoorageError, NotFoundError, Route, Warned, reporting
from moorage.sdk.store import DEFAULT_HOST, HUB_HOST, Name, StoredMessage, StoreReader
from moorage.sdk.web import (
    Exchange,
    Harmless,
    Wire,
    caller_of,
    ignored,
    json_response,
    json_route,
    plain_error,
    refused,
    reply_headers,
)


class NotImplementedHereError(MoorageError):
    code, status = "not_implemented", 501


class _Named(Wire, kw_only=True):
    model: str = ""
    name: str = ""
    """The older spelling of `model`."""

    @property
    def reference(self) -> str:
        if not (self.model or self.name):
            raise BadRequestError('"model" is required.', "Add it to the request.", field="model")
        return self.model or self.name


class _Pull(_Named, kw_only=True):
    stream: bool = True
    insecure: bool = False
    username: Annotated[Any, ignored("Only public models can be pulled from a registry.")] = None
    password: Harmless = None


class _Create(_Named, kw_only=True, rename={"base": "from"}):
    stream: bool = True
    base: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    adapters: dict[str, str] = field(default_factory=dict)
    draft_files: dict[str, str] = field(default_factory=dict)
    template: str | None = None
    system: str | None = None
    license: str | list[str] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    messages: list[StoredMessage] = field(default_factory=list)
    quantize: str | None = None
    quantization: str | None = None
    """The older spelling of `quantize`."""
    renderer: str | None = None
    parser: Annotated[Any, ignored(NOT_HONOURED["PARSER"])] = None
    requires: Annotated[Any, ignored(NOT_HONOURED["REQUIRES"])] = None
    info: Annotated[Any, ignored("A model's details are read from its weights.")] = None
    draft_quantize: Annotated[Any, ignored("Quantise the draft model first.")] = None
    remote_host: Annotated[Any, refused("Moorage runs models on its own machine.")] = None
    modelfile: Annotated[Any, refused("Send `from` or `files`, as Ollama has asked since 0.5.5.")] = None
    path: Annotated[Any, refused("Upload files to /api/blobs, and name them in `files`.")] = None


class _Delete(_Named, kw_only=True):
    translation: bool = False
    """Whether freeing only a translated copy will do. Ollama's clients would call the model deleted."""


class _Copy(Wire, kw_only=True):
    source: str
    destination: str


def routes(host: Host) -> list[Route]:
    admin = partial(json_route, host, access="admin")
    blob = partial(Route, path="/api/blobs/{digest}", access="admin", on_error=plain_error)
    return [
        admin("/api/pull", _pull),
        admin("/api/create", _create),
        admin("/api/copy", _copy),
        admin("/api/delete", _delete, method="DELETE"),
        admin("/api/push", _push),
        blob(handler=partial(has_blob, host), methods=("HEAD",)),
        blob(handler=partial(upload_blob, host), methods=("POST",), uploads=True),
        Route(path="/moorage/store", handler=partial(_store, host), on_error=plain_error),
        Route(path="/moorage/models", handler=partial(_models, host), on_error=plain_error),
    ]


async def _pull(exchange: Exchange) -> Response:
    body = exchange.read(_Pull)
    warnings, reference = exchange.warnings(), body.reference
    name = Name.parse(reference)
    if body.insecure and name and name.host not in (DEFAULT_HOST, HUB_HOST) and "://" not in reference:
        reference = f"http://{reference}"
    return await progress_response(
        exchange.host.fetch(reference, exchange.caller), warnings, stream=body.stream
    )


async def _create(exchange: Exchange) -> Response:
    body = exchange.read(_Create)
    name, store = Name.require(body.reference), StoreReader.own(exchange.host.config)
    if bool(body.base) == bool(body.files):
        raise BadRequestError(
            "Exactly one of `from` and `files` is needed.", "Name a model, or uploaded blobs."
        )
    spec = ModelSpec(
        base=body.base,
        files=_uploaded(store, body.files),
        adapters=_uploaded(store, body.adapters),
        draft=_uploaded(store, body.draft_files),
        template=body.template,
        system=body.system,
        licenses=[body.license] if isinstance(body.license, str) else body.license,
        messages=body.messages,
        quantization=body.quantize or body.quantization,
    )
    if body.renderer in RENDERERS:
        spec.renderer = body.renderer
    elif body.renderer:
        spec.warnings.append(f'"renderer" has no effect. {NOT_HONOURED["RENDERER"]}')
    spec.set_parameters({key: value for key, value in body.parameters.items() if value is not None})
    while spec.warnings:
        exchange.fields.warn("unsupported_field", spec.warnings.pop(0))
    warnings = exchange.warnings()
    steps = reporting(partial(upkeep.create, exchange.host, exchange.caller, name, spec))
    return await progress_response(steps, warnings, stream=body.stream)


async def _copy(exchange: Exchange) -> Response:
    body = exchange.read(_Copy)
    warnings, target = exchange.warnings(), Name.require(body.destination)
    said = await upkeep.copy(exchange.host, exchange.caller, body.source, target)
    lost = (Warned("settings_not_copied", message) for message in said)
    return Response(headers=reply_headers(None, (*warnings, *lost)))


async def _delete(exchange: Exchange) -> Response:
    body = exchange.read(_Delete)
    reference, headers = body.reference, reply_headers(None, exchange.warnings())
    done = await upkeep.remove(exchange.host, exchange.caller, reference, translation=body.translation)
    with contextlib.suppress(NotFoundError):
        await exchange.host.unload(reference, exchange.caller)
    return json_response({"status": done}, headers=headers)


async def _push(exchange: Exchange) -> Response:
    raise NotImplementedHereError(
        "Pushing is not supported.", "Upload the GGUF file to Hugging Face, or push it with Ollama."
    )


async def _store(host: Host, request: Request) -> Response:
    return json_response({"id": StoreReader.own(host.config).identity()})


async def _models(host: Host, request: Request) -> Response:
    caller = caller_of(request)
    if (reference := request.query_params.get("name")) is None:
        return json_response({"models": [card.shown_to(caller) for card in await cards_of(host, caller)]})
    model = await host.resolve(reference, caller)
    card = await asyncio.to_thread(FullCard.of, model, StoreReader.own(host.config))
    return json_response(card.shown_to(caller))


def _uploaded(store: StoreReader, digests: Mapping[str, str]) -> dict[str, Path]:
    """A client's file names are only ever labels."""
    for file, digest in digests.items():
        if not store.holds(digest):
            raise BadRequestError(f"{file!r:.100} has not been uploaded.", f"POST it to /api/blobs/{digest}.")
    return {file.replace("\\", "/"): store.blob(digest) for file, digest in digests.items()}
