"""Says why a layout is as it is: a cause, then a remedy, for all that is left on the CPU or unused."""

from collections.abc import Iterator, Sequence

from moorage.plugins.planner.budget import Budget
from moorage.plugins.planner.search import Search
from moorage.sdk import CPU, Device, Layout, format_bytes


def explain(search: Search, base: Layout, layout: Layout) -> Iterator[str]:
    """`base` is what was asked for, and `layout` what was found. The gravest reason comes first."""
    yield from _host(search, layout)
    trained = search.demand.shape.trained_context
    if 0 < search.measure(layout).context <= trained < layout.context:
        yield f"The model reads at most {trained:,} tokens, so a larger context has no effect."
    elif layout.context > trained:
        yield (
            f"The model was trained on {trained:,} tokens, and a request gets no more than that. Only "
            f"`context = {layout.context}` in the config gives this many; answers degrade past the limit."
        )
    if search.demand.settings.placement == "cpu":
        yield 'The model runs on the CPU because placement = "cpu". Remove that to use GPUs.'
        return
    yield from _layers(search, base, layout)
    yield from _experts(search, base, layout)
    yield from _projector(search, layout)
    if layout.context < base.context:
        yield (
            f"The context is {layout.context:,}, not {base.context:,}, to keep every layer on GPUs. "
            "Set `context` to have more, at the cost of speed."
        )
    if search.wanted:
        idle = (card for card in search.budget.offered if card.id not in layout.device_ids)
        yield from (f"{card.id} ({card.name}) {_why_idle(search, card, layout)}" for card in idle)


def _host(search: Search, layout: Layout) -> Iterator[str]:
    need, free = search.budget.host_need(search.measure(layout)), search.budget.host.free_bytes
    if need > free:
        shared = any(c.bounded_by_ram and c.id in layout.device_ids for c in search.budget.cards)
        yield (
            f"It needs {format_bytes(need)} of RAM{', which the integrated GPU shares,' if shared else ''} "
            f"and {format_bytes(free)} is available. Free some, or use a smaller context or model."
        )


def _layers(search: Search, base: Layout, layout: Layout) -> Iterator[str]:
    layers, placed = search.demand.shape.layers, search.measure(layout).gpu_layers
    if search.wanted < layers:
        yield (
            f"gpu_layers (or a request's num_gpu) allows {search.wanted} of {layers} layers on GPUs. "
            "Remove it to allow all."
        )
    if search.wanted and not search.budget.offered:
        settings = search.demand.settings
        narrowed = "Check its `devices` and `backend`. " if settings.devices or settings.backend else ""
        yield f"No GPU is available to this model. {narrowed}`moorage doctor` shows what this machine has."
    elif search.uses_gpus and placed < search.wanted:
        yield f"Only {placed} of {layers} layers fit on GPUs. {_shortfall(search, base)}"


def _experts(search: Search, base: Layout, layout: Layout) -> Iterator[str]:
    asked = search.demand.settings.cpu_experts
    if asked and not search.demand.shape.has_experts:
        yield "cpu_experts has no effect: this model has no experts. Remove it."
    elif asked and layout.gpus:
        yield f"The experts of {layout.cpu_experts} layers stay in RAM, as cpu_experts asks."
    elif layout.cpu_experts and layout.gpus:
        kept = f"The experts of {layout.cpu_experts} layers stay in RAM, as that slows it the least."
        has_every_layer = search.measure(layout).gpu_layers == search.wanted
        yield f"{kept} {_shortfall(search, base)}" if has_every_layer else kept


def _projector(search: Search, layout: Layout) -> Iterator[str]:
    if layout.projector == CPU and layout.gpus:
        yield (
            f"The vision projector is on the CPU, so images are slow: no card has "
            f"{format_bytes(search.projector_bytes(layout))} left for it beside the layers. "
            "Use a smaller context, or vision = false to leave it out."
        )


def _shortfall(search: Search, base: Layout) -> str:
    """How far the cards are from holding everything, and which part of the model is to blame."""
    budget = search.budget
    need = max(search.survey(base).devices, key=lambda use: use.layers if use.id != CPU else -1)
    room = sum(map(budget.room, budget.cards))
    sizes = (
        f"It needs {format_bytes(need.total_bytes)} ({format_bytes(need.weights_bytes)} of weights, "
        f"{format_bytes(need.kv_bytes)} of KV cache, {format_bytes(need.compute_bytes)} to compute), "
        f"and {_free_memory(budget)}."
    )
    if need.weights_bytes > room:
        return f"{sizes} The weights alone are too large: use a smaller quantisation or model, or more cards."
    if need.total_bytes <= room:
        sizes += " Layers cannot be cut, and each card needs its own space to compute."
    if need.weights_bytes + need.compute_bytes <= room and need.kv_bytes:
        return (
            f"{sizes} The KV cache for a context of {base.context:,} is what does not fit: "
            "lower `context`, or quantise it with `kv_cache`."
        )
    return f"{sizes} Lower `batch` or `reserve`, or use a smaller quantisation."


def _free_memory(budget: Budget) -> str:
    free = format_bytes(sum(card.free_bytes for card in budget.cards))
    owner = f"{budget.cards[0].id} has" if len(budget.cards) == 1 else f"the {len(budget.cards)} cards have"
    each = "" if len(budget.cards) == 1 else " on each"
    reserve = f", less a reserve of {format_bytes(budget.reserve)}{each}" if budget.reserve else ""
    return f"{owner} {free} free{reserve}{_contexts(budget.cards)}"


def _contexts(cards: Sequence[Device]) -> str:
    size = sum(card.context_bytes for card in cards)
    return f", less {format_bytes(size)} for the driver" if size else ""


def _why_idle(search: Search, card: Device, layout: Layout) -> str:
    if card in search.budget.outclassed:
        return "is not used: it is integrated, and there is a discrete card. To use it, name it in `devices`."
    if search.measure(layout).gpu_layers >= search.wanted and search.budget.room(card):
        return "is left free: the model does not need it."
    return (
        f"is not used: its {format_bytes(card.free_bytes)} free, less a reserve of "
        f"{format_bytes(search.budget.reserve)}{_contexts([card])}, holds no layer. "
        "Free some of its memory, or lower `reserve`."
    )
