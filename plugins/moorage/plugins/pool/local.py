"""This member: the jobs that it runs, the speeds that it measures, and its report."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from contextlib import closing
from typing import Any

from msgspec import structs

from moorage.plugins.pool.choice import Job, Listing, Offer, Report, slowdown
from moorage.plugins.pool.jobs import worth_publishing
from moorage.plugins.pool.stand_ins import FORMAT
from moorage.sdk import (
    CPU,
    Caller,
    Device,
    Event,
    Events,
    Failed,
    Finished,
    Host,
    Model,
    ModelLoaded,
    Result,
    Started,
    Usage,
    canonical_name,
)

SERVER = Caller(admin=True)
_PREFIXES = 1024
_FAILING_SECONDS = 30
_FAILURES = ("no_backend", "out_of_memory", "child_crashed", "child_timeout")
_LEAST_TOKENS = 16
"""Fewer say little about a speed."""
_SMOOTHING = 0.2

# First guesses, for a model that has not run here yet.
_RAM_BANDWIDTH, _GPU_BANDWIDTH, _DISK_BANDWIDTH = 40e9, 300e9, 1e9
_CPU_PREFILL, _GPU_PREFILL = 5, 30
_UNKNOWN_BYTES = 10**9


class LocalMember:
    def __init__(self, host: Host, url: str) -> None:
        self.url, self.name = url, url.partition("://")[2]
        self.process = secrets.randbits(62)
        self.changed = asyncio.Event()
        """Set when the others should hear of something."""
        self._host = host
        self._models: dict[str, Model] = {}
        self.listings: dict[str, Listing] = {}
        self._jobs = Counter[tuple[str, bool]]()
        """By model, and whether they are background work."""
        self._prefixes: dict[int, None] = {}
        """The latest last."""
        self._known: dict[str, dict[str, Any]] = {}
        """By a model's digest, the fields of its offer that have been predicted or measured."""
        self._efficiency = 1.0
        """The last measured speed over its first guess. It corrects the guesses for other models."""
        self._seen_free = self._held_by_others = 0
        """Free memory is read only before a load. What other programs held then is taken to stay."""
        self._failed_at: dict[str, float] = {}

    async def list_models(self) -> None:
        models = [model for model in await self._host.models(SERVER) if model.details.format != FORMAT]
        self._models = {canonical_name(model.name): model for model in models}
        self.listings = {name: _listing(model) for name, model in self._models.items()}

    def report(self) -> Report:
        status = self._host.status(SERVER)
        gpus = [device for device in status.devices if device.usable and device.id != CPU]
        devices = {device.id: device for device in gpus or status.devices if gpus or device.id == CPU}
        placements = [loaded.placement for loaded in status.models if not loaded.shared_with]
        held = sum(use.total_bytes for each in placements for use in each.devices if use.id in devices)
        total = sum(device.total_bytes for device in devices.values())
        if (seen := sum(device.free_bytes for device in devices.values())) != self._seen_free:
            self._seen_free, self._held_by_others = seen, max(total - seen - held, 0)
        free = max(total - held - self._held_by_others, 0)
        loaded = {canonical_name(model.name) for model in status.models}
        has_place = len(placements) < (self._host.config.server.max_loaded_models or len(placements) + 1)
        offers = {
            name: Offer(
                **self._guess(model, gpus, self._efficiency) | self._known.get(model.digest, {}),
                slots=model.settings.parallel,
                loaded=name in loaded,
                fits=has_place and model.size_bytes <= free,
                failing=time.monotonic() < self._failed_at.get(name, -_FAILING_SECONDS) + _FAILING_SECONDS
                or any(problem.severity == "fault" for problem in model.problems),
                requests=self._jobs[name, False],
                background=self._jobs[name, True],
            )
            for name, model in self._models.items()
        }
        return Report(
            url=self.url,
            offers=offers,
            listings=self.listings,
            prefixes=frozenset(self._prefixes),
            process=self.process,
            draining=any(problem.code == "draining" for problem in status.problems),
            devices=tuple(device.name for device in devices.values()),
            total_bytes=total,
            free_bytes=free,
        )

    async def run(self, job: Job, start: Callable[[], Events]) -> AsyncGenerator[Event | Result, None]:
        """The events of a request that runs here, with this member's name in their placement."""
        self._jobs[job.model, job.background] += 1
        self._remember(job)
        self.changed.set()
        try:
            with closing(start()) as events:
                async for event in events:
                    if isinstance(event, Finished | Result) and not job.background:
                        self._measure(job.model, event.usage)
                    elif isinstance(event, Failed) and event.code in _FAILURES:
                        self._failed_at[job.model] = time.monotonic()
                    if isinstance(event, Started | Result):
                        event = structs.replace(
                            event, placement=structs.replace(event.placement, member=self.name)
                        )
                    yield event
        finally:
            self._jobs -= Counter([(job.model, job.background)])
            self.changed.set()

    def note_load(self, event: ModelLoaded) -> None:
        if model := self._models.get(canonical_name(event.model)):
            known = self._known.setdefault(model.digest, {})
            if event.cause != "shared":  # Its weights were loaded already, and next time may not be.
                known["load_seconds"] = event.seconds
            for field in ("tokens_per_second", "prompt_tokens_per_second"):
                if predicted := getattr(event.placement, field):
                    known.setdefault(field, predicted)

    def _remember(self, job: Job) -> None:
        """Background work pushes no conversation out of the cache, and so none out of here."""
        model = self._models.get(job.model)
        for digest in (
            worth_publishing(job) if model and model.settings.prefix_cache and not job.background else ()
        ):
            self._prefixes[digest] = self._prefixes.pop(digest, None)
            if len(self._prefixes) > _PREFIXES:
                del self._prefixes[next(iter(self._prefixes))]

    def _measure(self, name: str, usage: Usage) -> None:
        """Speeds are kept as they would be on an idle member."""
        computed = usage.prompt_tokens - usage.cached_tokens
        if name not in self._models or max(computed, usage.completion_tokens) < _LEAST_TOKENS:
            return
        report, model = self.report(), self._models[name]
        crowding = slowdown(report, name, report.offers[name].requests - 1)
        known = self._known.setdefault(model.digest, {})
        for field, tokens, seconds in (
            ("tokens_per_second", usage.completion_tokens, usage.completion_seconds),
            ("prompt_tokens_per_second", computed, usage.prompt_seconds),
        ):
            if tokens >= _LEAST_TOKENS and seconds > 0:
                speed = crowding * tokens / seconds
                known[field] = known.get(field, speed) * (1 - _SMOOTHING) + speed * _SMOOTHING
                known["measured"] = known.get("measured", False) or field == "tokens_per_second"
        if known.get("measured") and model.size_bytes:
            gpus = [each for each in self._host.status(SERVER).devices if each.usable and each.id != CPU]
            self._efficiency = known["tokens_per_second"] / self._guess(model, gpus, 1)["tokens_per_second"]

    @staticmethod
    def _guess(model: Model, gpus: list[Device], efficiency: float) -> dict[str, Any]:
        """Each token reads all the weights: from the GPUs as far as they hold them, and the rest from RAM."""
        size = model.size_bytes or _UNKNOWN_BYTES
        on_gpus = 0 if model.settings.placement == "cpu" else min(size, sum(gpu.total_bytes for gpu in gpus))
        bandwidth = min((gpu.bandwidth or _GPU_BANDWIDTH for gpu in gpus), default=_GPU_BANDWIDTH)
        speed = efficiency / 2 / (on_gpus / bandwidth + (size - on_gpus) / _RAM_BANDWIDTH)
        return {
            "tokens_per_second": speed,
            "prompt_tokens_per_second": speed * (_GPU_PREFILL if on_gpus else _CPU_PREFILL),
            "load_seconds": 1 + size / _DISK_BANDWIDTH,
        }


def _listing(model: Model) -> Listing:
    """Its template, system prompt and paths stay here. Clients size their prompts by a pinned context."""
    details = structs.replace(
        model.details, context_length=model.settings.context or model.details.context_length
    )
    shared = {field: getattr(model, field) for field in ("name", "digest", "size_bytes", "modified")}
    return Listing(**shared, aliases=model.settings.aliases, details=details)
