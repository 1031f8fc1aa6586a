"""Speculative decoding: adds draft tokens to a batch, and verifies them."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from statistics import median_low

from msgspec import structs

from moorage.sdk import Floats
from moorage.sdk.batcher._batch import ScheduledSequence
from moorage.sdk.batcher._draft_cost import DraftCost, StepTimeFit
from moorage.sdk.batcher._draft_model import DraftModel
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._history import DraftHistory
from moorage.sdk.batcher._primitives import Decoder
from moorage.sdk.batcher._request import Request
from moorage.sdk.batcher._scheduler import SequenceState
from moorage.sdk.batcher._tokens import common_prefix

_SHALLOW = 256
"""Below this many cached tokens, attention costs next to nothing."""
_NARROW = 4
"""In a batch of more sequences, short matches seldom pay, and searching for them would slow every step."""
_WIDE_SEARCH_INTERVAL = 12


class Speculator:
    """Drafts from earlier text, or from a draft model where that is expected to save more time.

    A draft token is only ever compared with what the sampler chose by itself, so it cannot change a reply.
    """

    def __init__(
        self, decoder: Decoder, draft: Decoder | Drafter | None, history: DraftHistory | None
    ) -> None:
        self.drafted = 0
        self.accepted = 0
        self._decoder = decoder
        self._traits = traits = decoder.traits
        if draft is not None and not isinstance(draft, Drafter):
            draft = DraftModel(draft, traits.vocabulary)
        self._draft = draft
        self._recurrent = traits.memory == "recurrent"
        self._history = history
        self._fits: defaultdict[tuple[int, int], StepTimeFit] = defaultdict(StepTimeFit)
        self._steps = self._previous = 0
        self._extra = 0.0

    def admitted(self, sequence: SequenceState) -> None:
        self._previous = 0  # Otherwise a reply's batches would depend on the reply before it.
        request = sequence.request
        if request.proposer and self._history and not request.needs_same_batches:
            request.proposer.use(self._history.of(request.scope))
        if self._draft:
            self._draft.assign(sequence.slot.seq_id, request.scope, request.tokens, request.gumbel)

    def finished(self, request: Request) -> None:
        if request.proposer and self._history:
            request.proposer.add_to(self._history, request.scope, request.cached_tokens)

    def observe(self, batch: Sequence[ScheduledSequence], seconds: float) -> None:
        """Learn from the time of the step that `extend` has just filled."""
        if seconds > 0:
            self._fit(batch).observe(self._extra, seconds)

    def extend(self, batch: Sequence[ScheduledSequence]) -> None:
        """Add draft tokens to a batch in which every sequence samples, sharing out the spare rows."""
        traits, self._steps = self._traits, self._steps + 1
        needs_same_batches = any(scheduled.state.request.needs_same_batches for scheduled in batch)
        scale = 1.0 if needs_same_batches else self._fit(batch).scale
        draft_cost = DraftCost(
            traits, sum(len(scheduled.tokens) for scheduled in batch), self._previous, scale
        )
        spare = min(traits.outputs - len(batch), traits.batch - draft_cost.batch)
        if traits.rollback:
            size = self._draft_in_lockstep(batch, spare, structs.replace(draft_cost, lockstep=len(batch)))
        else:
            size = self._draft_in_turn(batch, spare, draft_cost)
        if self._recurrent:
            self._take_checkpoints(batch)
        cost = traits.cost(size) + traits.reshape_cost * (size != self._previous)
        self._previous, self._extra = size, cost / traits.cost(len(batch)) - 1

    def verify(self, scheduled: ScheduledSequence, draft_tokens: list[int], rows: Floats) -> bool:
        """Sample while the draft tokens match, and roll back the rest. Return False if that fails.

        Every token is sampled as it would be without a draft, so logits processors see accepted tokens only.
        """
        request, slot = scheduled.state.request, scheduled.state.slot
        base = len(request.tokens)
        new: list[int] = []
        earlier, request.drafted = request.accepted, request.drafted + len(draft_tokens)
        while not request.finished and new == draft_tokens[: len(new)]:
            request.accepted = earlier + len(new)  # Sampling may end the reply, and report its usage.
            request.sample_next(rows[len(new)])
            new = request.tokens[base:]
        accepted = common_prefix(new, draft_tokens)
        self.drafted += len(draft_tokens)
        self.accepted += accepted
        request.accepted = earlier + accepted
        if accepted < len(draft_tokens) and scheduled.checkpoint:
            return self._decoder.rewind(slot.seq_id, len(slot.tokens), scheduled.checkpoint)
        slot.tokens += scheduled.tokens + draft_tokens[:accepted]
        if accepted == len(draft_tokens):
            return True
        length = len(slot.tokens)
        possible = self._recurrent or length >= self._decoder.min_length(slot.seq_id)
        return possible and self._decoder.rewind(slot.seq_id, length)

    def _fit(self, batch: Sequence[ScheduledSequence]) -> StepTimeFit:
        """There is one for each number of sequences, and each doubling of their context."""
        cached = sum(len(scheduled.state.slot.tokens) for scheduled in batch)
        return self._fits[len(batch), (cached // _SHALLOW).bit_length()]

    def _draft_in_turn(self, batch: Sequence[ScheduledSequence], spare: int, draft_cost: DraftCost) -> int:
        """Price each draft beside those before it, and return the batch's size."""
        for index, scheduled in enumerate(batch):
            limit = min(spare // (len(batch) - index), self._room(scheduled))
            if limit > 0 and (tokens := self._propose(scheduled.state, limit, draft_cost, len(batch))):
                scheduled.draft_tokens = tokens
                spare -= len(tokens)
                draft_cost = structs.replace(draft_cost, batch=draft_cost.batch + len(tokens))
        return draft_cost.batch

    def _draft_in_lockstep(
        self, batch: Sequence[ScheduledSequence], spare: int, draft_cost: DraftCost
    ) -> int:
        """Give every draft the median length, and return the batch's size.

        A shorter draft is padded by repeating its sequence's last input token.
        """
        limit = min(spare // len(batch), *map(self._room, batch))
        if limit <= 0:
            return draft_cost.batch
        drafts = [self._propose(scheduled.state, limit, draft_cost, len(batch)) for scheduled in batch]
        length = median_low(map(len, drafts))
        for scheduled, tokens in zip(batch, drafts, strict=True):
            seq_id, request = scheduled.state.slot.seq_id, scheduled.state.request
            if self._draft and len(tokens) != length:
                tokens = self._draft.resize(seq_id, request.tokens, length, draft_cost) or tokens
            scheduled.draft_tokens = (tokens + scheduled.tokens[-1:] * length)[:length]
        return draft_cost.batch + length * len(batch)

    def _take_checkpoints(self, batch: Sequence[ScheduledSequence]) -> None:
        for scheduled in batch:
            if self._traits.needs_checkpoint(len(scheduled.draft_tokens or ())):
                scheduled.checkpoint = self._decoder.checkpoint(scheduled.state.slot.seq_id, sys.maxsize)

    def _room(self, scheduled: ScheduledSequence) -> int:
        """The most draft tokens that this sequence may have."""
        request = scheduled.state.request
        # A recurrent model decodes rolled-back tokens again. It drafts only once it has caught up.
        is_behind = self._recurrent and len(scheduled.tokens) > 1
        return 0 if is_behind or request.proposer is None else request.tokens_left - 1

    def _propose(self, sequence: SequenceState, limit: int, draft_cost: DraftCost, width: int) -> list[int]:
        request, seq_id, draft = sequence.request, sequence.slot.seq_id, self._draft
        if (proposer := request.proposer) is None:
            return []
        request.notes_alternatives = is_narrow = width <= _NARROW
        searches = is_narrow or proposer.is_following or (self._steps + seq_id) % _WIDE_SEARCH_INTERVAL == 0
        tokens, rate = proposer.propose(limit, draft_cost) if searches else ([], 0.0)
        if draft is None or not request.may_use_draft_model:
            return tokens
        if tokens and rate >= draft.expected_rate(seq_id, limit, draft_cost):
            return tokens
        return draft.propose(seq_id, request.tokens, limit, draft_cost) or tokens
