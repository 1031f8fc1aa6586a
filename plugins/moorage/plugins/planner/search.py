"""Chooses cards for a model's layers and its vision projector."""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence

from msgspec import structs

from moorage.plugins.planner.boundary import Trial
from moorage.plugins.planner.budget import Budget, Rooms, slowest
from moorage.plugins.planner.costs import Costs, Curve, Shares
from moorage.plugins.planner.splitting import Splitter
from moorage.sdk import CPU, Demand, Device, Layout, Measure, Placement, Share


class Search:
    """One model on one budget. Its methods take a `base`: a layout with nothing on GPUs yet.

    No layout is measured twice, and what one dry run shows of the weights serves every context.
    """

    def __init__(self, demand: Demand, budget: Budget, measure: Measure) -> None:
        self.demand = demand
        self.budget = budget
        self.measure = functools.cache(measure)
        ceiling = demand.settings.gpu_layers
        self.wanted = demand.shape.layers if ceiling is None else min(ceiling, demand.shape.layers)
        """How many layers should go on GPUs."""
        self._weights: dict[int, Curve] = defaultdict(Curve)
        self._splitters: dict[Layout, Splitter] = {}
        self._last_fit: Shares = ()
        self._projector_bytes: int | None = None

    @property
    def uses_gpus(self) -> bool:
        return bool(self.budget.cards and self.wanted)

    def survey(self, base: Layout) -> Placement:
        """Every wanted layer on the best card, however small, to show the model's size."""
        return self._splitter(base).measure(self._on_best_card())

    def all_layers(self, base: Layout) -> Trial:
        """Every wanted layer on GPUs. The projector joins them if it can."""
        splitter = self._splitter(base)
        # Any split of all the layers shows their size, and the one that fitted last may well fit again.
        splitter.measure(self._last_fit or self._on_best_card())
        if found := next(self._layouts(base), None):
            self._last_fit = found.gpus
        return Trial(found, splitter.costs.slack(self.budget.rooms(self.budget.cards), self.wanted))

    def whole(self, base: Layout) -> Trial:
        """Every wanted layer on GPUs, and the projector too."""
        layout, slack = self.all_layers(base)
        if base.projector is None:
            return Trial(layout, slack)
        seeing = layout if layout and layout.projector != CPU else None
        return Trial(seeing, slack - self.projector_bytes(base))

    def most_layers(self, base: Layout) -> Layout:
        """As many layers as the cards hold, for a model that they do not hold whole."""
        shares = self._splitter(base).most(self.budget.rooms(self.budget.cards), self.wanted - 1)
        return self._place_projector(structs.replace(base, gpus=shares), movable=()) if shares else base

    def projector_bytes(self, layout: Layout) -> int:
        """What the projector would take on a card. Any one context shows that."""
        if self._projector_bytes is None:
            blind = structs.replace(layout, gpus=self._on_best_card(), projector=None)
            seeing = structs.replace(blind, projector=blind.gpus[0].device)
            self._projector_bytes = self.measure(seeing).gpu_bytes - self.measure(blind).gpu_bytes
        return self._projector_bytes

    def _on_best_card(self) -> Shares:
        [card] = next(self.budget.teams())
        return (Share(card.id, self.wanted),)

    def _layouts(self, base: Layout) -> Iterator[Layout]:
        """Layouts that hold every wanted layer, best first."""
        splitter, too_small = self._splitter(base), list[Rooms]()
        if self.demand.settings.spread and (shares := self._spread(splitter)):
            yield self._place_projector(structs.replace(base, gpus=shares), movable=())
        for team in self.budget.teams():
            rooms = self.budget.rooms(team)
            if any(_within(rooms, other) for other in too_small):
                continue
            shares = splitter.hold(rooms, self.wanted, slowest(team))
            if shares is None:
                too_small.append(rooms)
            elif not self._overdraws_host(layout := structs.replace(base, gpus=shares), team):
                yield self._place_projector(layout, movable=team)

    def _spread(self, splitter: Splitter) -> Shares | None:
        """Over every discrete card, leaving them equally full."""
        rooms = self.budget.rooms(self.budget.cards)
        discrete = {card.id for card in self.budget.cards if card.kind == "discrete"}
        rooms = {card: room for card, room in rooms.items() if card in discrete}
        return splitter.hold(rooms, self.wanted, rooms) if len(rooms) > 1 else None

    def _overdraws_host(self, layout: Layout, team: Sequence[Device]) -> bool:
        """Whether RAM is too short for an integrated GPU's part, so that other cards might do better."""
        shares_ram = any(card.bounded_by_ram for card in team)
        return shares_ram and self.budget.host_slack(self.measure(layout)) < 0

    def _place_projector(self, layout: Layout, movable: Sequence[Device]) -> Layout:
        """On a card in use, moving layers among `movable` if need be; else on another; else on the CPU."""
        if layout.projector is None:
            return layout
        splitter, size = self._splitter(layout), self.projector_bytes(layout)
        used = splitter.measure(layout.gpus).bytes_by_device
        local = (card for card in self.budget.cards if card.kind != "remote")
        spare = {card.id: self.budget.room(card) - used.get(card.id, 0) for card in local}
        for card in sorted(spare, key=lambda card: (card not in layout.device_ids, -spare[card])):
            shares = layout.gpus if size <= spare[card] else None
            if shares is None and any(card == each.id for each in movable):
                rooms = self.budget.rooms(movable)
                shares = splitter.hold(rooms | {card: rooms[card] - size}, self.wanted, slowest(movable))
            if shares and self.fits_cards(moved := structs.replace(layout, gpus=shares, projector=card)):
                return moved
        return layout

    def fits_cards(self, layout: Layout) -> bool:
        used = self.measure(layout).bytes_by_device
        return all(used.get(card.id, 0) <= self.budget.room(card) for card in self.budget.cards)

    def _splitter(self, layout: Layout) -> Splitter:
        base = structs.replace(layout, gpus=(), projector=None)
        if base not in self._splitters:
            costs = Costs(self.demand.shape.layers, self._weights[base.cpu_experts])
            self._splitters[base] = Splitter(base, costs, self.measure)
        return self._splitters[base]


def _within(rooms: Rooms, other: Rooms) -> bool:
    """Whether these cards are, one for one, no roomier than the others."""
    mine, theirs = sorted(rooms.values()), sorted(other.values())
    return len(mine) == len(theirs) and all(a <= b for a, b in zip(mine, theirs, strict=True))
