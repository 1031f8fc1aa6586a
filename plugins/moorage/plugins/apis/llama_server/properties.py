"""/props and /lora-adapters: what a client may learn of a model without loading it."""

import asyncio
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.llama_server.prompts import MEDIA_MARKER
from moorage.sdk import VERSION, BadRequestError, Host, Model
from moorage.sdk.gguf import read_header
from moorage.sdk.web import caller_of, json_response


async def properties(host: Host, request: Request) -> Response:
    caller = caller_of(request)
    model = await _model_of(host, request)
    settings, path = model.settings, next(iter(model.files), "")
    template = settings.template
    if template is None and model.details.format == "gguf":  # clients read Jinja; a stored template may be Go
        template = (await asyncio.to_thread(read_header, path)).text("tokenizer.chat_template")
    return json_response(
        {
            "default_generation_settings": {
                "n_ctx": settings.context or model.details.context_length,
                "params": settings.options.over(model.options),
            },
            "total_slots": settings.parallel,
            "model_alias": model.name,
            "model_path": path if caller.admin else Path(path).name,
            "chat_template": template or "",
            "modalities": {"vision": "vision" in model.details.capabilities, "audio": False},
            "media_marker": MEDIA_MARKER,
            "build_info": f"moorage-{VERSION}",
            "is_sleeping": all(loaded.name != model.name for loaded in host.status().models),
        }
    )


async def adapters(host: Host, request: Request) -> Response:
    if request.method == "POST":
        cause = "Scales cannot be set for everyone at once, since that would change other clients' answers."
        raise BadRequestError(cause, 'Send "lora" with each request, or set `adapters` in the config.')
    is_admin, model = caller_of(request).admin, await _model_of(host, request)
    return json_response(
        [
            {"id": at, "path": each.path if is_admin else Path(each.path).name, "scale": each.scale}
            for at, each in enumerate(model.all_adapters)
        ]
    )


async def _model_of(host: Host, request: Request) -> Model:
    caller = caller_of(request)
    name = request.query_params.get("model") or await implied_model(host, caller, "completion")
    return await host.resolve(name, caller)
