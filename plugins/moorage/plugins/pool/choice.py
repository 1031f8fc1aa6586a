"""What members say of themselves, and the choice of one for a request. It has no I/O and no clock."""

import zlib
from collections.abc import Collection, Iterable
from datetime import datetime

from msgspec import Struct, structs

from moorage.sdk import ModelDetails

_HANDOFF_SECONDS = 0.005
_BATCHED_SHARE = 0.25
"""How much one more reply in the same batch slows the others. One of another model costs 1."""
_IDLE_SHARE = 0.05
"""An idle model may soon be busy, so new models spread over the members."""
_WASTE_WEIGHT = 4
"""An eviction, or a prompt that is computed again, costs other requests their time and their caches too."""


class Listing(Struct, frozen=True, kw_only=True):
    """What the other members need in order to list a model."""

    name: str
    aliases: tuple[str, ...]
    digest: str
    size_bytes: int
    modified: datetime
    details: ModelDetails


class Offer(Struct, frozen=True, kw_only=True):
    """A model on one member."""

    slots: int
    tokens_per_second: float
    prompt_tokens_per_second: float
    load_seconds: float
    measured: bool = False
    """Whether `tokens_per_second` comes from its replies. Otherwise it is an estimate."""
    loaded: bool = False
    fits: bool = True
    """Whether it can be loaded without evicting another."""
    failing: bool = False
    """Whether it has lately failed to load or crashed."""
    requests: int = 0
    """Those that are running or waiting, apart from background work."""
    background: int = 0


class Report(Struct, frozen=True, kw_only=True):
    """One member. Its dicts go by the models' canonical names."""

    url: str
    offers: dict[str, Offer]
    listings: dict[str, Listing] = {}
    prefixes: frozenset[int] = frozenset()
    """Keyed hashes of the prompts that it has lately computed."""
    process: int = 0
    """A random number, which tells two servers that claim one URL apart."""
    draining: bool = False
    devices: tuple[str, ...] = ()
    total_bytes: int = 0
    free_bytes: int = 0
    """Of its GPUs' memory, or of its RAM if it has no GPU."""

    def with_job(self, job: "Job") -> "Report":
        """What it will say once the job has reached it."""
        offer = self.offers[job.model]
        counts = {
            "requests": offer.requests + (not job.background),
            "background": offer.background + job.background,
        }
        return structs.replace(self, offers=self.offers | {job.model: structs.replace(offer, **counts)})


class Job(Struct, frozen=True, kw_only=True):
    """A request, without its text."""

    model: str
    prompt_tokens: int
    reply_tokens: int
    prefixes: tuple[tuple[int, int], ...] = ()
    """The hash and the tokens of each of the prompt's prefixes, the shortest first."""
    background: bool = False


def choose(reports: Iterable[Report], job: Job, here: str, avoided: Collection[str] = ()) -> Report | None:
    """The member with the least expected time. One that is `avoided`, draining or failing comes last."""

    def rank(report: Report) -> tuple[bool, float, int]:
        offer, seconds = report.offers[job.model], expected_seconds(report, job)
        if offer.loaded and report.url != here:
            seconds += _HANDOFF_SECONDS
        # Every member breaks a tie in the same way, so that a model that all are asked for loads only once.
        order = zlib.crc32(f"{job.model} {report.url}".encode())
        return report.url in avoided or report.draining or offer.failing, seconds, order

    return min((report for report in reports if job.model in report.offers), key=rank, default=None)


def expected_seconds(report: Report, job: Job) -> float:
    offer = report.offers[job.model]
    cached = next((tokens for digest, tokens in reversed(job.prefixes) if digest in report.prefixes), 0)
    prefill = max(job.prompt_tokens - cached, 0) / offer.prompt_tokens_per_second
    ahead = offer.requests + job.background * offer.background
    rounds = 1 + max(ahead + 1 - offer.slots, 0) / offer.slots
    work = (_WASTE_WEIGHT * prefill + job.reply_tokens / offer.tokens_per_second) * rounds
    return _load_seconds(report, job) + work * slowdown(report, job.model, ahead)


def slowdown(report: Report, model: str, ahead: int) -> float:
    """How many times slower a reply runs beside `ahead` others of its model than on an idle member."""
    others = (offer for name, offer in report.offers.items() if name != model)
    shares = sum(1 if offer.requests else _IDLE_SHARE * offer.loaded for offer in others)
    return (1 + shares) * (1 + _BATCHED_SHARE * min(ahead, report.offers[model].slots - 1))


def _load_seconds(report: Report, job: Job) -> float:
    """An evicted model must first finish its requests, and will have to be loaded again."""
    offer = report.offers[job.model]
    if offer.loaded or offer.requests or offer.background:
        return 0
    victims = [other for other in report.offers.values() if other.loaded or other.requests]
    if offer.fits and all(other.loaded for other in victims):
        return offer.load_seconds
    evictions = (v.load_seconds + v.requests * job.reply_tokens / v.tokens_per_second for v in victims)
    return _WASTE_WEIGHT * (offer.load_seconds + min(evictions, default=0))
