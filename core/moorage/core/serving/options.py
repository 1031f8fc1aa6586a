"""Lays a request over the config and the model, and says where the request had to yield."""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from msgspec import structs

from moorage.core.errors import BadRequestError, TooLargeError
from moorage.core.placement.candidates import has_gpus
from moorage.core.serving.access import load_options
from moorage.core.serving.embedding_prompts import missing_prompts, with_prompt
from moorage.core.serving.instances import LoadRequest, ModelInstance, RunnerInstance
from moorage.core.types.events import Warned
from moorage.core.types.models import Model
from moorage.core.types.options import Options
from moorage.core.types.requests import (
    Caller,
    Chat,
    EmbedRequest,
    GenerateRequest,
    Image,
    Message,
    Request,
    RerankRequest,
    images_of,
)
from moorage.core.types.settings import Config, Limits

_ONLY_A_VALUE = re.compile(r"\s*\{\{[^{}]*\}\}\s*")


def drop_old_images(request: Request, limit: int) -> Request:
    """A conversation over the limit loses its oldest, several at a time so that its cached prefix lasts."""
    if not isinstance(request, GenerateRequest) or not isinstance(chat := request.input, Chat):
        return request
    latest = max((at for at, message in enumerate(chat.messages) if message.role == "assistant"), default=0)
    old, step = len(images_of(Chat(messages=chat.messages[:latest]))), max(limit // 4, 1)
    if (dropped := min(math.ceil((len(images_of(chat)) - limit) / step) * step, old)) <= 0:
        return request
    numbers = itertools.count()

    def kept(part: str | Image) -> str | Image:
        return "[image not shown]" if isinstance(part, Image) and next(numbers) < dropped else part

    messages = tuple(structs.replace(m, content=tuple(map(kept, m.content))) for m in chat.messages)
    said = f"The conversation has more than {limit} images, so placeholders stand for its oldest {dropped}."
    warnings = (*request.warnings, Warned("images_truncated", said))
    return structs.replace(request, input=structs.replace(chat, messages=messages), warnings=warnings)


def check_limits(request: Request, limits: Limits) -> None:
    stop = request.options.stop or ()
    counts = {
        "stop_strings": (len(stop), "stop strings"),
        "stop_length": (max(map(len, stop), default=0), "characters in a stop string"),
    }
    if isinstance(request, GenerateRequest):
        counts["images"] = len(images_of(request.input)), "images"
    elif isinstance(request, EmbedRequest | RerankRequest):
        texts = request.inputs if isinstance(request, EmbedRequest) else request.documents
        counts["inputs"] = len(texts), "inputs"
        if not texts:
            raise BadRequestError("The request has no inputs.", "Send at least one text.")
    for key, (count, noun) in counts.items():
        if count > (limit := getattr(limits, key)):
            raise TooLargeError(
                f"The request has {count:,} {noun}, and the limit is {limit:,}.",
                f"Send fewer, or raise `{key}` under [limits] in the config.",
            )


def check_lora(request: Request, model: Model, instance: ModelInstance) -> None:
    if not isinstance(request, GenerateRequest) or not request.lora:
        return
    if not instance.swaps_adapters:
        cause = f'Model "{model.name}" cannot change its adapters for one request.'
        raise BadRequestError(cause, "Leave `lora` out, and set `adapters` in the config.", field="lora")
    count = len(model.all_adapters)
    if (unknown := max(each.id for each in request.lora)) >= count:
        remedy = f"Use an id from 0 to {count - 1}." if count else "Give it `adapters` in the config."
        raise BadRequestError(f'Model "{model.name}" has no adapter {unknown}.', remedy, field="lora")


def resolve(request: Request, model: Model, caller: Caller) -> Request:
    """The request with the model's options, system prompt and opening turns, and the config's `overflow`."""
    overflow, asked = model.settings.overflow, load_options(request.options, caller)
    changes: dict[str, Any] = {"options": asked.over(model.settings.options.over(model.options))}
    if isinstance(request, GenerateRequest):
        changes["overflow"] = overflow or request.overflow
        if isinstance(request.input, Chat):
            changes["input"] = _resolve_chat(request.input, model, changes["options"])
    elif isinstance(request, EmbedRequest | RerankRequest):
        own_length = request.max_input_tokens or getattr(request, "max_document_tokens", None)
        if overflow and not (own_length and request.truncate):  # A length that it asks for is no overflow.
            changes["truncate"] = overflow == "truncate"
    request = structs.replace(request, **changes)
    return with_prompt(request, model) if isinstance(request, EmbedRequest) else request


def _resolve_chat(chat: Chat, model: Model, options: Options) -> Chat:
    own = chat.messages[:1] if chat.messages and chat.messages[0].role == "system" else ()
    system = own or ((Message(role="system", content=(model.system,)),) if model.system else ())
    think = bool(options.think) if chat.think is None and options.think is not None else chat.think
    return structs.replace(
        chat,
        messages=(*system, *model.messages, *chat.messages[len(own) :]),
        tools=tuple({tool.name: tool for tool in chat.tools}.values()),
        think=think,
        effort=chat.effort or (options.think if think and isinstance(options.think, str) else None),
    )


def load_request(model: Model, options: Options, config: Config, caller: Caller) -> LoadRequest:
    """What to load for a request: its resolved `options` fill in only what the config leaves open."""
    settings = model.settings
    gpu_layers = settings.gpu_layers
    if gpu_layers is None and settings.placement == "auto" and (options.num_gpu or 0) >= 0:
        gpu_layers = options.num_gpu
    threads, batch = settings.threads or options.num_thread or None, settings.batch or options.num_batch
    settings = structs.replace(settings, gpu_layers=gpu_layers, threads=threads, batch=batch)
    capabilities = model.details.capabilities
    if "completion" not in capabilities and ("embedding" in capabilities or "rerank" in capabilities):
        options = settings.options.over(model.options)  # a request's own `num_ctx` limits only its inputs
    return LoadRequest(model, settings, options.num_ctx or config.server.default_context, caller)


def warnings(
    asked: Request, model: Model, instance: ModelInstance, caller: Caller, *, waited_for_load: bool
) -> Iterator[Warned]:
    """All that is known to be amiss before a request runs."""
    yield from instance.load.warnings if waited_for_load else ()
    yield from asked.warnings
    yield from instance.warnings(model.name)
    yield from (Warned(problem.code, f"{problem.message} {problem.remedy}") for problem in model.problems)
    if isinstance(instance, RunnerInstance):
        yield from _overridden_load_options(load_options(asked.options, caller), model, instance)
        if load_options(asked.options, caller) != asked.options:
            why = "they would set the speed for every key, so only an admin key may give them"
            yield Warned("option_overridden", f"num_thread and num_batch have no effect: {why}.")
    if isinstance(asked, EmbedRequest | RerankRequest) and _has_own_template(model):
        message = f'The template of model "{model.name}" has no effect: texts are read as they are sent.'
        yield Warned("option_overridden", f"{message} Put any prefix in each text.")
    yield from missing_prompts(asked, model) if isinstance(asked, EmbedRequest) else ()
    if isinstance(asked, GenerateRequest) and isinstance(asked.input, Chat):
        last = {tool.name: tool for tool in asked.input.tools}
        if name := next((tool.name for tool in asked.input.tools if tool != last[tool.name]), None):
            yield Warned("tool_redefined", f'Different tools are named "{name:.80}", so the last is used.')
    wanted, pinned, kept = asked.keep_alive, model.settings.keep_alive, instance.names[model.name].keep_alive
    if pinned is not None and wanted is not None and (wanted > pinned or not wanted):
        yield _overridden("keep_alive", _duration(wanted), _duration(pinned), key="keep_alive")
    elif pinned is None and wanted is not None and wanted != kept and not caller.admin:
        why = "only an admin key may shorten another key's, or exceed the server's default"
        message = f"keep_alive is {_duration(kept)}, not {_duration(wanted)}: {why}."
        yield Warned("option_overridden", message)


def _has_own_template(model: Model) -> bool:
    """A stored template that holds nothing but the prompt would change nothing."""
    return bool(model.settings.template or (model.template and not _ONLY_A_VALUE.fullmatch(model.template)))


def _duration(seconds: float) -> str:
    return "forever" if math.isinf(seconds) else f"{seconds:g} s"


def _overridden_load_options(asked: Options, model: Model, instance: RunnerInstance) -> Iterator[Warned]:
    settings, placement, layout = model.settings, instance.placement, instance.plan.plan.layout
    if asked.num_ctx and asked.num_ctx > placement.context:
        if settings.context:
            yield _overridden("num_ctx", asked.num_ctx, placement.context, key="context")
        elif instance.grows:
            why = "the model was trained on no more"
            yield Warned("option_overridden", f"num_ctx is {placement.context}, not {asked.num_ctx}: {why}.")
    layers = min(asked.num_gpu, placement.layers) if asked.num_gpu is not None else -1
    key = "placement" if settings.placement != "auto" else settings.gpu_layers is not None and "gpu_layers"
    if 0 <= layers != placement.gpu_layers and (has_gpus(instance.plan.offered) or key == "placement"):
        yield _overridden("num_gpu", asked.num_gpu, placement.gpu_layers, key=key)
    if asked.num_thread and asked.num_thread != layout.threads:
        yield _overridden("num_thread", asked.num_thread, layout.threads, key=settings.threads and "threads")
    if asked.num_batch and asked.num_batch != layout.batch:
        got = layout.batch or "the engine's default"
        yield _overridden("num_batch", asked.num_batch, got, key=settings.batch and "batch")


def _overridden(option: str, asked: object, got: object, key: object) -> Warned:
    """`key` is the config key that won, if one did."""
    why = f"`{key}` is set in the config" if key else "the model is loaded so, and is not reloaded for it"
    return Warned("option_overridden", f"{option} is {got}, not the {asked} that was asked for: {why}.")
