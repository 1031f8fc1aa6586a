"""Drives the scheduler as the server does, through any order of requests, faults and changes."""

import math

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from moorage.core.scheduler import Abandon, Expire, Grant, Load, Scheduler, Ticket, Unload, choose_victims

CAPACITY = 10
SIZES = {"pinned": 2, "small": 3, "medium": 5, "large": 8, "huge": 9}
MAX_QUEUE = 6


class Server(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.scheduler = Scheduler()
        self.now = 0
        self.waiting, self.running = [], []
        self.in_memory, self.exiting = set(), set()
        self.loading = None

    def act(self):
        for decision in self.scheduler.advance(self.now):
            match decision:
                case Grant(ticket):
                    assert ticket.model in self.in_memory - self.exiting
                    self.waiting.remove(ticket)
                    self.running.append(ticket)
                case Expire(ticket):
                    self.waiting.remove(ticket)
                case Abandon(model):
                    assert model == self.loading and all(ticket.model != model for ticket in self.waiting)
                    self.loading = None
                case Load(model):
                    assert self.loading is None and model not in self.in_memory
                    self.loading = model
                case Unload(model, cause):
                    assert all(ticket.model != model for ticket in self.running), "a busy model was evicted"
                    assert (model, cause) != ("pinned", "evicted")
                    self.exiting.add(model)

    @rule(model=st.sampled_from(sorted(SIZES)), owner=st.sampled_from("xy"), slot=st.booleans())
    def request(self, model, owner, slot):
        self.waiting.append(Ticket(model, owner, slot, deadline=self.now + 50))
        if refused := self.scheduler.submit(self.waiting[-1], MAX_QUEUE):
            self.waiting.remove(refused)
        self.act()

    @precondition(lambda self: self.waiting or self.running)
    @rule(choice=st.integers(0, 99))
    def finish_or_disconnect(self, choice):
        tickets = self.running + self.waiting
        ticket = tickets[choice % len(tickets)]
        (self.running if ticket in self.running else self.waiting).remove(ticket)
        self.scheduler.release(ticket, self.now)
        self.act()

    @precondition(lambda self: self.loading)
    @rule(crashes=st.sampled_from([False, False, False, True]), keep_alive=st.sampled_from([0, 20, math.inf]))
    def go_on_loading(self, crashes, keep_alive):
        need, free = {"gpu": SIZES[self.loading]}, CAPACITY - sum(SIZES[m] for m in self.in_memory)
        holders = {name: {"gpu": SIZES[name]} for name in self.scheduler.evictable()}
        if crashes or need["gpu"] > free + sum(SIZES[name] for name in holders):
            for ticket in self.scheduler.load_failed():
                self.waiting.remove(ticket)
            self.loading = None
        elif victims := choose_victims(need, {"gpu": free}, holders):
            for victim in victims:
                self.scheduler.retire(victim, "evicted")
        else:
            self.scheduler.loaded(
                slots=2, keep_alive=keep_alive, pinned=self.loading == "pinned", now=self.now
            )
            self.in_memory.add(self.loading)
            self.loading = None
        self.act()

    @precondition(lambda self: self.in_memory)
    @rule(choice=st.integers(0, 99))
    def exit_or_crash(self, choice):
        models = sorted(self.exiting or self.in_memory)
        model = models[choice % len(models)]
        self.in_memory.remove(model)
        self.exiting.discard(model)
        self.scheduler.unloaded(model)
        for ticket in [ticket for ticket in self.running if ticket.model == model]:
            self.running.remove(ticket)
            self.scheduler.release(ticket, self.now)
        self.act()

    @precondition(lambda self: self.in_memory)
    @rule(choice=st.integers(0, 99))
    def change_the_config(self, choice):
        self.scheduler.retire(
            sorted(self.in_memory)[choice % len(self.in_memory)], "config", serve_waiting=False
        )
        self.act()

    @rule(seconds=st.integers(1, 30))
    def wait(self, seconds):
        self.now += seconds
        self.act()

    @invariant()
    def nothing_is_overcommitted_or_lost(self):
        assert sum(SIZES[model] for model in self.in_memory) <= CAPACITY
        assert self.scheduler.waiting == self.waiting
        assert len(self.waiting) <= MAX_QUEUE
        assert {t for r in self.scheduler.residents.values() for t in r.leases} == set(self.running)
        for model in SIZES:
            assert sum(t.takes_slot for t in self.running if t.model == model) <= 2
        assert self.scheduler.next_deadline() > self.now

    def teardown(self):
        """With the clock stopped, so that no timeout can hide a deadlock, every request still ends."""
        for _ in range(200):
            if self.running:
                self.finish_or_disconnect(0)
            elif self.exiting:
                self.exit_or_crash(0)
            elif self.loading:
                self.go_on_loading(crashes=False, keep_alive=20)
        assert not self.waiting


TestScheduler = Server.TestCase
