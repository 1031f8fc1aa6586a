"""Drives the scheduler as the server does, through any order of requests, faults and changes."""

import math

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from moorage.core.scheduler import (
    Admit,
    CancelLoad,
    Expire,
    Load,
    Preempt,
    ScheduledModel,
    ScheduledRequest,
    Scheduler,
    Unload,
    choose_victims,
)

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
        self.loading = []
        self.claims = set()

    def act(self):
        decisions = self.scheduler.schedule(self.now)
        preempted = list(dict.fromkeys(each.request for each in decisions if isinstance(each, Preempt)))
        for decision in decisions:
            match decision:
                case Admit(request):
                    assert request.model in self.in_memory - self.exiting
                    self.waiting.remove(request)
                    self.running.append(request)
                case Expire(request):
                    self.waiting.remove(request)
                case CancelLoad(model):
                    assert all(request.model != model or request in preempted for request in self.waiting)
                    self.end_load(model)
                case Load(model):
                    assert model not in self.in_memory and self.claims >= set(self.loading)
                    self.loading.append(model)
                case Unload(model, cause):
                    assert all(request.model != model for request in self.running), "a busy model was evicted"
                    assert (model, cause) != ("pinned", "evicted")
                    self.exiting.add(model)
        for request in preempted:
            assert request.preemptible
            for requests in (self.waiting, self.running):
                if request in requests:
                    requests.remove(request)
            self.scheduler.release(request, self.now)
        if preempted:
            self.act()

    @rule(
        model=st.sampled_from(sorted(SIZES)),
        owner=st.sampled_from("xy"),
        slot=st.booleans(),
        priority=st.sampled_from([0, 1, 100]),
    )
    def request(self, model, owner, slot, priority):
        self.waiting.append(ScheduledRequest(model, owner, slot, deadline=self.now + 50, priority=priority))
        self.waiting[-1].preemptible = priority == 100
        if refused := self.scheduler.submit(self.waiting[-1], MAX_QUEUE):
            self.waiting.remove(refused)
        self.act()

    @precondition(lambda self: self.waiting or self.running)
    @rule(choice=st.integers(0, 99))
    def finish_or_disconnect(self, choice):
        requests = self.running + self.waiting
        request = requests[choice % len(requests)]
        (self.running if request in self.running else self.waiting).remove(request)
        self.scheduler.release(request, self.now)
        self.act()

    @precondition(lambda self: self.loading)
    @rule(
        choice=st.integers(0, 99),
        crashes=st.sampled_from([False, False, False, True]),
        keep_alive=st.sampled_from([0, 20, math.inf]),
    )
    def go_on_loading(self, choice, crashes, keep_alive):
        name = self.loading[choice % len(self.loading)]
        need, free = {"gpu": SIZES[name]}, CAPACITY - sum(SIZES[m] for m in self.in_memory)
        holders = {model.name: {"gpu": SIZES[model.name]} for model in self.scheduler.evictable()}
        rivals = sorted(self.claims - {name})
        if crashes or need["gpu"] > free + sum(SIZES[name] for name in holders):
            for request in self.scheduler.load_failed(name):
                self.waiting.remove(request)
            self.end_load(name)
        elif rivals and need["gpu"] + SIZES[rivals[0]] > free:
            self.scheduler.defer(name, rivals[0])
            self.end_load(name)
        elif victims := choose_victims(need, {"gpu": free}, holders):
            self.scheduler.evict(victims, name)
            self.claims.add(name)
        else:
            self.scheduler.loaded(ScheduledModel(name, 2, keep_alive, pinned=name == "pinned"), self.now)
            self.in_memory.add(name)
            self.end_load(name)
        self.act()

    def end_load(self, name):
        self.loading.remove(name)
        self.claims.discard(name)

    @precondition(lambda self: self.in_memory)
    @rule(choice=st.integers(0, 99))
    def exit_or_crash(self, choice):
        models = sorted(self.exiting or self.in_memory)
        model = models[choice % len(models)]
        self.in_memory.remove(model)
        self.exiting.discard(model)
        self.scheduler.unloaded(model)
        for request in [request for request in self.running if request.model == model]:
            self.running.remove(request)
            self.scheduler.release(request, self.now)
        self.act()

    @precondition(lambda self: self.in_memory)
    @rule(choice=st.integers(0, 99))
    def change_the_config(self, choice):
        self.scheduler.retire(
            sorted(self.in_memory)[choice % len(self.in_memory)], "config", serve_waiting=False
        )
        self.act()

    @rule(seconds=st.integers(1, 30) | st.just(300))
    def wait(self, seconds):
        self.now += seconds
        self.act()

    @invariant()
    def nothing_is_overcommitted_or_lost(self):
        assert sum(SIZES[model] for model in self.in_memory) <= CAPACITY
        assert self.scheduler.waiting() == self.waiting
        assert len(self.waiting) <= MAX_QUEUE
        assert {t for r in self.scheduler.models.values() for t in r.running} == set(self.running)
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
                self.go_on_loading(0, crashes=False, keep_alive=20)
        assert not self.waiting


TestScheduler = Server.TestCase
