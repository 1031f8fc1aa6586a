"""The bodies of the routes under `/moorage/`."""

import asyncio
from datetime import datetime
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, structs

from moorage.sdk import (
    AdapterScale,
    CacheType,
    Caller,
    Chat,
    EmbedRequest,
    GenerateRequest,
    Host,
    Image,
    JsonFormat,
    Message,
    Model,
    ModelDetails,
    Options,
    Problem,
    Request,
)
from moorage.sdk.config import parse_seconds
from moorage.sdk.gguf import read_header
from moorage.sdk.store import render_modelfile
from moorage.sdk.web import NoLora, NoTemplate, Wire

Think = bool | Literal["low", "medium", "high", "max"] | None


class Named(Wire, kw_only=True):
    model: str


class PlanBody(Named, kw_only=True):
    context: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    parallel: Annotated[int, Meta(ge=1, le=64)] | None = None
    kv_cache: CacheType | None = None


class TokenizeBody(Named, kw_only=True):
    text: str


class DetokenizeBody(Named, kw_only=True):
    tokens: list[Annotated[int, Meta(ge=0, le=2**31 - 1)]]


class LoadBody(Named, kw_only=True):
    options: Options = Options()
    keep_alive: float | str | None = None
    lora: NoLora = None

    def request(self) -> Request:
        seconds = None if self.keep_alive is None else parse_seconds(self.keep_alive)
        return Request(model=self.model, options=self.options, keep_alive=seconds)


class ChatMessage(Wire, kw_only=True):
    role: Literal["system", "user", "assistant"]
    content: str = ""
    thinking: str = ""
    images: tuple[bytes, ...] = ()

    def message(self) -> Message:
        content: tuple[str | Image, ...] = (*map(Image, self.images), self.content)
        return Message(role=self.role, content=content, thinking=self.thinking)


class ChatBody(LoadBody, kw_only=True):
    messages: tuple[ChatMessage, ...]
    format: Literal["json"] | dict[str, Any] | None = None
    think: Think = None
    lora: tuple[AdapterScale, ...] = ()

    def request(self) -> GenerateRequest:
        chat = Chat(
            messages=tuple(turn.message() for turn in self.messages),
            think=None if self.think is None else bool(self.think),
            effort=self.think if isinstance(self.think, str) else None,
        )
        schema = self.format if isinstance(self.format, dict) else None
        return GenerateRequest(
            **structs.asdict(super().request()),
            input=chat,
            format=None if self.format is None else JsonFormat(schema),
            overflow="truncate",
            lora=self.lora,
        )


class EmbedBody(LoadBody, kw_only=True):
    text: str
    truncate: bool = True
    dimensions: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    template: NoTemplate = None

    def request(self) -> EmbedRequest:
        common = structs.asdict(super().request())
        return EmbedRequest(**common, inputs=(self.text,), truncate=self.truncate, dimensions=self.dimensions)


class Entry(Struct, frozen=True, kw_only=True):
    """A model in the catalog."""

    name: str
    size_bytes: int
    modified: datetime
    details: ModelDetails
    problems: tuple[Problem, ...]

    @classmethod
    def of(cls, model: Model) -> "Entry":
        return Entry(**{field: getattr(model, field) for field in Entry.__struct_fields__})


class Catalog(Struct, frozen=True, kw_only=True):
    models: list[Entry]
    admin: bool
    """Whether the caller may also pull and unload."""


class Description(Entry, frozen=True, kw_only=True):
    options: Options
    system: str
    template: str
    license: str
    messages: tuple[ChatMessage, ...]
    modelfile: str
    """Empty unless the caller is an admin: it names paths on the server."""


async def describe(host: Host, reference: str, caller: Caller) -> Description:
    model = await host.resolve(reference, caller)
    template = model.settings.template or model.template
    if template is None and model.details.format == "gguf" and model.details.family:
        template = (await asyncio.to_thread(read_header, model.files[0])).text("tokenizer.chat_template")
    return Description(
        **structs.asdict(Entry.of(model)),
        options=model.settings.options.over(model.options),
        system=model.system,
        template=template or "",
        license=model.license,
        messages=tuple(ChatMessage(role=m.role, content=m.text) for m in model.messages if m.role != "tool"),
        modelfile=render_modelfile(model) if caller.admin else "",
    )
