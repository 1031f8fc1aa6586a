"""/api/show: all that is known of a model without loading it."""

import asyncio
from datetime import UTC
from typing import Any

from msgspec import structs
from starlette.responses import Response

from moorage.plugins.apis.ollama import requests, wire
from moorage.plugins.apis.ollama.listing import details_of
from moorage.plugins.apis.ollama.replies import listed
from moorage.sdk import Model, Options
from moorage.sdk.gguf import Header, LongArray, read_header
from moorage.sdk.store import render_modelfile, render_parameters
from moorage.sdk.web import Exchange, json_response, reply_headers

_TEMPLATE_KEY = "tokenizer.chat_template"
_INFILL_NOTE = "A request's .Suffix is filled in with the model's own markers."


async def show(exchange: Exchange) -> Response:
    body = exchange.read(wire.ShowBody)
    warnings = exchange.warnings()
    model = await exchange.host.resolve(requests.model_name(body), exchange.caller)
    model = structs.replace(model, system=body.system or model.system)
    options = _options(model, exchange.host.config.server.default_context)
    description = await asyncio.to_thread(_describe, model, options)
    if exchange.caller.admin:  # a Modelfile names paths on the server
        description["modelfile"] = render_modelfile(model)
    return json_response(description | listed(warnings), reply_headers(None, warnings))


def _options(model: Model, default_context: int | None) -> Options:
    """Those that a request would get. Clients size their prompts by `num_ctx`, so a pinned one shows."""
    options = model.settings.options.over(model.options)
    return structs.replace(options, num_ctx=model.settings.context or options.num_ctx or default_context)


def _describe(model: Model, options: Options) -> dict[str, Any]:
    header = read_header(model.files[0]) if model.details.format == "gguf" else None
    description = {
        "license": model.license,
        "parameters": render_parameters(options),
        "template": _template(model, header),
        "system": model.system,
        "messages": [{"role": message.role, "content": message.text} for message in model.messages],
        "details": details_of(model.details),
        "model_info": _summary(model) | (_metadata(header) if header else {}),
        "capabilities": model.details.capabilities,
        "modified_at": model.modified.astimezone(UTC),
    }
    if header:
        description["tensors"] = [
            {"name": tensor.name, "type": tensor.type, "shape": tensor.shape} for tensor in header.tensors
        ]
    if header and model.projector:
        description["projector_info"] = _metadata(read_header(model.projector))
    return description


def _template(model: Model, header: Header | None) -> str:
    template = model.settings.template or model.template or (header.text(_TEMPLATE_KEY) if header else "")
    if "insert" not in model.details.capabilities or ".Suffix" in template:
        return template
    # Editors offer fill-in-the-middle only where they find this word. A comment changes no prompt.
    return template + (f"{{# {_INFILL_NOTE} #}}" if "{%" in template else f"{{{{/* {_INFILL_NOTE} */}}}}")


def _summary(model: Model) -> dict[str, Any]:
    """The keys that clients rely on, whatever the model's format."""
    details = model.details
    return {
        "general.architecture": details.family,
        "general.parameter_count": details.parameters,
        f"{details.family}.context_length": details.context_length,
        f"{details.family}.embedding_length": details.embedding_length,
    }


def _metadata(header: Header) -> dict[str, Any]:
    return {
        key: None if isinstance(value, LongArray) else value
        for key, value in header.metadata.items()
        if not key.startswith(_TEMPLATE_KEY)
    }
