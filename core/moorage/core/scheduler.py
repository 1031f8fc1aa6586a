"""Which request runs and which model stays: bookkeeping, with no I/O and no clock of its own.

Every method only changes the books. `advance` then says what must be done about them.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count

from msgspec import Struct


@dataclass(eq=False)
class Ticket:
    """One request's claim on a model, from `submit` until `release`."""

    model: str
    owner: str = ""
    """Slots are shared fairly between owners."""
    takes_slot: bool = True
    deadline: float = math.inf
    """When it gives up waiting. The load of its own model does not count, once there is room for it."""
    number: int = 0


@dataclass(eq=False)
class Resident:
    """A loaded model."""

    name: str
    slots: int
    keep_alive: float
    pinned: bool
    last_used: float
    leases: set[Ticket] = field(default_factory=set)
    leaving: str | None = None
    """Why it must go, once the work admitted to it is done."""
    admits_below: float = math.inf
    """Tickets from this number on must wait for the next load."""
    unloading: bool = False

    @property
    def expires(self) -> float:
        return self.last_used + self.keep_alive


class Grant(Struct, frozen=True):
    ticket: Ticket


class Expire(Struct, frozen=True):
    """The ticket waited too long, and has been released."""

    ticket: Ticket


class Load(Struct, frozen=True):
    """To be answered by `loaded` or `load_failed`. One load runs at a time, so memory is promised once."""

    model: str


class Unload(Struct, frozen=True):
    """To be answered by `unloaded`."""

    model: str
    cause: str


class Abandon(Struct, frozen=True):
    """Nobody wants the load any more, and it was still waiting for a busy model, which now stays."""

    model: str


Decision = Grant | Expire | Load | Unload | Abandon
EVICTED = "evicted"
_SLOTLESS_A_SLOT = 8


class Scheduler:
    def __init__(self) -> None:
        self.residents: dict[str, Resident] = {}
        self.waiting: list[Ticket] = []
        self.loading: str | None = None
        self._load_began = 0.0
        self._numbers = count()
        self._last_served: dict[str, int] = {}

    def submit(self, ticket: Ticket, max_queue: int) -> Ticket | None:
        """Queue a ticket. If that is one too many, return the newest of whoever has most in the queue."""
        ticket.number = next(self._numbers)
        self.waiting.append(ticket)
        resident = self.residents.get(ticket.model)
        if len(self.waiting) <= max_queue or (resident and self._admits(resident, ticket)):
            return None
        held = Counter(queued.owner for queued in self.waiting)
        refused = max(self.waiting, key=lambda queued: (held[queued.owner], queued.number))
        self.waiting.remove(refused)
        return refused

    def release(self, ticket: Ticket, now: float) -> None:
        """The request has ended or left, whether or not it was ever granted."""
        if ticket in self.waiting:
            self.waiting.remove(ticket)
        elif (resident := self.residents.get(ticket.model)) and ticket in resident.leases:
            resident.leases.remove(ticket)
            resident.last_used = now

    def loaded(self, *, slots: int, keep_alive: float, pinned: bool, now: float) -> None:
        assert self.loading is not None
        self.residents[self.loading] = Resident(self.loading, slots, keep_alive, pinned, now)
        for ticket in self.waiting:
            ticket.deadline += now - self._load_began if ticket.model == self.loading else 0
        self.loading = None

    def load_failed(self, dooms: Callable[[Ticket], bool] = lambda _: True) -> list[Ticket]:
        """Release and return the tickets that the failure `dooms`. Any others get a load of their own."""
        failed = [ticket for ticket in self.waiting if ticket.model == self.loading and dooms(ticket)]
        self.waiting = [ticket for ticket in self.waiting if ticket not in failed]
        self.loading = None
        for victim in self._busy_victims():
            victim.leaving, victim.admits_below = None, math.inf
        return failed

    def retire(self, model: str, cause: str, *, serve_waiting: bool = True) -> None:
        """Have a model leave after its running requests, and those already waiting. Later ones reload it."""
        resident = self.residents[model]
        if resident.leaving is None or (resident.leaving == EVICTED and not resident.unloading):
            resident.leaving = cause  # an eviction may be called off; no other cause may
        resident.admits_below = min(resident.admits_below, next(self._numbers) if serve_waiting else 0)

    def unloaded(self, model: str) -> None:
        """Its process is gone, whether it was asked to go or crashed."""
        del self.residents[model]

    def evictable(self) -> list[str]:
        """Models in the order that they should make room: leaving, then idle, then least recently used."""
        candidates = [r for r in self.residents.values() if r.leaving or not r.pinned]
        candidates.sort(key=lambda r: (not r.leaving, bool(r.leases), r.last_used))
        return [resident.name for resident in candidates]

    def advance(self, now: float) -> list[Decision]:
        decisions: list[Decision] = [d for r in self.residents.values() for d in self._tend(r, now)]
        for ticket in [t for t in self._impatient() if t.deadline <= now]:
            self.waiting.remove(ticket)
            decisions.append(Expire(ticket))
        if self.loading and self._busy_victims() and all(t.model != self.loading for t in self.waiting):
            decisions.append(Abandon(self.loading))
            self.load_failed()
            return decisions + self.advance(now)
        if self.loading is None:
            self.loading = next((t.model for t in self.waiting if t.model not in self.residents), None)
            self._load_began = now
            decisions += [Load(self.loading)] if self.loading else []
        return decisions

    def next_deadline(self) -> float:
        """When `advance` will have something to say even if nothing else happens."""
        idle = (r.expires for r in self.residents.values() if not r.leases and not r.unloading)
        return min((*idle, *(ticket.deadline for ticket in self._impatient())), default=math.inf)

    def _busy_victims(self) -> list[Resident]:
        return [r for r in self.residents.values() if r.leaving == EVICTED and not r.unloading]

    def _impatient(self) -> Iterable[Ticket]:
        excused = None if self._busy_victims() else self.loading
        return (ticket for ticket in self.waiting if ticket.model != excused)

    def _tend(self, resident: Resident, now: float) -> list[Decision]:
        decisions: list[Decision] = [*self._grant(resident)]
        if not resident.leases and not resident.unloading and (resident.leaving or resident.expires <= now):
            resident.leaving, resident.admits_below, resident.unloading = resident.leaving or "idle", 0, True
            decisions.append(Unload(resident.name, resident.leaving))
        return decisions

    def _admits(self, resident: Resident, ticket: Ticket) -> bool:
        if ticket.model != resident.name or ticket.number >= resident.admits_below:
            return False
        alike = sum(lease.takes_slot == ticket.takes_slot for lease in resident.leases)
        return alike < resident.slots * (1 if ticket.takes_slot else _SLOTLESS_A_SLOT)

    def _grant(self, resident: Resident) -> list[Grant]:
        grants = []
        while admitted := [ticket for ticket in self.waiting if self._admits(resident, ticket)]:
            running = Counter(lease.owner for lease in resident.leases)
            ticket = min(admitted, key=lambda t: (running[t.owner], self._last_served.get(t.owner, -1)))
            self.waiting.remove(ticket)
            resident.leases.add(ticket)
            self._last_served[ticket.owner] = next(self._numbers)
            grants.append(Grant(ticket))
        return grants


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
