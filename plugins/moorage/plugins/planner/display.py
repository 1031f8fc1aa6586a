"""A plan on a terminal: a bar for each device, then the reasons and the ways out."""

import itertools
import json
import textwrap
from collections.abc import Sequence
from typing import NamedTuple

from rich.console import Console
from rich.text import Text

from moorage.sdk import CPU, Alternative, Device, DeviceUse, Placement, format_bytes
from moorage.sdk.terminal import describe_kernels

_BAR_WIDTH = 60
_NOTICEABLE = 1.2


class _Part(NamedTuple):
    """Each has a glyph of its own, so that a bar can be read without colour."""

    label: str
    glyph: str
    ascii_glyph: str
    style: str


_PARTS = (
    _Part("weights", "█", "#", "blue"),
    _Part("KV", "▓", "=", "magenta"),
    _Part("compute", "▒", "+", "yellow"),
    _Part("free", "·", ".", "dim"),
    _Part("in use", "░", "x", "dim"),
)


def show_plan(model: str, placement: Placement, fits: bool, devices: Sequence[Device]) -> None:
    console = Console(markup=False, emoji=False, highlight=False)  # names are text, whatever is in them
    console.print(_headline(model, placement, fits), soft_wrap=True)
    for sentence in filter(None, (_speed(placement), placement.advice)):
        console.print(sentence, soft_wrap=True)
    uses = {use.id: use for use in placement.devices}
    for device in sorted(devices, key=lambda device: device.id == CPU):
        if device.id in uses:
            console.print()
            for line in _device(device, uses[device.id], console):
                console.print(line, soft_wrap=True)
    _print_list(console, "CPU kernels", describe_kernels(placement.kernels))
    _print_list(console, "Why", placement.reasons)
    _print_list(console, "What would fit", [_offer(each, placement) for each in placement.alternatives])


def _headline(model: str, placement: Placement, fits: bool) -> Text:
    if placement.unmeasured:
        return Text.assemble((model, "bold"), " has no plan")
    if not fits:
        verdict = "does not fit", "red"
    elif placement.gpu_layers == placement.layers and not placement.cpu_experts:
        verdict = "fits", "green"
    else:
        verdict = "fits, partly on the CPU" if placement.gpu_layers else "fits on the CPU", "yellow"
    facts = f"{placement.gpu_layers} of {placement.layers} layers on GPUs"
    facts += f", context {placement.context:,}" if placement.context else ""
    return Text.assemble((model, "bold"), " ", verdict, f": {facts}", " (an estimate)" * placement.estimated)


def _device(device: Device, use: DeviceUse, console: Console) -> list[Text]:
    spare = device.free_bytes - use.total_bytes
    others = max(device.total_bytes - device.free_bytes, 0)
    sizes = (use.weights_bytes, use.kv_bytes, use.compute_bytes, max(spare, 0), others)
    glyphs = [part.ascii_glyph if console.options.ascii_only else part.glyph for part in _PARTS]
    bar, legend = Text("  "), Text()
    widths = apportion(sizes, min(_BAR_WIDTH, console.width - 2))
    for part, glyph, size, width in zip(_PARTS, glyphs, sizes, widths, strict=True):
        bar.append(glyph * width, part.style)
        if size:
            legend.append(f"  {glyph}", part.style).append(f" {part.label} {format_bytes(size)}")
    if spare < 0:
        legend.append(f"  {format_bytes(-spare)} more than is free now", "red")
    layers = f"{use.layers} layer{'s' * (use.layers != 1)}"
    backend = f", backend {use.backend}" if use.backend and device.id != CPU else ""
    title = f"  {device.name}, {format_bytes(device.total_bytes)}{backend}: {layers}"
    return [Text.assemble((device.id, "bold"), title), bar, legend]


def apportion(sizes: Sequence[int], width: int) -> list[int]:
    """Share `width` cells in proportion. Whatever is there at all gets one."""
    rest, total = max(width - sum(map(bool, sizes)), 0), sum(sizes) or 1
    edges = [round(rest * edge / total) for edge in itertools.accumulate(sizes, initial=0)]
    return [
        end - start + bool(size) for size, (start, end) in zip(sizes, itertools.pairwise(edges), strict=True)
    ]


def _offer(alternative: Alternative, placement: Placement) -> str:
    change = " and ".join(f"{key} = {json.dumps(value)}" for key, value in alternative.change.items())
    effect = f"puts {alternative.gpu_layers} of {placement.layers} layers on GPUs"
    speed = (
        f", for about {_about(alternative.tokens_per_second)} tokens/s"
        if alternative.tokens_per_second
        else ""
    )
    return f"{change} {effect if alternative.gpu_layers else 'fits in RAM'}{speed}"


def _speed(placement: Placement) -> str:
    if not (placement.tokens_per_second and placement.prompt_tokens_per_second):
        return ""
    best = max((each.tokens_per_second or 0 for each in placement.alternatives), default=0)
    instead = f" instead of {_about(best)}" if best > _NOTICEABLE * placement.tokens_per_second else ""
    prompts = f"prompts are read at about {_about(placement.prompt_tokens_per_second)}"
    return f"Predicted: about {_about(placement.tokens_per_second)} tokens/s{instead}; {prompts}."


def _about(rate: float) -> str:
    """Two figures are all that a prediction has."""
    return f"{float(f'{rate:.2g}'):,g}"


def _print_list(console: Console, title: str, items: Sequence[str]) -> None:
    if not items:
        return
    console.print(f"\n{title}", style="bold")
    for item in items:
        lines = textwrap.fill(item, console.width, initial_indent="  - ", subsequent_indent="    ")
        console.print(lines if console.is_terminal else f"  - {item}", soft_wrap=True)
