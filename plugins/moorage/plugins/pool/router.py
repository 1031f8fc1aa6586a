"""The path of a request through the pool: choose a member, and choose again if it fails before answering."""

from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial

from msgspec import structs

from moorage.plugins.pool.choice import Job, Report, choose
from moorage.plugins.pool.directory import Directory
from moorage.plugins.pool.handoff import Sender, UnreachableError
from moorage.plugins.pool.jobs import job_of
from moorage.plugins.pool.local import LocalMember
from moorage.plugins.pool.secret import Secret
from moorage.plugins.pool.stand_ins import find
from moorage.sdk import (
    Caller,
    EmbedRequest,
    Event,
    Events,
    Failed,
    Heartbeat,
    Host,
    MoorageError,
    NotFoundError,
    Request,
    Result,
    Started,
    UnavailableError,
    Warned,
    canonical_name,
    log,
)

_TRIES = 3
_RECENT_PROMPTS = 1024
_DEGRADED = Warned(
    "pool_degraded", "This member cannot reach Valkey, so it counts only its own use of quotas."
)


class Router:
    def __init__(
        self, host: Host, local: LocalMember, directory: Directory, sender: Sender, secret: Secret
    ) -> None:
        self._host, self._local, self._directory = host, local, directory
        self._sender, self._secret = sender, secret
        self._prompts: dict[str, str] = {}
        """The member of each recent `prompt_id`. Its other choices follow, and are charged for it once."""

    async def route(
        self, request: Request, caller: Caller, call_next: Callable[[Request], Events]
    ) -> AsyncIterator[Event | Result]:
        await self._directory.refresh()
        if self._directory.is_degraded:
            yield _DEGRADED
        job = job_of(await self._model(request.model, caller), request, caller, self._secret)
        if clash := self._name_clash(job.model):
            if isinstance(request, EmbedRequest):
                cause = f"{clash} Their embeddings cannot be compared."
                raise MoorageError(cause, "Give the members one model, or give the models different names.")
            yield Warned("pool_models_differ", clash)
        prompt, tried = getattr(request, "prompt_id", ""), list[str]()
        member = self._choose(job, tried, prompt) or self._local.report()
        while True:
            tried.append(member.url)
            self._remember(prompt, member)
            if listing := member.listings.get(job.model):  # An alias may be only another member's.
                request = structs.replace(request, model=listing.name)
            if member.url == self._local.url:
                events = self._local.run(job, partial(call_next, request))
            else:
                events = self._hand_on(member, request, caller, job)
            async with aclosing(_held_until_answered(events)) as answer:
                async for event, is_untouched in answer:
                    if (
                        is_untouched
                        and _may_succeed_elsewhere(event)
                        and (other := self._choose(job, tried, prompt))
                    ):
                        break
                    yield event
                else:
                    return
            assert isinstance(event, Failed)
            yield Warned("member_failed", f"The request went to another member. {event.cause}")
            member = other

    def _remember(self, prompt: str, member: Report) -> None:
        if prompt:
            self._prompts[prompt] = member.url
        if len(self._prompts) > _RECENT_PROMPTS:
            del self._prompts[next(iter(self._prompts))]

    async def _model(self, reference: str, caller: Caller) -> str:
        """The canonical name. Only a spelling that no member has published needs a look at the disk."""
        listings = (*self._local.listings.values(), *self._directory.listings())
        try:
            found = find(listings, reference, patterns=False) or await self._host.resolve(reference, caller)
        except NotFoundError as error:
            if not self._directory.is_degraded:
                raise
            cause = f"{error.cause} This member cannot reach Valkey, to learn whether another has it."
            raise UnavailableError(cause, "Try again, or ask another member.") from error
        return canonical_name(found.name)

    def _name_clash(self, model: str) -> str | None:
        holders = self._directory.holders(model)
        if len({listing.architecture for listing in holders.values()}) < 2:
            return None
        return f'"{model}" names different models on {", ".join(sorted(holders))}.'

    def _choose(self, job: Job, tried: list[str], prompt: str) -> Report | None:
        if len(tried) >= _TRIES:
            return None
        reports = [
            each for each in (self._local.report(), *self._directory.others.values()) if each.url not in tried
        ]
        if own := self._local.listings.get(job.model):  # A name keeps the meaning that it has here.
            reports = [r for r in reports if r.listings.get(job.model, own).architecture == own.architecture]
        reports = [each for each in reports if each.url == self._prompts.get(prompt)] or reports
        return choose(reports, job, self._local.url, self._directory.avoided())

    async def _hand_on(
        self, member: Report, request: Request, caller: Caller, job: Job
    ) -> AsyncGenerator[Event | Result, None]:
        self._directory.note_job(member.url, job)
        event = None
        try:
            async with aclosing(self._sender.send(member.url, request, caller, job)) as events:
                async for event in events:
                    yield event
        except UnreachableError as error:
            log.warning("member_unreachable", member=member.url, error=str(error))
            self._directory.note_unreachable(member.url, str(error))
            fault, remedy = "stopped answering", "Send the request again."
            if event is None:
                fault = f"does not answer {self._local.name}"
                remedy += " If that member is running, its `advertise` may be wrong; see /health."
            cause = f"Member {member.url.partition('://')[2]} of the pool {fault}."
            yield UnavailableError(cause, remedy, retry_after=1).event()


async def _held_until_answered(
    events: AsyncGenerator[Event | Result, None],
) -> AsyncGenerator[tuple[Event | Result, bool], None]:
    """Each event, and whether the client has yet to get any of this reply.

    `Started` waits for the first token. Until then another member can take over; and since no header has been
    sent, so can the load balancer if this member dies.
    """
    held: list[Event] | None = []
    async with aclosing(events):
        async for event in events:
            if held is None or isinstance(event, Heartbeat | Failed):
                yield event, held is not None
            elif isinstance(event, Started | Warned):
                held.append(event)
            else:
                for each in (*held, event):
                    yield each, False
                held = None


def _may_succeed_elsewhere(event: Event | Result) -> bool:
    """A crash is left out: the request may be its cause, and would then crash every member."""
    return isinstance(event, Failed) and isinstance(event.error(), UnavailableError | NotFoundError)
