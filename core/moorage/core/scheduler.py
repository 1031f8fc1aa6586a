"""Which request runs and which model stays: bookkeeping, with no I/O and no clock of its own.

Every method only changes the books. `advance` then says what must be done about them.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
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
    """When it gives up waiting. The load of its own model does not count against it."""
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


Decision = Grant | Expire | Load | Unload


class Scheduler:
    def __init__(self) -> None:
        self.residents: dict[str, Resident] = {}
        self.waiting: list[Ticket] = []
        self.loading: str | None = None
        self._numbers = count()
        self._last_served: dict[str, int] = {}

    def submit(self, ticket: Ticket, max_queue: int) -> Ticket | None:
        """Queue a ticket. If that is one too many, return the newest of whoever has most in the queue."""
        ticket.number = next(self._numbers)
        self.waiting.append(ticket)
        slotless = [t for r in self.residents.values() for t in r.leases if not t.takes_slot]
        resident = self.residents.get(ticket.model)
        runs_now = ticket.takes_slot and resident is not None and self._admits(resident, ticket)
        if runs_now or len(self.waiting) + len(slotless) <= max_queue:
            return None
        held = Counter(queued.owner for queued in (*self.waiting, *slotless))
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
        self.loading = None

    def load_failed(self) -> list[Ticket]:
        """Release and return the tickets that waited for the load."""
        failed = [ticket for ticket in self.waiting if ticket.model == self.loading]
        self.waiting = [ticket for ticket in self.waiting if ticket.model != self.loading]
        self.loading = None
        return failed

    def retire(self, model: str, cause: str, *, serve_waiting: bool = True) -> None:
        """Have a model leave after its running requests, and those already waiting. Later ones reload it."""
        resident = self.residents[model]
        resident.leaving = resident.leaving or cause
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
        decisions: list[Decision] = []
        for resident in self.residents.values():
            decisions += self._grant(resident)
            if (
                not resident.leases
                and not resident.unloading
                and (resident.leaving or resident.expires <= now)
            ):
                self.retire(resident.name, "idle", serve_waiting=False)
                resident.unloading = True
                decisions.append(Unload(resident.name, resident.leaving or ""))
        if self.loading is None:
            self.loading = next((t.model for t in self.waiting if t.model not in self.residents), None)
            decisions += [Load(self.loading)] if self.loading is not None else []
        for ticket in [t for t in self._impatient() if t.deadline <= now]:
            self.waiting.remove(ticket)
            decisions.append(Expire(ticket))
        return decisions

    def next_deadline(self) -> float:
        """When `advance` will have something to say even if nothing else happens."""
        idle = (r.expires for r in self.residents.values() if not r.leases and not r.unloading)
        return min((*idle, *(ticket.deadline for ticket in self._impatient())), default=math.inf)

    def _impatient(self) -> Iterable[Ticket]:
        return (ticket for ticket in self.waiting if ticket.model != self.loading)

    def _admits(self, resident: Resident, ticket: Ticket) -> bool:
        if ticket.model != resident.name or ticket.number >= resident.admits_below:
            return False
        return not ticket.takes_slot or sum(lease.takes_slot for lease in resident.leases) < resident.slots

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
