"""The memory that a plan may use, and which cards it should rather use."""

import math
from collections.abc import Iterable, Iterator, Sequence

from moorage.sdk import CPU, Device, ModelSettings, Placement

Rooms = dict[str, int]
"""Bytes that each card may be given, in the order in which the cards take a model's layers."""

_KINDS = ("discrete", "integrated", "remote", "software")  # best first
_MAX_CARDS = 16  # the most that a model can be split over
_MUCH_FASTER = 1.25


class Budget:
    def __init__(self, devices: Sequence[Device], settings: ModelSettings) -> None:
        self.host = next(device for device in devices if device.id == CPU)
        self.reserve = settings.reserve
        self.offered = [device for device in devices if device.id != CPU]
        beside_discrete = not settings.devices and any(card.kind == "discrete" for card in self.offered)
        self.outclassed = [card for card in self.offered if card.kind == "integrated" and beside_discrete]
        """Integrated GPUs that are left out: a discrete card is faster, even with concessions."""
        wanted = [
            card for card in self.offered if card not in self.outclassed and settings.placement != "cpu"
        ]
        usable = [card for card in wanted if self.room(card) > 0]
        self.cards = sorted(usable, key=_slowness)[:_MAX_CARDS]
        """The cards that may be used, best first."""

    def room(self, card: Device) -> int:
        room = card.free_bytes - card.context_bytes - self.reserve
        if card.bounded_by_ram:
            room = min(room, self.host.free_bytes)
        return max(room, 0)

    def rooms(self, cards: Sequence[Device]) -> Rooms:
        """The roomiest local card comes last, to take the output layer: it is large, and so are its results.

        Workers come first, where they cost the fewest crossings of the network.
        """
        last = max(reversed(cards), key=lambda card: (card.kind != "remote", self.room(card)))
        order = sorted(cards, key=lambda card: (card is last, card.kind != "remote"))
        return {card.id: self.room(card) for card in order}

    def teams(self) -> Iterator[tuple[Device, ...]]:
        """Sets of cards, best first. A slower kind comes only after every faster card, and in addition."""
        faster: tuple[Device, ...] = ()
        for kind in _KINDS:
            pool = [card for card in self.cards if card.kind == kind]
            yield from ((*faster, *team) for team in self._ranked(pool))
            faster += tuple(pool)

    def host_need(self, placement: Placement) -> int:
        """The host RAM that a placement takes, with what integrated GPUs draw from it."""
        used = placement.bytes_by_device
        sharers = [CPU, *(card.id for card in self.offered if card.bounded_by_ram)]
        return sum(used.get(device, 0) for device in sharers)

    def host_slack(self, placement: Placement) -> int:
        return self.host.free_bytes - self.host_need(placement)

    def _ranked(self, pool: Sequence[Device]) -> Iterator[tuple[Device, ...]]:
        """The fewest cards, the fastest, then the tightest, which leave the largest spaces for others."""
        for size in range(1, len(pool) + 1):
            yield from sorted(self._teams_of(size, pool), key=self._drawbacks)

    def _teams_of(self, size: int, pool: Sequence[Device]) -> Iterable[tuple[Device, ...]]:
        """Every combination would be too many to try. Neighbours in size, down to each speed, will do."""
        teams = {}
        for speed in dict.fromkeys(map(_slowness, pool)):
            cards = sorted((card for card in pool if _slowness(card) <= speed), key=self.room)
            for start in range(len(cards) - size + 1):
                ids = frozenset(card.id for card in cards[start : start + size])
                teams[ids] = tuple(card for card in pool if card.id in ids)
        return teams.values()

    def _drawbacks(self, team: Sequence[Device]) -> tuple[list[tuple[int, float]], int]:
        return sorted(map(_slowness, team), reverse=True), sum(map(self.room, team))


def slowest(team: Sequence[Device]) -> set[str]:
    """The cards that should take only what the others cannot: all of them, where they are much alike."""
    worst = max(team, key=_slowness)
    limit = worst.bandwidth * _MUCH_FASTER or math.inf
    return {card.id for card in team if card.kind == worst.kind and card.bandwidth <= limit}


def _slowness(card: Device) -> tuple[int, float]:
    return _KINDS.index(card.kind), -card.bandwidth
