"""A plugin that hangs or exits where a prompt tells it to, and shows what is left in reference cycles."""

import asyncio
import gc
import sys
from collections import Counter

from starlette.responses import JSONResponse

from moorage import sdk


async def hang():
    await asyncio.sleep(3600)


async def leave():
    sys.exit(3)


async def misbehave(order, request, call_next):
    if order == "hang first":
        await hang()
    if order == "exit":
        sys.exit(3)
    if order == "exit in a task":
        await asyncio.create_task(leave())
    try:
        async for event in call_next(request):
            if order == "hang midway" and isinstance(event, sdk.Text):
                await hang()
            yield event
    finally:
        if order == "hang last":
            await hang()


@sdk.hookimpl
def moorage_wrap_request(request, call_next):
    chat = getattr(request, "input", None)
    first = chat.messages[0].text if isinstance(chat, sdk.Chat) else ""
    if first.startswith("wayward: "):
        return misbehave(first.removeprefix("wayward: "), request, call_next)
    return None


@sdk.hookimpl
async def moorage_authenticate(headers):
    if headers.get("x-wayward") == "hang":
        await hang()
    if headers.get("x-wayward") == "exit":
        sys.exit(3)
    return sdk.Caller(admin=True)


@sdk.hookimpl
def moorage_register_routes():
    async def cycles(_):
        """What only the collector could free, by type. From the first call on, it runs only here."""
        gc.disable()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        gc.set_debug(0)
        found = Counter(type(each).__name__ for each in gc.garbage)
        gc.garbage.clear()
        gc.collect()
        return JSONResponse(found)

    return [sdk.Route(path="/cycles", handler=cycles), sdk.Route(path="/exit", handler=lambda _: leave())]
