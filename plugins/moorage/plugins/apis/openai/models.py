"""/v1/models."""

from starlette.requests import Request
from starlette.responses import Response

from moorage.sdk import Host, Model
from moorage.sdk.web import caller_of, json_response


async def list_all(host: Host, request: Request) -> Response:
    models = await host.models(caller_of(request))
    return json_response({"object": "list", "data": [_describe(model) for model in models]})


async def retrieve(host: Host, request: Request) -> Response:
    return json_response(_describe(await host.resolve(request.path_params["name"], caller_of(request))))


def _describe(model: Model) -> dict[str, object]:
    """Agents look for the context under OpenRouter's name, vLLM's or llama-server's."""
    trained = model.details.context_length or None
    context = model.settings.context or trained
    return {
        "id": model.name,
        "object": "model",
        "created": int(model.modified.timestamp()),
        "owned_by": "moorage",
        "context_length": context,
        "max_model_len": context,
        "meta": {"n_ctx": context, "n_ctx_train": trained},
    }
