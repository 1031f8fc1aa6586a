"""Which model would make a good draft for another, and how much faster it would make replies."""

import json
from collections.abc import Iterable

from moorage.core.types.models import Model
from moorage.core.types.placement import Plan

PROSE_ACCEPTANCE, CODE_ACCEPTANCE = 0.65, 0.85
"""The share of draft tokens that are accepted, as measured with one pair of models."""

_LARGEST_SHARE = 1 / 3
_LONGEST_DRAFT = 8
_LEAST_SPEEDUP = 1.1


def could_use_draft(model: Model, plan: Plan) -> bool:
    """Whether the model has no source of drafts yet, and enough is known to say what one would gain."""
    is_known = bool(plan.fits and plan.placement.tokens_per_second and model.details.vocabulary)
    has_drafts = bool(model.draft) or plan.layout.mtp
    return is_known and _generates(model) and model.settings.speculation and not has_drafts


def best_draft(model: Model, others: Iterable[Model]) -> Model | None:
    """The smallest that would serve: all are assumed to be accepted equally often."""
    suitable = (
        other
        for other in others
        if other.details.vocabulary == model.details.vocabulary
        and other.size_bytes <= _LARGEST_SHARE * model.size_bytes
        and _generates(other)
        and not any(problem.severity == "fault" for problem in other.problems)
    )
    return min(suitable, key=lambda other: (other.size_bytes, other.name), default=None)


def draft_advice(name: str, target: Plan, draft: Plan) -> str:
    """Sentences for the target's plan, or none if the draft would not pay. `draft` was planned beside it."""
    main, small = target.placement, draft.placement
    is_beside = draft.fits and small.gpu_layers == (small.layers if main.gpu_layers else 0)
    if not (
        is_beside and main.tokens_per_second and main.prompt_tokens_per_second and small.tokens_per_second
    ):
        return ""
    # A draft token costs a step of the draft model, and is then verified as a prompt's token is read.
    cost = main.tokens_per_second * (1 / small.tokens_per_second + 1 / main.prompt_tokens_per_second)
    prose, code = _speedup(PROSE_ACCEPTANCE, cost), _speedup(CODE_ACCEPTANCE, cost)
    if prose < _LEAST_SPEEDUP:
        return ""
    return (
        f"With {name} as its draft model, a reply is predicted to be {prose:.1f} times as fast for prose and "
        f"{code:.1f} times for code, assuming that {PROSE_ACCEPTANCE:.0%} and {CODE_ACCEPTANCE:.0%} of draft "
        f"tokens are accepted. Add `draft = {json.dumps(name, ensure_ascii=False)}` to this model's table in "
        "the config."
    )


def _speedup(acceptance: float, cost: float) -> float:
    """At the best length of draft. `cost` is that of one draft token, in steps of the target."""
    return max(
        (1 - acceptance ** (length + 1)) / (1 - acceptance) / (1 + length * cost)
        for length in range(_LONGEST_DRAFT + 1)
    )


def _generates(model: Model) -> bool:
    return "completion" in model.details.capabilities
