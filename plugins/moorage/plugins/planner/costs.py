"""What dry runs have shown of a model's size, as a guide to the layout that is worth trying next.

Layers are counted from the top: the output layer is the first. A dry run tells how many bytes lie above
each cut between two cards, and the cuts in between are interpolated. These figures only steer the search;
no plan is returned that a dry run has not confirmed.
"""

import bisect
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple

from moorage.plugins.planner.budget import Rooms
from moorage.sdk import MIB, DeviceUse, Placement, Share

Shares = tuple[Share, ...]


class Curve:
    """Bytes in the top so many layers: exact where a dry run has cut, and a straight line elsewhere."""

    def __init__(self) -> None:
        self._known = {0: 0}
        self._cuts = [0]

    def learn(self, start: int, end: int, size: int) -> None:
        if end not in self._known:
            self._known[end] = self.at(start) + size
            bisect.insort(self._cuts, end)

    def at(self, cut: int) -> int:
        if cut in self._known:
            return self._known[cut]
        index = bisect.bisect(self._cuts, cut)
        low, high = self._cuts[index - 1 : index + 1] if index < len(self._cuts) else (0, self._cuts[-1])
        return self._known[low] + (self._known[high] - self._known[low]) * (cut - low) // max(high - low, 1)


class _Role(NamedTuple):
    """What a card's compute buffer depends on, beside the model."""

    has_output: bool
    is_first: bool
    cpu_has_layers: bool


class Costs:
    """For one context, cache type and so on. `weights` may be shared with other contexts."""

    def __init__(self, layers: int, weights: Curve) -> None:
        self._layers = layers
        self._weights = weights
        self._cache = Curve()
        if layers > 1:
            self._cache.learn(0, 1, 0)  # the output layer attends to nothing
        self._overheads: dict[_Role, dict[str, int]] = defaultdict(dict)

    def learn(self, shares: Shares, placement: Placement) -> None:
        """Afterwards this layout is never judged smaller than it is, so the search cannot go in circles."""
        uses = {use.id: use for use in placement.devices}
        start = 0
        for share in reversed(shares):
            use, end = uses.get(share.device, DeviceUse(id=share.device)), start + share.layers
            self._weights.learn(start, end, use.weights_bytes)
            self._cache.learn(start, end, use.kv_bytes)
            seen = self._overheads[_Role(start == 0, share is shares[0], count(shares) < self._layers)]
            overhead = use.total_bytes - self._span(start, end)
            seen[share.device] = max(overhead, seen.get(share.device, overhead))
            start = end

    def might_hold(self, rooms: Rooms, layers: int) -> bool:
        """Whether the top `layers` would fit if they could be cut anywhere."""
        spare = (room - self._overhead(card, self._role(card, rooms, layers)) for card, room in rooms.items())
        return sum(max(size, 0) for size in spare) >= self._span(0, layers)

    def slack(self, rooms: Rooms, layers: int) -> int:
        """About how much less the cards could do with, together; below zero, how much more they need."""

        def too_much(loss: int) -> bool:
            return count(self.pack({card: room - loss for card, room in rooms.items()}, layers)) < layers

        losses = range(-2 * self._span(0, layers), max(rooms.values()) + MIB, MIB)  # of each card
        return losses[max(bisect.bisect_left(losses, True, key=too_much) - 1, 0)] * len(rooms)

    def pack(self, rooms: Rooms, layers: int) -> Shares:
        """Give each card as many of the top `layers` as it seems to hold. They may not all find a place."""
        shares, start = [], 0
        for waiting, (card, room) in reversed(list(enumerate(rooms.items()))):
            spare = room - self._overhead(card, self._role(card, rooms, layers))
            ends = range(start + 1, layers - waiting + 1)  # leaving a layer for each card to come
            taken = bisect.bisect(ends, self._span(0, start) + spare, key=lambda end: self._span(0, end))
            if taken == 0:  # without this card, the others have other roles
                return self.pack({other: rooms[other] for other in rooms if other != card}, layers)
            shares.append(Share(card, taken))
            start += taken
        return tuple(reversed(shares))

    def spread(self, rooms: Rooms, layers: int, flexible: Collection[str]) -> Shares:
        """Like `pack`, but the `flexible` cards are left equally full, so that the context can grow."""

        def shrunk(percent: int) -> Shares:
            less = {card: rooms[card] * percent // 100 for card in flexible}
            return self.pack(rooms | less, layers)

        return shrunk(bisect.bisect_left(range(100), layers, key=lambda percent: count(shrunk(percent))))

    def _span(self, start: int, end: int) -> int:
        return sum(curve.at(end) - curve.at(start) for curve in (self._weights, self._cache))

    def _role(self, card: str, rooms: Rooms, layers: int) -> _Role:
        order = list(rooms)
        return _Role(card == order[-1], card == order[0], layers < self._layers)

    def _overhead(self, card: str, role: _Role) -> int:
        """Unseen, it is guessed low: a hopeful guess costs a dry run, but a gloomy one could cost a layer."""
        seen = self._overheads[role]
        return seen.get(card, min(seen.values(), default=0))


def count(shares: Sequence[Share]) -> int:
    return sum(share.layers for share in shares)
