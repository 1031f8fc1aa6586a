"""Which request runs and which model stays: bookkeeping, with no I/O and no clock of its own.

Every method only changes the books. `schedule` then says what must be done about them. It looks only at the
head of each lane of the queue, so its cost does not grow with the queue's length.
"""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Generic, TypeVar, cast

from msgspec import Struct

from moorage.core.types.requests import BACKGROUND_PRIORITY

EVICTED = "evicted"
_SLOTLESS_PER_SLOT = 8
_PAUSED_PER_SLOT = 4
_MOST_OVERTAKES = 8
"""Each time that this many requests have gone ahead of an older, less urgent one, the oldest goes next."""

_IN_USE_SECONDS, _IN_USE_AGAIN_SECONDS = 30, 300
"""How long after a request its model is safe from preemptible ones; the second, once they have evicted it."""
_TURN_SECONDS = 300
"""How long after its load a model that runs only preemptible requests is safe from others of that kind."""

_Lane = tuple[str, str, bool, int]


@dataclass(eq=False)
class ScheduledRequest:
    """What the scheduler knows of a request, from `submit` until `release`."""

    model: str = ""
    owner: str = ""
    """Slots are shared fairly between owners."""
    takes_slot: bool = True
    deadline: float = math.inf
    """When it gives up waiting. The load of its own model does not count, once there is room for it."""
    number: int = 0
    needs_memory: bool = True
    """Whether loading its model takes any. If not, that load waits for no other."""
    priority: int = 0
    preemptible: bool = False

    @property
    def lane(self) -> _Lane:
        """Within one, the first to come is the first served."""
        return self.model, self.owner, self.takes_slot, self.priority


@dataclass(eq=False)
class ScheduledLoad:
    """Loads take turns. One that waits for a busy victim, or is non-blocking, lets the next go ahead."""

    began: float
    non_blocking: bool = False
    victims: set[str] = field(default_factory=set)
    followers: set[str] = field(default_factory=set)
    """Models that need the memory that it has claimed, and so wait for its end."""


@dataclass(eq=False)
class ScheduledModel:
    """What the scheduler knows of a loaded model."""

    name: str
    slots: int
    keep_alive: float = 0
    pinned: bool = False
    last_used: float = 0
    running: set[ScheduledRequest] = field(default_factory=set)
    unload_cause: str | None = None
    """Why it must go, once the work admitted to it is done."""
    admits_below: float = math.inf
    """Requests from this number on must wait for the next load."""
    unloading: bool = False
    background_slots: int = 0
    """If it has any, it pauses requests by itself, and so is given an urgent one even when it is full."""
    overtakes: int = 0
    in_use_until: float = -math.inf
    """Until then, no load evicts it for preemptible requests alone."""
    loaded_at: float = 0

    @property
    def expires(self) -> float:
        return self.last_used + self.keep_alive


_R = TypeVar("_R", bound=ScheduledRequest)
_M = TypeVar("_M", bound=ScheduledModel)


class Admit(Struct, Generic[_R], frozen=True):
    request: _R


class Expire(Struct, Generic[_R], frozen=True):
    """The request waited too long, and has been released."""

    request: _R


class Preempt(Struct, Generic[_R], frozen=True):
    """A preemptible request must end, as its model must go or cannot load. It may be told more than once."""

    request: _R


class Load(Struct, frozen=True):
    """To be answered by `loaded`, `load_failed` or `defer`."""

    model: str


class Unload(Struct, frozen=True):
    """To be answered by `unloaded`."""

    model: str
    cause: str


class CancelLoad(Struct, frozen=True):
    """Nobody wants the load any more, and it stands in the way of a busy model or of another load."""

    model: str


Decision = Admit[_R] | Expire[_R] | Preempt[_R] | Load | Unload | CancelLoad


class Scheduler(Generic[_R, _M]):
    def __init__(self) -> None:
        self.models: dict[str, _M] = {}
        self.loads: dict[str, ScheduledLoad] = {}
        self._lanes: dict[_Lane, OrderedDict[_R, None]] = {}
        self._numbers = count()
        self._last_served: dict[str, int] = {}
        self._displaced: set[str] = set()
        """The models that were evicted for preemptible requests, after others had used them."""

    def waiting(self, model: str | None = None) -> list[_R]:
        """The queue, or one model's part of it, the oldest first."""
        return sorted(self._queued(model), key=lambda request: request.number)

    def submit(self, request: _R, max_queue: int) -> _R | None:
        """Queue a request. If that is one too many, return the last in line of whoever has most there."""
        request.number = next(self._numbers)
        self._lanes.setdefault(request.lane, OrderedDict())[request] = None
        model, lanes = self.models.get(request.model), self._lanes
        if sum(map(len, lanes.values())) <= max_queue or (model and self._admits(model, request)):
            return None
        held = Counter[str]()
        for (_, owner, *_), lane in lanes.items():
            held[owner] += len(lane)
        refused = max(
            (next(reversed(lane)) for lane in lanes.values()),
            key=lambda r: (held[r.owner], r.priority, r.number),
        )
        self._dequeue(refused)
        return refused

    def release(self, request: _R, now: float) -> None:
        """The request has ended or left, whether or not it was ever admitted."""
        if request in self._lanes.get(request.lane, ()):
            self._dequeue(request)
        elif (model := self.models.get(request.model)) and request in model.running:
            model.running.remove(request)
            model.last_used = now
            if not request.preemptible:
                is_back = model.name in self._displaced
                model.in_use_until = now + (_IN_USE_AGAIN_SECONDS if is_back else _IN_USE_SECONDS)

    def loaded(self, model: _M, now: float) -> None:
        seconds = now - self._end_load(model.name).began
        self.models[model.name], model.last_used, model.loaded_at = model, now, now
        for request in self.waiting(model.name):
            request.deadline += seconds

    def load_failed(self, name: str, affects: Callable[[_R], bool] = lambda _: True) -> list[_R]:
        """Release and return the requests that the failure `affects`. Any others get a load of their own."""
        self._end_load(name)
        return [self._dequeue(request) for request in self.waiting(name) if affects(request)]

    def defer(self, name: str, behind: str) -> None:
        """Call a load off until another has ended."""
        self._end_load(name)
        if behind in self.loads:
            self.loads[behind].followers.add(name)

    def evict(self, victims: Iterable[str], making_room_for: str) -> None:
        for victim in victims:
            self.loads[making_room_for].victims.add(victim)
            self.retire(victim, EVICTED)

    def retire(self, name: str, cause: str, *, serve_waiting: bool = True) -> None:
        """Have a model unload after its running requests, and those already waiting. Later ones reload it."""
        model = self.models[name]
        if model.unload_cause is None or (model.unload_cause == EVICTED and not model.unloading):
            model.unload_cause = cause  # an eviction may be called off; no other cause may
        model.admits_below = min(model.admits_below, next(self._numbers) if serve_waiting else 0)

    def unloaded(self, name: str) -> None:
        """Its process is gone, whether it was asked to go or crashed."""
        del self.models[name]

    def evictable(self) -> list[_M]:
        """Models in the order that they should make room: retired, then idle, then least recently used."""
        candidates = [m for m in self.models.values() if m.unload_cause or not m.pinned]
        return sorted(candidates, key=lambda m: (not m.unload_cause, bool(m.running), m.last_used))

    def schedule(self, now: float) -> list[Decision[_R]]:
        decisions = [decision for name in list(self.loads) for decision in self._preempt(name, now)]
        for model in self.models.values():
            if model.unload_cause not in (None, EVICTED) and self._is_awaited(model.name):
                decisions += self._give_way(model)
            decisions += self._admit(model)
            if not model.running and not model.unloading and (model.unload_cause or model.expires <= now):
                cause = model.unload_cause or "idle"
                model.unload_cause, model.admits_below, model.unloading = cause, 0, True
                decisions.append(Unload(model.name, cause))
        while late := [request for request in self._expirable() if request.deadline <= now]:
            decisions += [Expire(self._dequeue(request)) for request in late]
        wanted = {request.model for request in self._heads()}
        for name, load in self.loads.items():
            if name not in wanted and (
                self._busy_victims(load) or (load.non_blocking and load.followers & wanted)
            ):
                self._end_load(name)
                return [*decisions, CancelLoad(name), *self.schedule(now)]
        for request in sorted(self._heads(), key=lambda request: request.number):
            if self._may_load(request):
                self.loads[request.model] = ScheduledLoad(now, non_blocking=not request.needs_memory)
                decisions.append(Load(request.model))
        return decisions

    def next_deadline(self) -> float:
        """When `schedule` will have something to say even if nothing else happens."""
        idle = (m.expires for m in self.models.values() if not m.running and not m.unloading)
        return min((*idle, *(request.deadline for request in self._expirable())), default=math.inf)

    def _preempt(self, name: str, now: float) -> list[Decision[_R]]:
        """Where a load needs other models' memory, the preemptible requests on either side give way."""
        victims = self._busy_victims(self.loads[name])
        if not victims or not any(self._queued(name)):
            return []
        if self._is_awaited(name):
            return [decision for victim in victims for decision in self._give_way(victim)]
        if any(self._is_in_use(victim, now) for victim in victims):
            return [CancelLoad(name), *map(Preempt, self.load_failed(name))]
        self._displaced |= {victim.name for victim in victims if victim.in_use_until > -math.inf}
        return []

    def _give_way(self, model: _M) -> list[Decision[_R]]:
        """Nobody should wait for a retired model's preemptible requests."""
        owed = (request for request in self._queued(model.name) if request.number < model.admits_below)
        return [Preempt(request) for request in (*cast(set[_R], model.running), *owed) if request.preemptible]

    def _is_awaited(self, name: str) -> bool:
        return any(not request.preemptible for request in self._queued(name))

    def _is_in_use(self, model: _M, now: float) -> bool:
        is_its_turn = now < model.loaded_at + _TURN_SECONDS
        is_busy = any(is_its_turn or not request.preemptible for request in model.running)
        return is_busy or now < model.in_use_until or self._is_awaited(model.name)

    def _queued(self, model: str | None) -> Iterator[_R]:
        return (request for key, lane in self._lanes.items() if model in (None, key[0]) for request in lane)

    def _heads(self) -> Iterator[_R]:
        return (next(iter(lane)) for lane in self._lanes.values())

    def _dequeue(self, request: _R) -> _R:
        del self._lanes[request.lane][request]
        if not self._lanes[request.lane]:
            del self._lanes[request.lane]
        return request

    def _may_load(self, request: _R) -> bool:
        name, loads = request.model, self.loads.values()
        if name in self.models or name in self.loads or any(name in load.followers for load in loads):
            return False
        return not request.needs_memory or all(
            load.non_blocking or self._busy_victims(load) for load in loads
        )

    def _end_load(self, name: str) -> ScheduledLoad:
        """Its victims that are still at work stay, unless another load wants their room too."""
        load = self.loads.pop(name)
        for victim in self._busy_victims(load):
            if not any(victim.name in other.victims for other in self.loads.values()):
                victim.unload_cause, victim.admits_below = None, math.inf
        return load

    def _busy_victims(self, load: ScheduledLoad) -> list[_M]:
        victims = (self.models[name] for name in load.victims & self.models.keys())
        return [model for model in victims if model.unload_cause == EVICTED and not model.unloading]

    def _expirable(self) -> Iterator[_R]:
        exempt = {name for name, load in self.loads.items() if not self._busy_victims(load)}
        return (request for request in self._heads() if request.model not in exempt)

    def _admits(self, model: _M, request: _R) -> bool:
        if request.model != model.name or request.number >= model.admits_below:
            return False
        alike = [other.priority for other in model.running if other.takes_slot == request.takes_slot]
        is_background = request.priority >= BACKGROUND_PRIORITY
        if not (request.takes_slot and model.background_slots):
            slots = model.slots * (1 if request.takes_slot else _SLOTLESS_PER_SLOT)
            return len(alike) < max(slots - is_background, 1)  # It cannot pause, so it leaves one free.
        slots = model.background_slots if is_background else model.slots
        ahead = sum(priority <= request.priority for priority in alike)
        return ahead < slots and len(alike) < model.background_slots + model.slots * _PAUSED_PER_SLOT

    def _next(self, model: _M, eligible: list[_R]) -> _R:
        """The most urgent; then that of the owner with the fewest running, or served longest ago."""
        running = Counter(request.owner for request in model.running)
        oldest = min(eligible, key=lambda r: r.number)
        chosen = min(
            eligible,
            key=lambda r: (r.priority, running[r.owner], self._last_served.get(r.owner, -1), r.number),
        )
        if oldest.priority > chosen.priority:
            model.overtakes = (model.overtakes + 1) % (_MOST_OVERTAKES + 1)
            return chosen if model.overtakes else oldest
        return chosen

    def _admit(self, model: _M) -> list[Admit[_R]]:
        admitted = []
        while eligible := [request for request in self._heads() if self._admits(model, request)]:
            request = self._next(model, eligible)
            model.running.add(self._dequeue(request))
            self._last_served[request.owner] = next(self._numbers)
            admitted.append(Admit(request))
        return admitted


def choose_victims(
    need: Mapping[str, int], free: Mapping[str, int], holders: Mapping[str, Mapping[str, int]]
) -> list[str]:
    """Of `holders`, most expendable first, those that must go for `need` to fit. Bytes are by device."""
    victims = list(holders)
    for spared in reversed(list(holders)):
        rest = [name for name in victims if name != spared]
        if all(size <= free.get(d, 0) + sum(holders[v].get(d, 0) for v in rest) for d, size in need.items()):
            victims = rest
    return victims


def backoff_seconds(failures: int, longest: float) -> float:
    """How long to wait before the next try: 1, 2, 4 and so on."""
    return min(2.0 ** min(failures - 1, 32), longest)
