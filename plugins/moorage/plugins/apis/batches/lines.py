"""From an uploaded file, or a list of requests, to a job's lines. A fault in one line is that line's."""

import io
import json
import zlib
from collections.abc import Iterable, Iterator
from itertools import count
from typing import IO, Any

import msgspec
from msgspec import Raw, Struct, structs

from moorage.plugins.apis.batches.records import Batch, Job, Line
from moorage.plugins.apis.batches.settings import BatchSettings
from moorage.sdk import BadRequestError, Config, MoorageError, TooLargeError, format_bytes
from moorage.sdk.web import decode_json, quoted

_MOST_MODELS = 100
_LONGEST_NAME = 512
_PROMPT_FIELDS = ("tools", "system", "instructions", "messages", "input", "prompt", "query")
"""In the order in which a prompt has them."""
_BLOCK_BYTES = 32

Entries = Iterable[tuple[int, bytes]]
"""Each line's number and JSON."""


def file_entries(file: IO[bytes], config: Config) -> Entries:
    """Takes any line ending, blank lines, a BOM and UTF-16, which Windows PowerShell writes."""
    encoding = json.detect_encoding(file.read(4))
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    text = io.TextIOWrapper(file, encoding, errors)

    def numbered() -> Iterator[tuple[int, str]]:
        text.seek(0)
        return ((at, entry) for at, line in enumerate(text, 1) if (entry := line.strip("\ufeff \t\n")))

    limit = BatchSettings.of(config).lines
    for seen, _ in enumerate(numbered(), 1):
        _check_count(seen, limit)
    return ((number, entry.encode(errors=errors)) for number, entry in numbered())


def listed_entries(body: bytes, config: Config) -> Entries:
    """The items of `requests`. They stay unparsed, since `decode_json` refuses a body with so many values."""
    seen, limit = count(1), BatchSettings.of(config).lines

    class Entry(Struct):
        custom_id: Raw = Raw(b"null")
        params: Raw = Raw(b"null")

        def __post_init__(self) -> None:
            _check_count(next(seen), limit)

    class Body(Struct):
        requests: list[Entry]

    try:
        entries: Any = msgspec.json.decode(body, type=Body).requests
    except (msgspec.DecodeError, UnicodeError, RecursionError):  # The usual reader repairs or explains it.
        entries = decode_json(body, config.limits.nesting)[0].get("requests")
        if not isinstance(entries, list):
            raise BadRequestError('"requests" is required.', "Give a list.", field="requests") from None
        _check_count(len(entries), limit)
    return enumerate(map(msgspec.json.encode, entries))


def read_lines(job: Job, entries: Entries, config: Config) -> Iterator[tuple[Line, MoorageError | None]]:
    """Each line, with its fault if it has one. It sets the job's `models`."""
    ids: set[str] = set()
    for number, data in entries:
        line = Line(number=number, data=data)
        try:
            entry = decode_json(data, config.limits.nesting)[0]
            line = structs.replace(line, custom_id=(custom_id := _name(entry, "custom_id")))
            if custom_id in ids:
                raise BadRequestError(
                    f"An earlier request has the custom_id {quoted(custom_id)}.", "Change it."
                )
            ids.add(custom_id)
            if len(data) > config.limits.body:
                cause = f"The request is over the limit of {format_bytes(config.limits.body)}."
                raise TooLargeError(cause, "Send less, or raise `body` under [limits] in the config.")
            body = body_of(job, entry)
            line = structs.replace(line, model=_name(body, "model"), prefix=_prefix(body))
        except MoorageError as error:
            yield line, error
            continue
        if line.model not in job.models:
            job.models.append(line.model)
        if len(job.models) > _MOST_MODELS:
            raise TooLargeError(f"The batch names over {_MOST_MODELS} models.", "Split it.")
        yield line, None


def body_of(job: Job, entry: dict[str, Any]) -> dict[str, Any]:
    """What a line would have sent to the job's endpoint."""
    field = "body" if isinstance(job, Batch) else "params"
    if not isinstance(body := entry.get(field), dict):
        raise BadRequestError(f'"{field}" is required.', "Give the request as an object.", field=field)
    for name, wanted in (("method", "POST"), ("url", job.endpoint)):
        if (found := entry.get(name, wanted)) != wanted:
            raise BadRequestError(f'"{name}" is {quoted(found)}.', f"This batch takes {wanted}.", field=name)
    if any(name.lower() == "stream" and value for name, value in body.items()):
        raise BadRequestError("A reply in a batch cannot be streamed.", 'Leave "stream" out.', field="stream")
    # Thousands of stored responses would push the key's conversations out of the store.
    return {"store": False} | body if job.endpoint == "/v1/responses" else body


def _name(parent: dict[str, Any], field: str) -> str:
    if not isinstance(name := parent.get(field), str) or not 0 < len(name) <= _LONGEST_NAME:
        remedy = f"Give a string of 1 to {_LONGEST_NAME} characters."
        raise BadRequestError(f'"{field}" is missing or not valid.', remedy, field=field)
    return name


def _prefix(body: dict[str, Any]) -> bytes:
    """A hash for each block of the prompt, which keeps shared starts together in an eighth of the room."""
    text = msgspec.json.encode([body.get(name) for name in _PROMPT_FIELDS], order="sorted")
    blocks = (text[at : at + _BLOCK_BYTES] for at in range(0, min(len(text), 2**16), _BLOCK_BYTES))
    return b"".join(zlib.crc32(block).to_bytes(4) for block in blocks)


def _check_count(lines: int, limit: int) -> None:
    if lines > limit:
        remedy = "Split it, or raise `lines` under [plugins.batches]."
        raise TooLargeError(f"The batch has over {limit:,} requests.", remedy)
