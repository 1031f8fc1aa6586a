"""The model's own log-probabilities, before any logits processor, bias, penalty, grammar or temperature."""

import numpy as np

from moorage.sdk import Floats, Logprob, Tokenizer

_IMPOSSIBLE = -9999.0
"""Stands for minus infinity, which JSON cannot carry."""


def log_softmax(logits: Floats) -> Floats:
    """Return a new array, so that the sampler is free to overwrite `logits`."""
    shifted: Floats = logits - logits.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def describe(token: int, logprobs: Floats, alternatives: int, tokenizer: Tokenizer) -> Logprob:
    """The chosen token, with the likeliest `alternatives` in falling order."""

    def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
        logprob = max(_IMPOSSIBLE, float(logprobs[token]))
        return Logprob(token=token, piece=tokenizer.piece(token), logprob=logprob, top=top)

    count = min(alternatives, len(logprobs))
    if count == 1:  # Evaluations ask for this at every token, and it is far quicker.
        best = [int(logprobs.argmax())]
    else:
        best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    return entry(token, tuple(sorted(map(entry, best), key=lambda other: -other.logprob)))
