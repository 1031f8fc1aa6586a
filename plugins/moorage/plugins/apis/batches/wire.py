"""The bodies and queries of the routes."""

from typing import Annotated, Any, Literal

from msgspec import Meta, field

from moorage.sdk.web import Wire

Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]], Meta(max_length=16)
]


class ExpiresAfter(Wire, kw_only=True):
    anchor: Literal["created_at"] = "created_at"
    seconds: Annotated[int, Meta(ge=1, lt=2**31)] | None = None


class BatchBody(Wire, kw_only=True):
    input_file_id: str
    endpoint: Literal[
        "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/rerank"
    ]
    completion_window: Annotated[str, Meta(pattern=r"^[1-9][0-9]{0,3}[smhd]\Z")] | None = None
    metadata: Metadata | None = None
    output_expires_after: ExpiresAfter = field(default_factory=ExpiresAfter)


class MessageRequest(Wire, kw_only=True):
    custom_id: str
    params: dict[str, Any]


class MessageBatchBody(Wire, kw_only=True):
    requests: tuple[MessageRequest, ...]


class FileForm(Wire, kw_only=True):
    purpose: Literal["batch"]
    seconds: Annotated[int, Meta(ge=1, lt=2**31)] | None = field(name="expires_after[seconds]", default=None)


class ListQuery(Wire, kw_only=True):
    limit: Annotated[int, Meta(ge=1, le=10_000)] | None = None
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""
    after: str = ""
    after_id: str = ""
    before_id: str = ""
