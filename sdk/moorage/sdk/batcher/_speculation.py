"""Adding guesses to a step, and keeping those that prove right."""

import sys
from collections.abc import Sequence

from moorage.sdk import Floats
from moorage.sdk.batcher._batch import Turn
from moorage.sdk.batcher._draft_model import DraftModel
from moorage.sdk.batcher._drafter import Drafter
from moorage.sdk.batcher._ngram import Price
from moorage.sdk.batcher._primitives import Decoder
from moorage.sdk.batcher._scheduler import SequenceState
from moorage.sdk.batcher._tokens import common_prefix


class Speculator:
    """Guesses from the request's own tokens, or from the draft model if there is one and it does better."""

    def __init__(self, decoder: Decoder, draft: Decoder | Drafter | None) -> None:
        self.guessed = 0
        self.confirmed = 0
        self._decoder = decoder
        self._traits = traits = decoder.traits
        if draft is not None and not isinstance(draft, Drafter):
            draft = DraftModel(draft, traits.vocabulary)
        self._draft = draft
        self._recurrent = traits.memory == "recurrent"
        self._previous = 0

    def seated(self, seat: SequenceState) -> None:
        self._previous = 0  # or how a reply is batched would depend on the one before it
        if self._draft:
            self._draft.assign(seat.slot.sequence, seat.request.tokens, greedy=seat.request.repeatable)

    def extend(self, turns: Sequence[Turn]) -> None:
        """Add guesses to a step in which every turn samples, sharing out the rows that are left."""
        traits = self._traits
        price = Price(traits, sum(len(turn.tokens) for turn in turns), self._previous)
        spare = min(traits.outputs - len(turns), traits.batch - price.batch)
        for index, turn in enumerate(turns):
            limit = min(spare // (len(turns) - index), turn.seat.request.room - 1)
            # A recurrent model decodes again what it had to take back; that must not pile up.
            if limit <= 0 or (self._recurrent and len(turn.tokens) > 1):
                continue
            if guesses := self._guess(turn.seat, limit, price):
                turn.guesses = guesses
                spare -= len(guesses)
                price = Price(traits, price.batch + len(guesses), self._previous)
                if traits.needs_checkpoint(len(guesses)):
                    turn.checkpoint = self._decoder.checkpoint(turn.seat.slot.sequence, sys.maxsize)
        self._previous = price.batch

    def settle(self, turn: Turn, guesses: list[int], rows: Floats) -> bool:
        """Sample for as long as the guesses hold, and take back the rest. False: the sequence is lost."""
        request, slot = turn.seat.request, turn.seat.slot
        base = len(request.tokens)
        new: list[int] = []
        while not request.over and new == guesses[: len(new)]:
            request.advance(rows[len(new)])
            new = request.tokens[base:]
        right = common_prefix(new, guesses)
        self.guessed += len(guesses)
        self.confirmed += right
        if right < len(guesses) and turn.checkpoint:
            return self._decoder.rewind(slot.sequence, len(slot.tokens), turn.checkpoint)
        slot.tokens += turn.tokens + guesses[:right]
        if right == len(guesses):
            return True
        length = len(slot.tokens)
        possible = self._recurrent or length >= self._decoder.floor(slot.sequence)
        return possible and self._decoder.rewind(slot.sequence, length)

    def _guess(self, seat: SequenceState, limit: int, price: Price) -> list[int]:
        request, sequence, draft = seat.request, seat.slot.sequence, self._draft
        if request.guesses is None:
            return []
        free = request.guesses.propose(limit, price)
        # A draft's own rounding depends on what it has cached, and would change how the reply is batched.
        if draft is None or request.seeded or (free and request.guesses.chance >= draft.chance(sequence)):
            return free
        return draft.propose(sequence, request.tokens, limit, price) or free
