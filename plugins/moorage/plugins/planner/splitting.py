"""Splits a model's layers over cards, by dry runs. All else about the layout is given."""

from collections.abc import Collection

from msgspec import structs

from moorage.plugins.planner.budget import Rooms
from moorage.plugins.planner.costs import Costs, Shares, count
from moorage.sdk import Layout, Measure, Placement, Share

_MAX_ROUNDS = 24  # each round learns something; a handful is usual


class Splitter:
    def __init__(self, base: Layout, costs: Costs, measure: Measure) -> None:
        self._base = base
        self.costs = costs
        self._measure = measure
        self._tried: dict[Shares, Placement] = {}

    def measure(self, shares: Shares) -> Placement:
        if shares not in self._tried:
            self._tried[shares] = self._measure(structs.replace(self._base, gpus=shares))
            self.costs.learn(shares, self._tried[shares])
        return self._tried[shares]

    def hold(self, rooms: Rooms, layers: int, flexible: Collection[str]) -> Shares | None:
        """A split that puts all of the top `layers` on these cards, if there is one."""
        for _ in range(_MAX_ROUNDS):
            if not self.costs.might_hold(rooms, layers):
                return None
            packed = self.costs.pack(rooms, layers)
            if count(packed) == layers:
                guesses = [self.costs.spread(rooms, layers, flexible)]
            else:  # a near miss, which may be no more than an error of interpolation
                guesses = [_stretch(shares, rooms, layers) for shares in (packed, _one_more(packed, rooms))]
            guess = next((g for g in guesses if g not in self._tried or self._fits(g, rooms)), None)
            if guess is None or self._fits(guess, rooms):
                return guess
        return None

    def most(self, rooms: Rooms, limit: int) -> Shares:
        """The split with the most layers, up to `limit`, that these cards hold. It may be empty."""
        for _ in range(_MAX_ROUNDS):
            packed = self.costs.pack(rooms, limit)
            best = self._best_tried(rooms, limit)
            guesses = (packed, _one_more(packed, rooms), _one_more(best, rooms))
            fresh = [g for g in guesses if g not in self._tried and count(best) < count(g) <= limit]
            if not fresh:
                break
            self.measure(fresh[0])
        return self._best_tried(rooms, limit)

    def _best_tried(self, rooms: Rooms, limit: int) -> Shares:
        fitting = (shares for shares in self._tried if count(shares) <= limit and self._fits(shares, rooms))
        return max(fitting, key=lambda shares: (count(shares), -len(shares)), default=())

    def _fits(self, shares: Shares, rooms: Rooms) -> bool:
        used = self.measure(shares).bytes_by_device
        return all(
            share.device in rooms and used.get(share.device, 0) <= rooms[share.device] for share in shares
        )


def _one_more(shares: Shares, rooms: Rooms) -> Shares:
    """Move every cut down by a layer. One dry run then shows, for each card, what its next layer weighs."""
    *others, last = shares or (Share(list(rooms)[-1], 0),)
    return (*others, Share(last.device, last.layers + 1))


def _stretch(shares: Shares, rooms: Rooms, layers: int) -> Shares:
    """Give whatever is missing to a card that has nothing, or else to the first."""
    counts = dict.fromkeys(rooms, 0) | {share.device: share.layers for share in shares}
    taker = min(counts, key=lambda card: counts[card] > 0)
    counts[taker] += layers - count(shares)
    return tuple(Share(card, number) for card, number in counts.items() if number)
