"""From a demand to a plan: find a layout, judge it by the policy, explain it, and offer ways out."""

from collections.abc import Iterator, Sequence

from msgspec import structs

from moorage.plugins.planner import alternatives
from moorage.plugins.planner.budget import Budget
from moorage.plugins.planner.concessions import best_layout, largest_context
from moorage.plugins.planner.reasons import explain
from moorage.plugins.planner.search import Search
from moorage.sdk import CPU, Alternative, Demand, Device, Layout, Measure, Plan, Predict, format_bytes

_REFUSAL = 'placement = "gpu" allows no part of it on the CPU. With "auto", it would run more slowly.'


def plan_memory(demand: Demand, devices: Sequence[Device], measure: Measure, predict: Predict) -> Plan:
    search = Search(demand, Budget(devices, demand.settings), measure)
    base = _base_layout(search)
    layout = _with_less_context(search, base) or best_layout(search, base)
    layout, without_head = _with_mtp(search, layout)
    placement = search.measure(layout)
    has_ram = search.budget.host_slack(placement) >= 0
    refused = demand.settings.placement == "gpu" and not (
        _is_whole(search, base, layout) and placement.gpu_layers == placement.layers
    )
    reasons = (
        *explain(search, base, layout),
        *without_head,
        *placement.reasons,
        *([_REFUSAL] if refused and has_ram else []),
    )
    others = _alternatives(search, base, layout, short_of_ram=not has_ram and not refused)
    offers = tuple(_offers(search, others, predict))
    placement = structs.replace(
        placement, reasons=reasons, alternatives=offers, cpu_experts=layout.cpu_experts
    )
    return Plan(layout=layout, placement=placement, fits=has_ram and not refused)


def _base_layout(search: Search) -> Layout:
    """What was asked for, all on the CPU."""
    shape, settings = search.demand.shape, search.demand.settings
    experts = (settings.cpu_experts or 0) if shape.has_experts and search.uses_gpus else 0
    return Layout(
        context=search.demand.context,
        parallel=settings.parallel,
        kv_cache=settings.kv_cache,
        threads=settings.threads or search.budget.host.threads or 1,
        batch=settings.batch,
        cpu_experts=min(experts, shape.layers - 1),
        projector=CPU if shape.has_projector and settings.vision else None,
    )


def _with_less_context(search: Search, base: Layout) -> Layout | None:
    """A context that nobody asked for gives way, where that alone keeps the model on GPUs."""
    goal = search.whole if search.demand.settings.placement == "gpu" else search.all_layers
    if not search.uses_gpus or goal(base).layout:
        return None
    return largest_context(goal, base, search.demand.min_context)


def _with_mtp(search: Search, layout: Layout) -> tuple[Layout, list[str]]:
    """The head only makes replies quicker, so nothing gives way to it. If it is left out, say why."""
    if not search.demand.shape.has_mtp:
        return layout, []
    drafting = structs.replace(layout, mtp=True)
    if search.fits_cards(drafting) and search.budget.host_slack(search.measure(drafting)) >= 0:
        return drafting, []
    extra = format_bytes(search.measure(drafting).total_bytes - search.measure(layout).total_bytes)
    remedy = "A lower `parallel` or `context` may make room."
    return layout, [f"Its MTP head, which speeds up replies, is left out: it needs {extra} more. {remedy}"]


def _is_whole(search: Search, base: Layout, layout: Layout) -> bool:
    """Whether nothing is on the CPU that the settings did not put there."""
    return (
        search.measure(layout).gpu_layers >= search.wanted
        and layout.cpu_experts == base.cpu_experts
        and layout.projector != CPU
    )


def _alternatives(
    search: Search, base: Layout, layout: Layout, *, short_of_ram: bool
) -> alternatives.Changes:
    offers = {}
    if search.uses_gpus and not _is_whole(search, base, layout):
        offers = alternatives.for_gpus(search, base)
    if short_of_ram and not offers:
        offers = alternatives.for_host(search, base)
    if search.demand.settings.placement == "gpu" and layout.cpu_experts > base.cpu_experts:
        placement = search.measure(layout)
        if placement.gpu_layers == placement.layers and search.budget.host_slack(placement) >= 0:
            offers[layout] = {"cpu_experts": layout.cpu_experts}
    return offers


def _offers(search: Search, changes: alternatives.Changes, predict: Predict) -> Iterator[Alternative]:
    for layout, change in changes.items():
        speed = predict(layout)
        yield Alternative(
            change=change,
            gpu_layers=search.measure(layout).gpu_layers,
            tokens_per_second=speed.tokens_per_second if speed else None,
            prompt_tokens_per_second=speed.prompt_tokens_per_second if speed else None,
        )
