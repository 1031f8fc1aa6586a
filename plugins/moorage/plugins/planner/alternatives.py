"""The smallest changes of config that would make a model fit. A dry run has confirmed each."""

import contextlib
from collections.abc import Iterator
from functools import partial

from msgspec import structs

from moorage.plugins.planner.boundary import Trial
from moorage.plugins.planner.concessions import CONTEXT_STEP, Goal, best_layout, largest_context
from moorage.plugins.planner.search import Search
from moorage.sdk import CacheType, Layout, MoorageError

Changes = dict[Layout, dict[str, int | str | bool]]
"""The config keys that would give each layout."""

_SMALLER_CACHES: dict[str, tuple[CacheType, ...]] = {
    "f32": ("f16", "q8_0", "q4_0"),
    "f16": ("q8_0", "q4_0"),
    "bf16": ("q8_0", "q4_0"),
    "q4_0": (),
}


def for_gpus(search: Search, base: Layout) -> Changes:
    """Changes that put the model wholly on GPUs."""
    return _changes(search, search.whole, base)


def for_host(search: Search, base: Layout) -> Changes:
    """Changes that let the model load at all, where RAM is short."""
    return _changes(search, partial(_loadable, search), base)


def _loadable(search: Search, base: Layout) -> Trial:
    layout = best_layout(search, base)
    slack = search.budget.host_slack(search.measure(layout))
    return Trial(layout if slack >= 0 else None, slack)


def _changes(search: Search, goal: Goal, base: Layout) -> Changes:
    found = list(_single_changes(search, goal, base))
    if not found and base.projector:  # perhaps only two changes together will do
        blind = structs.replace(base, projector=None)
        found = list(filter(None, [largest_context(goal, blind, CONTEXT_STEP)]))
    return {layout: _difference(base, layout) for layout in found}


def _single_changes(search: Search, goal: Goal, base: Layout) -> Iterator[Layout]:
    # Where the least context does not fit, neither does a smaller cache type.
    if layout := largest_context(goal, base, CONTEXT_STEP):
        yield layout
        if search.demand.shape.has_kv_cache and (layout := _with_smaller_cache(goal, base)):
            yield layout
    if base.parallel > 1 and (layout := goal(structs.replace(base, parallel=1)).layout):
        yield layout
    if base.projector and (layout := goal(structs.replace(base, projector=None)).layout):
        yield layout


def _with_smaller_cache(goal: Goal, base: Layout) -> Layout | None:
    for kind in _SMALLER_CACHES.get(base.kv_cache, ("q4_0",)):
        with contextlib.suppress(MoorageError):  # not every model can have a quantised cache
            if layout := goal(structs.replace(base, kv_cache=kind)).layout:
                return layout
    return None


def _difference(base: Layout, layout: Layout) -> dict[str, int | str | bool]:
    keys = (key for key in ("context", "kv_cache", "parallel") if getattr(base, key) != getattr(layout, key))
    change = {key: getattr(layout, key) for key in keys}
    return change | ({"vision": False} if base.projector and not layout.projector else {})
