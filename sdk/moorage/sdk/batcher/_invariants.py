"""What must hold between any two steps. Tests call this after each one; the server never does."""

from collections.abc import Iterator

from moorage.sdk.batcher._batcher import Batcher


def check_invariants(batcher: Batcher) -> None:
    """Raise `AssertionError`, naming everything that is wrong with the batcher's books."""
    if faults := [*_check_seats(batcher), *_check_memory(batcher)]:
        raise AssertionError("; ".join(faults))


def _check_seats(batcher: Batcher) -> Iterator[str]:
    seats = batcher.admission.seats
    busy = [slot.sequence for slot in batcher.cache.slots if slot.busy]
    if sorted(seat.slot.sequence for seat in seats) != busy:
        yield "the busy slots are not those of the running jobs"
    traits = batcher.decoder.traits
    if len(seats) > traits.sequences - traits.spare_sequences:
        yield "a job runs in a spare sequence"
    for seat in seats:
        slot, request = seat.slot, seat.request
        if request in batcher.admission.waiting:
            yield f"the job in slot {slot.sequence} is waiting too"
        if slot.scope != request.scope or slot.tokens != request.tokens[: len(slot.tokens)]:
            yield f"slot {slot.sequence} holds something other than its job's tokens"
        if seat.pending < 1:
            yield f"the job in slot {slot.sequence} has nothing to decode"


def _check_memory(batcher: Batcher) -> Iterator[str]:
    cache = batcher.cache
    if any(len(slot.tokens) > batcher.decoder.traits.context for slot in cache.slots):
        yield "a slot is longer than the context"
    if not cache.shelf.size == sum(entry.size for entry in cache.shelf) <= cache.shelf.capacity:
        yield "the states in RAM are miscounted, or over their limit"
    if not cache.enabled and any(slot.tokens and not slot.busy for slot in cache.slots):
        yield "an idle slot holds tokens although the prefix cache is off"
