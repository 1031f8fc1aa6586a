"""The search, held against trying everything."""

from hypothesis import given
from hypothesis import strategies as st

from moorage.plugins.planner.boundary import Trial, find_boundary
from moorage.plugins.planner.budget import Budget
from moorage.plugins.planner.display import apportion
from moorage.sdk import CPU, GIB, MIB, Layout, ModelSettings
from tests.planner.paper import PaperModel, card

models = st.builds(
    PaperModel,
    weights=st.lists(st.integers(100, 900).map(MIB.__mul__), min_size=1, max_size=10).map(tuple),
    cache=st.lists(st.integers(0, 20_000), min_size=1, max_size=3).map(tuple),
)
# A card holds any one layer, or none. Between those, filling each card in turn may not be the best there is.
machines = st.lists(st.floats(2.4, 5) | st.just(1.01), min_size=1, max_size=3).map(
    lambda sizes: [card(str(i), size) for i, size in enumerate(sizes)]
)


@given(models, machines)
def test_a_plan_fits_and_no_split_holds_more(model, cards):
    plan = model.plan(*cards, parallel=1)
    used = plan.placement.bytes_by_device
    assert all(used.get(each.id, 0) <= each.free_bytes - GIB for each in cards)
    budget = Budget([card(CPU, 64, "cpu"), *cards], ModelSettings())
    assert plan.placement.gpu_layers >= model.most_layers(budget.rooms(budget.cards))


@given(models, machines)
def test_an_alternative_keeps_its_promise(model, cards):
    for alternative in model.plan(*cards).placement.alternatives:
        placement = model.plan(*cards, **alternative.change).placement
        assert placement.gpu_layers == alternative.gpu_layers == placement.layers


@given(st.integers(0, 999), st.sampled_from([0, 1, 3]), st.booleans())
def test_a_boundary_is_exact_and_quick_however_misleading_the_slack(edge, power, downwards):
    tried = []

    def attempt(value):
        tried.append(value)
        distance = edge - (1000 - value if downwards else value)
        return Trial(Layout(context=value) if distance >= 0 else None, distance**power)

    safe, failed = (1000, 0) if downwards else (0, 1000)
    assert find_boundary(attempt, safe=safe, failed=failed).context == abs(safe - edge)
    assert len(tried) <= (5 if power == 1 else 22)


@given(st.lists(st.integers(0, 2**40), min_size=1, max_size=5).filter(any), st.integers(5, 80))
def test_a_bar_has_its_width_and_hides_no_part(sizes, width):
    cells = apportion(sizes, width)
    assert sum(cells) == width
    assert [n > 0 for n in cells] == [size > 0 for size in sizes]
