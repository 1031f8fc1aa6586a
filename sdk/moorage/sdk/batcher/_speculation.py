"""Speculative decoding: adds draft tokens to a batch, and verifies them."""

import sys
from collections.abc import Sequence

from moorage.sdk import Floats
from moorage.sdk.batcher._batch import ScheduledSequence
from moorage.sdk.batcher._draft_model import DraftModel
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._ngram import DraftCost
from moorage.sdk.batcher._primitives import Decoder
from moorage.sdk.batcher._scheduler import SequenceState
from moorage.sdk.batcher._tokens import common_prefix


class Speculator:
    """Drafts from the request's own n-grams, or from a draft model where that is accepted more often."""

    def __init__(self, decoder: Decoder, draft: Decoder | Drafter | None) -> None:
        self.drafted = 0
        self.accepted = 0
        self._decoder = decoder
        self._traits = traits = decoder.traits
        if draft is not None and not isinstance(draft, Drafter):
            draft = DraftModel(draft, traits.vocabulary)
        self._draft = draft
        self._recurrent = traits.memory == "recurrent"
        self._previous = 0

    def admitted(self, sequence: SequenceState) -> None:
        self._previous = 0  # Otherwise a reply's batches would depend on the reply before it.
        if self._draft:
            self._draft.assign(
                sequence.slot.seq_id, sequence.request.tokens, greedy=sequence.request.repeatable
            )

    def extend(self, batch: Sequence[ScheduledSequence]) -> None:
        """Add draft tokens to a batch in which every sequence samples, sharing out the spare rows."""
        traits = self._traits
        draft_cost = DraftCost(traits, sum(len(scheduled.tokens) for scheduled in batch), self._previous)
        spare = min(traits.outputs - len(batch), traits.batch - draft_cost.batch)
        for index, scheduled in enumerate(batch):
            limit = min(spare // (len(batch) - index), scheduled.state.request.tokens_left - 1)
            # A recurrent model decodes rolled-back tokens again. It drafts only once it has caught up.
            if limit <= 0 or (self._recurrent and len(scheduled.tokens) > 1):
                continue
            if draft_tokens := self._propose(scheduled.state, limit, draft_cost):
                scheduled.draft_tokens = draft_tokens
                spare -= len(draft_tokens)
                draft_cost = DraftCost(traits, draft_cost.batch + len(draft_tokens), self._previous)
                if traits.needs_checkpoint(len(draft_tokens)):
                    scheduled.checkpoint = self._decoder.checkpoint(scheduled.state.slot.seq_id, sys.maxsize)
        self._previous = draft_cost.batch

    def verify(self, scheduled: ScheduledSequence, draft_tokens: list[int], rows: Floats) -> bool:
        """Sample while the draft tokens match, and roll back the rest. Return False if that fails.

        Every token is sampled as it would be without a draft, so logits processors see accepted tokens only.
        """
        request, slot = scheduled.state.request, scheduled.state.slot
        base = len(request.tokens)
        new: list[int] = []
        while not request.finished and new == draft_tokens[: len(new)]:
            request.sample_next(rows[len(new)])
            new = request.tokens[base:]
        accepted = common_prefix(new, draft_tokens)
        self.drafted += len(draft_tokens)
        self.accepted += accepted
        if accepted < len(draft_tokens) and scheduled.checkpoint:
            return self._decoder.rewind(slot.seq_id, len(slot.tokens), scheduled.checkpoint)
        slot.tokens += scheduled.tokens + draft_tokens[:accepted]
        if accepted == len(draft_tokens):
            return True
        length = len(slot.tokens)
        possible = self._recurrent or length >= self._decoder.min_length(slot.seq_id)
        return possible and self._decoder.rewind(slot.seq_id, length)

    def _propose(self, sequence: SequenceState, limit: int, draft_cost: DraftCost) -> list[int]:
        request, seq_id, draft = sequence.request, sequence.slot.seq_id, self._draft
        if (ngrams := request.ngram_proposer) is None:
            return []
        from_ngrams = ngrams.propose(limit, draft_cost)
        # A seeded request gets no drafts from a model: those depend on what the draft model has cached, and
        # would change how the reply is batched.
        if draft is None or request.seeded or (from_ngrams and ngrams.acceptance >= draft.acceptance(seq_id)):
            return from_ngrams
        return draft.propose(seq_id, request.tokens, limit, draft_cost) or from_ngrams
