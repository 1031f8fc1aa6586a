"""A running server's refusals, as errors of our own."""

from typing import TYPE_CHECKING

from moorage.sdk import ForbiddenError, MoorageError, NotFoundError

if TYPE_CHECKING:
    import httpx

_KINDS: dict[int, type[MoorageError]] = {kind.status: kind for kind in (ForbiddenError, NotFoundError)}


async def checked(response: "httpx.Response") -> "httpx.Response":
    if response.is_error:
        await response.aread()
        try:
            raise _KINDS.get(response.status_code, MoorageError)(response.json()["error"])
        except (ValueError, KeyError):
            raise MoorageError(
                f"The server answered with status {response.status_code}.", "Read its log."
            ) from None
    return response
