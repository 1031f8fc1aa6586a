"""What the planner gives up, in order, when a model does not fit. Quality is never among it."""

from collections.abc import Callable

from msgspec import structs

from moorage.plugins.planner.boundary import Trial, find_boundary
from moorage.plugins.planner.search import Search
from moorage.sdk import Layout

Goal = Callable[[Layout], Trial]

CONTEXT_STEP = 256
_CONTEXT_TOLERANCE = 0.03


def best_layout(search: Search, base: Layout) -> Layout:
    """The best that the cards hold at this context: all, else all but some experts, else fewer layers."""
    if not search.uses_gpus:
        return base
    if layout := search.all_layers(base).layout:
        return layout
    shape, settings = search.demand.shape, search.demand.settings
    if shape.has_experts and settings.cpu_experts is None:
        # A token reads few of the experts, so they are the cheapest weights to leave in RAM.
        blocks = shape.layers - 1
        layout = find_boundary(
            lambda number: search.all_layers(structs.replace(base, cpu_experts=number)), safe=blocks, failed=0
        )
        if layout:
            return layout
        layout = search.most_layers(structs.replace(base, cpu_experts=blocks))
        return layout if layout.gpus else base
    return search.most_layers(base)


def largest_context(goal: Goal, base: Layout, least: int) -> Layout | None:
    """The layout with nearly the largest context that meets `goal`, which `base` does not."""
    if least >= base.context:
        return None
    return find_boundary(
        lambda context: goal(structs.replace(base, context=context)),
        safe=least,
        failed=base.context,
        step=CONTEXT_STEP,
        tolerance=_CONTEXT_TOLERANCE,
    )
