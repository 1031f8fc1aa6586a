"""The results as a Markdown table."""

import math
import statistics
from collections.abc import Mapping, Sequence

from benchmarks.peers.workloads import Workload

Figures = Mapping[str, Sequence[float]]
"""By server, one for each round."""

OTHER, DRAFTED = "the other", "Moorage with a draft"


def heading(*, other: bool = False) -> str:
    cells = ["workload", "unit", "rounds", "Moorage", "llama-server", "Ollama", "vs llama-server", "target"]
    cells += [
        "vs its best flags",
        "vs Ollama",
        "with a draft",
        "its target",
        "short of",
        *[f"vs {OTHER}"] * other,
    ]
    return f"| {' | '.join(cells)} |\n{'|---' * len(cells)}|"


def row(workload: Workload, figures: Figures) -> str:
    """Figures are medians, give or take half the range. A ratio is above 1 where Moorage is the better."""
    ratios = {name: _ratio(workload, figures["Moorage"], theirs) for name, theirs in figures.items()}
    plain, ollama = ratios.get("llama-server"), ratios.get("Ollama")
    flagged = [
        ratio for name, ratio in ratios.items() if name.startswith("llama-server ") and ratio is not None
    ]
    best = min(flagged if plain is None else [plain, *flagged]) if flagged else None
    drafted = None
    if {DRAFTED, "llama-server"} <= figures.keys():
        drafted = _ratio(workload, figures[DRAFTED], figures["llama-server"])
    if DRAFTED in figures and best is not None:  # Each server is held against the other at its best.
        rivals = [theirs for name, theirs in figures.items() if name.startswith("llama-server")]
        best = max(best, min(_ratio(workload, figures[DRAFTED], theirs) or 0 for theirs in rivals))
    bars = {
        "target": (plain, workload.target),
        "its target": (drafted, workload.draft_target),
        "best flags": (best, workload.flags_target),
        "Ollama": (ollama, 1),
    }
    short = [
        name for name, (ratio, bar) in bars.items() if ratio is not None and bar and round(ratio, 2) < bar
    ]
    cells = [workload.title, workload.unit, str(len(figures["Moorage"]))]
    cells += [_spread(figures.get(name, ())) for name in ("Moorage", "llama-server", "Ollama")]
    shown = plain, workload.target, best, ollama, drafted, drafted and workload.draft_target
    cells += ["" if ratio is None else f"{ratio:.2f}" for ratio in shown]
    cells += [", ".join(short), *([f"{ratios[OTHER] or 0:.2f}"] if OTHER in ratios else [])]
    return f"| {' | '.join(cells)} |"


def _ratio(workload: Workload, ours: Sequence[float], theirs: Sequence[float]) -> float | None:
    """The median over rounds, each compared within itself, so that a drift in the machine's speed cancels."""
    if not workload.is_rate and not any(theirs):  # A server that has stopped has no size to compare.
        return None
    pairs = zip(ours, theirs, strict=True) if workload.is_rate else zip(theirs, ours, strict=True)
    ratios = [above / below if below else math.inf for above, below in pairs if above or below]
    return statistics.median(ratios) if ratios else None


def _spread(figures: Sequence[float]) -> str:
    if not any(figures):
        return ""
    median = statistics.median(figures)
    text = f"{median:,.0f}" if median >= 100 else f"{median:.3g}"
    return (
        f"{text} ±{(max(figures) - min(figures)) / 2 / median:.0%}" if len(figures) > 1 and median else text
    )
