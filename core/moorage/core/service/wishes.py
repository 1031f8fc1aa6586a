"""Lays a request over the config and the model, and says where the request had to yield."""

import math
from collections.abc import Iterator

from msgspec import structs

from moorage.core.errors import BadRequestError, TooLargeError
from moorage.core.placing.probes import Wish
from moorage.core.service.berth import Berth
from moorage.core.types.events import Warned
from moorage.core.types.models import Model
from moorage.core.types.options import Options
from moorage.core.types.requests import (
    Chat,
    EmbedRequest,
    GenerateRequest,
    Image,
    Message,
    Request,
    RerankRequest,
)
from moorage.core.types.settings import Limits, ServerSettings


def effective_options(asked: Options, model: Model) -> Options:
    return asked.over(model.settings.options.over(model.options))


def wish_for(model: Model, asked: Options, server: ServerSettings) -> Wish:
    """What to load for a request: its options fill in only what the config leaves open."""
    options, settings = effective_options(asked, model), model.settings
    gpu_layers = settings.gpu_layers
    if gpu_layers is None and settings.placement == "auto" and (options.num_gpu or 0) >= 0:
        gpu_layers = options.num_gpu
    settings = structs.replace(
        settings,
        gpu_layers=gpu_layers,
        threads=settings.threads or options.num_thread or None,
        batch=settings.batch or options.num_batch,
    )
    return Wish(structs.replace(model, settings=settings), options.num_ctx or server.default_context)


def completed(request: GenerateRequest, model: Model) -> GenerateRequest:
    """The request with the model's own options, system prompt and opening turns."""
    source = request.input
    if isinstance(source, Chat) and (model.system or model.messages):
        given = source.messages
        own = given[:1] if given and given[0].role == "system" else ()
        system = own or ((Message(role="system", content=(model.system,)),) if model.system else ())
        source = structs.replace(source, messages=(*system, *model.messages, *given[len(own) :]))
    options = effective_options(request.options, model)
    return structs.replace(
        request, input=source, options=options, overflow=model.settings.overflow or request.overflow
    )


def yielded(request: Request, model: Model, berth: Berth) -> Iterator[Warned]:
    """A warning for each option that got less than it asked for."""
    asked, settings, placement = request.options, model.settings, berth.placement
    layout = berth.choice.plan.layout

    def warning(option: str, value: object, got: object, key: str, configured: bool) -> Warned:
        why = (
            f"`{key}` is set in the config"
            if configured
            else "the model is loaded so, and is not reloaded for it"
        )
        return Warned("option_overridden", f"{option} is {got}, not the {value} that was asked for: {why}.")

    if asked.num_ctx and asked.num_ctx > placement.context:
        if settings.context:
            yield warning("num_ctx", asked.num_ctx, placement.context, "context", configured=True)
        elif berth.choice.shape.has_kv_cache:
            message = (
                f"num_ctx is {placement.context}, not {asked.num_ctx}: the model was trained on no more."
            )
            yield Warned("option_overridden", message)
    wanted = min(asked.num_gpu, placement.layers) if asked.num_gpu is not None else -1
    if (
        wanted >= 0
        and wanted != placement.gpu_layers
        and (berth.choice.candidate.has_gpus or settings.placement != "auto")
    ):
        key = "gpu_layers" if settings.placement == "auto" else "placement"
        configured = settings.gpu_layers is not None or settings.placement != "auto"
        yield warning("num_gpu", asked.num_gpu, placement.gpu_layers, key, configured)
    if asked.num_thread and asked.num_thread != layout.threads:
        yield warning("num_thread", asked.num_thread, layout.threads, "threads", settings.threads is not None)
    if asked.num_batch and asked.num_batch != layout.batch:
        got = layout.batch or "the engine's default"
        yield warning("num_batch", asked.num_batch, got, "batch", settings.batch is not None)
    pinned = settings.keep_alive
    if (
        pinned is not None
        and request.keep_alive is not None
        and (request.keep_alive > pinned or not request.keep_alive)
    ):
        yield warning(
            "keep_alive", _duration(request.keep_alive), _duration(pinned), "keep_alive", configured=True
        )


def check_limits(request: Request, limits: Limits) -> None:
    stop = request.options.stop or ()
    _within("stop strings", len(stop), limits.stop_strings, "stop_strings")
    _within("characters in a stop string", max(map(len, stop), default=0), limits.stop_length, "stop_length")
    if isinstance(request, GenerateRequest):
        source = request.input
        parts = [p for m in source.messages for p in m.content] if isinstance(source, Chat) else source.images
        _within("images", sum(isinstance(part, Image) for part in parts), limits.images, "images")
    elif isinstance(request, EmbedRequest | RerankRequest):
        texts = request.inputs if isinstance(request, EmbedRequest) else request.documents
        _within("inputs", len(texts), limits.inputs, "inputs")
        if not texts:
            raise BadRequestError("The request has no inputs.", "Send at least one text.")


def _within(what: str, count: int, limit: int, key: str) -> None:
    if count > limit:
        raise TooLargeError(
            f"The request has {count:,} {what}, and the limit is {limit:,}.",
            f"Send fewer, or raise `{key}` under [limits] in the config.",
        )


def _duration(seconds: float) -> str:
    return "forever" if math.isinf(seconds) else f"{seconds:g} s"
