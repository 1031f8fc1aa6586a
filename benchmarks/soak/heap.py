"""A plugin that reports what the server's heap holds. Its RSS also counts what is merely fragmented."""

import ctypes
import gc
import sys

from moorage import sdk


class _MallocInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = tuple(
        (name, ctypes.c_size_t)
        for name in "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost".split()  # noqa: SIM905
    )


@sdk.hookimpl
def moorage_register_routes() -> list[sdk.Route]:
    from moorage.sdk.web import json_response

    async def heap(_: object) -> object:
        gc.collect()
        read = ctypes.CDLL(None).mallinfo2
        read.restype = _MallocInfo
        info = read()
        return json_response(
            {"Python objects": sys.getallocatedblocks(), "allocated bytes": info.uordblks + info.hblkhd}
        )

    return [sdk.Route(path="/heap", handler=heap)]
