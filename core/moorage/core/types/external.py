"""A model that takes whole requests: one that another program serves, or a plugin by itself."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Mapping, Sequence

from moorage.core.errors import MoorageError, Problem
from moorage.core.types.events import Event, Result, Warned
from moorage.core.types.hardware import Device
from moorage.core.types.placement import UNMEASURED, Placement
from moorage.core.types.requests import Caller, Request, estimate_prompt_tokens


class ExternalModel(ABC):
    """A model that takes whole requests: one that another program serves, or a plugin by itself.

    It lives on the server's event loop: do not block. Until `start`, it must hold nothing.
    """

    memory: int | None = 0
    """The bytes that it will take on its devices. 0: it needs none here. None: it needs them to itself."""
    pid: int = 0
    warnings: Sequence[Warned] = ()
    """What every reply must say of it."""
    problems: Sequence[Problem] = ()
    """What is wrong with it now, for `/health`."""

    async def start(self, devices: Sequence[Device], environment: Mapping[str, str]) -> Placement:
        """Return once it is ready, with what it was measured to hold.

        `devices` are the CPU and the GPUs that it may use, with their free memory now that core has made
        room; `environment` shows a process just those. Both are empty if its `memory` is 0.
        """
        return UNMEASURED

    @abstractmethod
    def serve(self, request: Request, caller: Caller) -> AsyncIterator[Event | Result]:
        """A reply's events, from `Started` to `Finished`; or the `Result` of a request that has no stream.

        The model's options and system prompt are in the request. Raise `BadRequestError` for a kind of
        request that it cannot serve. The iterator is closed if the caller leaves, or if it yields
        nothing for ten times `stall_timeout`. It is not advanced while the caller is far behind.
        """

    def estimate_prompt(self, request: Request) -> int:
        """The tokens to charge for a request that is abandoned before its prompt has been counted."""
        return estimate_prompt_tokens(request)

    async def wait(self) -> MoorageError:
        """Return only if it ends unasked, with the reason. The next request then opens it again."""
        import asyncio  # which a probe should not pay for

        return await asyncio.Future[MoorageError]()

    async def close(self) -> None:  # noqa: B027
        """Free all that it holds. Also called after a `start` that failed or was cancelled."""
