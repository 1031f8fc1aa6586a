"""The progress of a pull or a create, as Ollama's clients read it."""

import contextlib
from collections.abc import AsyncGenerator, AsyncIterator

from starlette.responses import Response

from moorage.sdk import Progress, Warned
from moorage.sdk.web import NDJSON, Stream, json_line, json_response, reply_headers


async def progress_response(
    steps: AsyncIterator[Progress], warnings: tuple[Warned, ...], *, stream: bool
) -> Response:
    headers, said = reply_headers(None, warnings), [warning.message for warning in warnings]

    def success() -> dict[str, object]:
        return {"status": "success", "warnings": said} if said else {"status": "success"}

    def note(step: Progress) -> dict[str, object]:
        if step.status.startswith("warning: "):
            said.append(step.status.removeprefix("warning: "))
        sizes = {"total": step.total, "completed": step.completed} if step.total else {}
        return {"status": step.status, **({"digest": step.digest} if step.digest else {}), **sizes}

    first = await anext(steps, None)  # a refusal that needs no work gets its own status code
    if not stream:
        async for step in _chain(first, steps):
            note(step)
        return json_response(success(), headers=headers)

    async def lines() -> AsyncGenerator[bytes, None]:
        async with contextlib.aclosing(_chain(first, steps)) as chained:
            async for step in chained:
                yield json_line(note(step))
        for warning in warnings:  # clients drop `warnings`, but they do show a status
            yield json_line({"status": f"warning: {warning.message}"})
        yield json_line(success())

    return Stream(lines(), NDJSON, lambda error: json_line({"error": str(error)}), headers)


async def _chain(first: Progress | None, rest: AsyncIterator[Progress]) -> AsyncGenerator[Progress, None]:
    try:
        if first is not None:
            yield first
        async for step in rest:
            yield step
    finally:
        if isinstance(rest, AsyncGenerator):
            await rest.aclose()
