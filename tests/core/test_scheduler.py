import math

from moorage.core.scheduler import (
    Admit,
    CancelLoad,
    Expire,
    Load,
    ScheduledModel,
    ScheduledRequest,
    Scheduler,
    Unload,
    choose_victims,
)


def submit(scheduler, model, max_queue=100, **fields):
    request = ScheduledRequest(model, **fields)
    assert scheduler.submit(request, max_queue) is None
    return request


def with_loaded(*models, slots=1, keep_alive=math.inf, pinned=()):
    scheduler = Scheduler()
    for now, model in enumerate(models):
        request = submit(scheduler, model)
        assert scheduler.schedule(now) == [Load(model)]
        scheduler.loaded(
            ScheduledModel(*scheduler.loads, slots=slots, keep_alive=keep_alive, pinned=model in pinned), now
        )
        assert scheduler.schedule(now) == [Admit(request)]
        scheduler.release(request, now)
    return scheduler


def test_first_requests_share_one_load():
    scheduler = Scheduler()
    first, second = submit(scheduler, "a"), submit(scheduler, "a")
    assert scheduler.schedule(0) == [Load("a")]
    assert scheduler.schedule(0) == []
    scheduler.loaded(ScheduledModel(*scheduler.loads, slots=2, keep_alive=1, pinned=False), 0)
    assert scheduler.schedule(0) == [Admit(first), Admit(second)]


def test_steady_traffic_does_not_hold_off_an_eviction():
    scheduler = with_loaded("a")
    running, queued = submit(scheduler, "a"), submit(scheduler, "a")
    other = submit(scheduler, "b")
    assert scheduler.schedule(1) == [Admit(running), Load("b")]
    scheduler.evict(["a"], "b")
    late = submit(scheduler, "a")
    scheduler.release(running, 2)
    assert scheduler.schedule(2) == [Admit(queued)]
    scheduler.release(queued, 3)
    assert scheduler.schedule(3) == [Unload("a", "evicted")]
    scheduler.unloaded("a")
    scheduler.loaded(ScheduledModel(*scheduler.loads, slots=1, keep_alive=9, pinned=False), 4)
    assert scheduler.schedule(4) == [Admit(other), Load("a")]
    assert scheduler.waiting() == [late]


def test_idle_models_make_room_before_busy_ones_and_pinned_ones_never():
    scheduler = with_loaded("busy", "pinned", "old", "new", pinned={"pinned"})
    submit(scheduler, "busy")
    scheduler.schedule(9)
    assert [model.name for model in scheduler.evictable()] == ["old", "new", "busy"]


def test_an_idle_model_leaves_when_its_time_is_up():
    scheduler = with_loaded("a", keep_alive=300)
    assert scheduler.next_deadline() == 300
    assert scheduler.schedule(299) == []
    assert scheduler.schedule(300) == [Unload("a", "idle")]


def test_waiting_is_bounded_but_not_by_the_load_of_ones_own_model():
    scheduler = Scheduler()
    submit(scheduler, "slow", deadline=10)
    behind = submit(scheduler, "other", deadline=10)
    scheduler.schedule(0)
    assert scheduler.schedule(10) == [Expire(behind)]
    assert scheduler.next_deadline() == math.inf


def test_the_time_of_a_load_is_given_back_to_those_who_waited_for_it():
    scheduler = Scheduler()
    first, _ = (submit(scheduler, "a", deadline=4) for _ in range(2))
    scheduler.schedule(0)
    scheduler.loaded(ScheduledModel(*scheduler.loads, slots=1, keep_alive=math.inf, pinned=False), 6)
    assert scheduler.schedule(6) == [Admit(first)]
    assert scheduler.next_deadline() == 10


def test_a_busy_model_is_spared_when_nobody_waits_for_its_room_any_more():
    scheduler = with_loaded("a", slots=2)
    submit(scheduler, "a")
    impatient = submit(scheduler, "b", deadline=5)
    scheduler.schedule(1)
    scheduler.evict(["a"], "b")
    late = submit(scheduler, "a")
    assert scheduler.schedule(4) == []
    assert scheduler.schedule(5) == [Expire(impatient), CancelLoad("b"), Admit(late)]


def test_a_flood_of_embeddings_shuts_no_other_key_out():
    scheduler = with_loaded("a")
    for _ in range(20):
        scheduler.submit(ScheduledRequest("a", owner="flood", takes_slot=False), 3)
        scheduler.schedule(0)
    assert scheduler.submit(ScheduledRequest("a", owner="other", takes_slot=False), 3).owner == "flood"


def test_owners_take_turns():
    scheduler = with_loaded("a")
    greedy = [submit(scheduler, "a", owner="greedy") for _ in range(3)]
    modest = submit(scheduler, "a", owner="modest")
    served = []
    while admitted := scheduler.schedule(0):
        served.append(admitted[0].request)
        scheduler.release(admitted[0].request, 0)
    assert served == [greedy[0], modest, greedy[1], greedy[2]]


def test_a_full_queue_refuses_whoever_holds_most_of_it():
    scheduler = Scheduler()
    greedy = [submit(scheduler, "a", 3, owner="greedy") for _ in range(3)]
    assert scheduler.submit(ScheduledRequest("a", owner="modest"), 3) is greedy[-1]
    one_more = ScheduledRequest("a", owner="greedy")
    assert scheduler.submit(one_more, 3) is one_more


def test_a_full_queue_does_not_refuse_a_request_that_need_not_wait():
    scheduler = with_loaded("idle")
    submit(scheduler, "other", 1)
    request = submit(scheduler, "idle", 1)
    assert Admit(request) in scheduler.schedule(1)


def test_only_models_that_help_are_evicted():
    holders = {"oldest": {"gpu:1": 8}, "older": {"gpu:0": 4}, "newest": {"gpu:0": 4}}
    assert choose_victims({"gpu:0": 6}, {"gpu:0": 2, "gpu:1": 0}, holders) == ["older"]


def test_a_load_that_waits_for_a_busy_model_lets_another_go_ahead():
    scheduler = with_loaded("a")
    busy, _, _ = (submit(scheduler, name) for name in "abc")
    assert scheduler.schedule(1) == [Admit(busy), Load("b")]
    scheduler.evict(["a"], "b")
    assert scheduler.schedule(1) == [Load("c")]
    scheduler.defer("c", behind="b")
    assert scheduler.schedule(1) == []
    scheduler.load_failed("b")
    assert scheduler.schedule(1) == [Load("c")]


def test_a_program_that_nobody_waits_for_gives_way_to_a_load_that_needs_its_memory():
    scheduler = Scheduler()
    first, _ = submit(scheduler, "program"), submit(scheduler, "b")
    submit(scheduler, "url", needs_memory=False)
    assert scheduler.schedule(0) == [Load("program"), Load("url")]
    scheduler.loads["program"].non_blocking = True
    assert scheduler.schedule(0) == [Load("b")]
    scheduler.defer("b", behind="program")
    scheduler.release(first, 1)
    assert scheduler.schedule(1) == [CancelLoad("program"), Load("b")]


def test_the_most_urgent_goes_first_and_the_least_urgent_is_not_starved():
    scheduler = with_loaded("a")
    late, order = submit(scheduler, "a", priority=5), []
    for _ in range(12):
        submit(scheduler, "a")
        (admitted,) = scheduler.schedule(1)
        order.append(admitted.request)
        scheduler.release(admitted.request, 1)
    assert order.index(late) == 8


def test_a_model_that_pauses_requests_is_given_an_urgent_one_when_it_is_full():
    scheduler = with_loaded("a")
    scheduler.models["a"].background_slots = 3
    background = [submit(scheduler, "a", priority=100) for _ in range(4)]
    assert scheduler.schedule(1) == [Admit(request) for request in background[:3]]
    first, _, urgent = submit(scheduler, "a"), submit(scheduler, "a"), submit(scheduler, "a", priority=-1)
    assert scheduler.schedule(1) == [Admit(urgent)]
    scheduler.release(urgent, 2)
    assert scheduler.schedule(2) == [Admit(first)]


def test_a_full_queue_refuses_the_least_urgent():
    scheduler = Scheduler()
    late = submit(scheduler, "a", priority=1)
    assert scheduler.submit(ScheduledRequest("a"), 1) is late
