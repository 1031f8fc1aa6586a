"""Runs the small model in a given layout, and compares its logits with the CPU's."""

import math
from collections.abc import Sequence

from msgspec import Struct

from moorage.sdk import (
    Backend,
    Device,
    Failed,
    Job,
    Layout,
    LoadedModel,
    Logprob,
    Model,
    MoorageError,
    Options,
    Probe,
    Text,
)
from moorage.sdk.backends import bind

Replies = list[list[Logprob]]
"""For each prompt, the reply's tokens with their top log-probabilities."""

_PROMPT_LENGTHS = (5, 40, 150)  # a GPU picks its kernels by the size of the batch
_REPLY_TOKENS, _TOP_LOGPROBS = 4, 10
_WORDS = range(300, 1000)


class Trial(Struct, frozen=True):
    backend: Backend
    devices: tuple[Device, ...]
    model: Model
    layout: Layout
    resize_to: int | None = None


def run_trial(probe: Probe, trial: Trial) -> Replies:
    """Runs in a child, which a faulty driver may bring down."""
    engine = probe.open_engine(trial.backend)
    loaded = engine.load(trial.model, trial.layout, bind(engine.devices(), trial.devices))
    if trial.resize_to:
        _reply(loaded, _WORDS[:40])
        loaded.resize(trial.resize_to)
    placement = loaded.placement()
    layers = {use.id: use.layers for use in placement.devices}
    if any(layers.get(share.device) != share.layers for share in trial.layout.gpus):
        raise MoorageError(f"The layers went to {layers}, not where they were sent.")
    if placement.context != (trial.resize_to or trial.layout.context):
        raise MoorageError(f"The context holds {placement.context:,} tokens, which was not asked for.")
    return [_reply(loaded, _WORDS[length::3][:length]) for length in _PROMPT_LENGTHS]


def difference(found: Replies, expected: Replies) -> float:
    """The most by which a likely token's log-probability is off. NaN is infinitely far."""
    gaps = []
    for reply, reference in zip(found, expected, strict=True):
        if len(reply) != len(reference):
            return math.inf
        for step, wanted in zip(reply, reference, strict=True):
            seen = {alternative.token: alternative.logprob for alternative in step.top}
            floor = min(seen.values())  # a token that is not listed is at least this unlikely
            gaps += [
                abs(seen[alternative.token] - alternative.logprob)
                if alternative.token in seen
                else alternative.logprob - floor
                for alternative in wanted.top
            ]
            if step.token != wanted.token:
                break  # after a near tie, the two go on from different texts
    return max(math.inf if math.isnan(gap) else gap for gap in gaps)


def _reply(loaded: LoadedModel, prompt: Sequence[int]) -> list[Logprob]:
    assert loaded.generator and loaded.tokenizer
    events: list[object] = []
    options = Options(temperature=0, num_predict=_REPLY_TOKENS)
    job = Job(
        prompt=list(prompt),
        tokenizer=loaded.tokenizer,
        options=options,
        emit=events.append,
        logprobs=_TOP_LOGPROBS,
    )
    loaded.generator.prepare(job).start()
    while loaded.generator.step():
        pass
    if isinstance(events[-1], Failed):
        raise events[-1].error()
    return [step for event in events if isinstance(event, Text) for step in event.logprobs]
