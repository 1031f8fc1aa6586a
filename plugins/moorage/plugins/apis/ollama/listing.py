"""What the server is, and which models it has: /, /api/version, /api/status, /api/tags and /api/ps."""

from datetime import UTC, datetime
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from moorage.sdk import VERSION, Host, LoadedStatus, Model, ModelDetails
from moorage.sdk.web import caller_of, json_response

API_VERSION = "0.24.0"
"""The release of Ollama whose command line is tested. Clients compare it as integers, to gate features."""

_NEVER = datetime(2318, 1, 1, tzinfo=UTC)
"""Ollama's command line prints "Forever" for a date centuries away."""


async def greet(_request: Request) -> Response:
    """Clients look for these very words."""
    return PlainTextResponse("Ollama is running")


async def version(_request: Request) -> Response:
    return json_response({"version": API_VERSION, "moorage": VERSION})


async def status(_request: Request) -> Response:
    """Clients ask this before they offer cloud models."""
    return json_response({"cloud": {"disabled": True, "source": "config"}})


async def tags(host: Host, request: Request) -> Response:
    models = sorted(await host.models(caller_of(request)), key=lambda model: model.modified, reverse=True)
    return json_response({"models": [_stored(model) for model in models]})


async def loaded(host: Host, _: Request) -> Response:
    return json_response({"models": [_loaded(model) for model in host.status().models]})


def details_of(details: ModelDetails) -> dict[str, Any]:
    return {
        "parent_model": "",
        "format": details.format,
        "family": details.family,
        "families": [details.family] if details.family else [],
        "parameter_size": _parameter_size(details.parameters),
        "quantization_level": details.quantization,
        "context_length": details.context_length,
        "embedding_length": details.embedding_length,
    }


def _stored(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "model": model.name,
        "modified_at": model.modified.astimezone(UTC),
        "size": model.size_bytes,
        "digest": model.digest,
        "details": details_of(model.details),
        "capabilities": model.details.capabilities,
    }


def _loaded(model: LoadedStatus) -> dict[str, Any]:
    placement = model.placement
    # Clients print size_vram / size as the share that runs on GPUs. The input embeddings always stay in
    # RAM, and must not make a model that is wholly on GPUs look as if it had spilled.
    whole = placement.gpu_layers == placement.layers and not placement.cpu_experts
    return {
        "name": model.name,
        "model": model.name,
        "size": placement.gpu_bytes if whole else placement.total_bytes,
        "size_vram": placement.gpu_bytes,
        "digest": model.digest,
        "details": details_of(model.details),
        "expires_at": model.expires_at.astimezone(UTC) if model.expires_at else _NEVER,
        "context_length": placement.context,
        "pid": model.pid,
        "shared_with": model.shared_with,
        "placement": placement,
    }


def _parameter_size(count: int) -> str:
    """As Ollama spells it: `7.6B`, `134.52M`."""
    if count >= 10**9:
        return f"{count / 10**9:.1f}B"
    return f"{count / 10**6:.2f}M" if count >= 10**6 else f"{count / 10**3:.0f}K"
