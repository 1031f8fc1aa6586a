"""/props: what a client may learn of a model without loading it."""

import asyncio
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response

from moorage.plugins.apis.implied import implied_model
from moorage.plugins.apis.llama_server.prompts import MEDIA_MARKER
from moorage.sdk import VERSION, Host
from moorage.sdk.gguf import read_header
from moorage.sdk.web import caller_of, json_response


async def properties(host: Host, request: Request) -> Response:
    caller = caller_of(request)
    name = request.query_params.get("model") or await implied_model(host, caller, "completion")
    model = await host.resolve(name, caller)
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
