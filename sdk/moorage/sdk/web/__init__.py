"""What dialects and other HTTP routes share. It imports Starlette: import it inside the routes' hook.

`json_route` makes a route whose handler is given an `Exchange`. The handler reads the body as a `Wire`
struct, asks the host, and answers with `json_response` or a `Stream`.
"""

from moorage.sdk.web._body import decode_json, read_json
from moorage.sdk.web._disconnects import while_connected
from moorage.sdk.web._exchange import Exchange, caller_of, json_route
from moorage.sdk.web._fields import FieldReader, Harmless, NoLora, NoTemplate, Wire, ignored, quoted, refused
from moorage.sdk.web._replies import Answer, Part, ReplyReader, json_object
from moorage.sdk.web._responses import floats, json_response, plain_error, reply_headers
from moorage.sdk.web._streams import NDJSON, SSE, Stream, json_line, sse_comment, sse_data, sse_event

__all__ = [
    "NDJSON",
    "SSE",
    "Answer",
    "Exchange",
    "FieldReader",
    "Harmless",
    "NoLora",
    "NoTemplate",
    "Part",
    "ReplyReader",
    "Stream",
    "Wire",
    "caller_of",
    "decode_json",
    "floats",
    "ignored",
    "json_line",
    "json_object",
    "json_response",
    "json_route",
    "plain_error",
    "quoted",
    "read_json",
    "refused",
    "reply_headers",
    "sse_comment",
    "sse_data",
    "sse_event",
    "while_connected",
]
